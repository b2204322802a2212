"""The real DeepSpeed engine, on CPU ranks. tests/test_contract.py compares each stage with one process."""

import shutil

import pytest

from tests.support.commands import gap
from tests.support.plugins import PROBE

pytestmark = pytest.mark.deepspeed


def test_after_a_signal_it_resumes_to_the_same_bits_or_in_one_process(lockstep, tmp_path):
    options = (lockstep.tasks("colour", "cloze"), "trainer.max_steps=8", "optim.head_lr_factor=2", PROBE)
    options += ("checkpoint.select=last",)
    zero = (*options, "strategy=deepspeed", "data.micro_batch_size=2", "trainer.devices=2")
    first = lockstep.train(*zero, ok=False, PROBE="SIGTERM 3 1")
    assert first.code == 143 and "Warning" not in first.output, first.output
    copy, whole = shutil.copytree(first.dir, tmp_path / "run"), lockstep.train(*zero)
    assert gap(lockstep.train(*zero, run_dir=first.dir).weights, whole.weights) == 0
    assert gap(lockstep.train(*options, run_dir=copy).weights, whole.weights) < 1e-4
