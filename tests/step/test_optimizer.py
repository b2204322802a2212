"""`optim.lr: auto`."""

import pytest
from transformers import BertConfig, DistilBertConfig

from lockstep.step.optimizer import suitable_rate


@pytest.mark.parametrize(
    ("width", "depth", "rate"), [(16, 2, 1e-3), (128, 2, 5e-4), (384, 6, 1e-4), (768, 12, 3e-5), (1024, 24, 2e-5)]
)
def test_the_rate_falls_with_the_encoders_width_and_depth(width, depth, rate):
    assert suitable_rate(BertConfig(hidden_size=width, num_hidden_layers=depth)) == rate


def test_a_family_with_other_names_for_its_sizes():
    assert suitable_rate(DistilBertConfig()) == 5e-5


def test_it_is_the_default_and_a_run_records_the_number(lockstep):
    job = lockstep.job(lockstep.tasks("colour"), "optim.lr=auto", "optim.head_lr_factor=1")
    assert {group["lr"] for group in job.model.optimization.groups(job.network)} == {1e-3}
    assert job.identity["optim.lr"] == job.model.hparams["lr"] == 1e-3
    assert type(job.data.settings)().optim.lr == "auto"
