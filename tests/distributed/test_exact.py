"""What `exact` must not depend on, and what it refuses. tests/test_contract.py compares its bits across layouts."""

import re

import pytest

from lockstep.distributed.layout import Layout
from lockstep.errors import InputError
from lockstep.training import build


def outcome(run):
    (digest,) = re.findall(r"SHA-256 of the weights: ([0-9a-f]{64})", run.output)
    return digest, run.metrics


def test_the_thread_count_does_not_change_the_bits(lockstep):
    options = (lockstep.tasks("colour", "cloze"), "exact=4", "trainer.max_steps=6")
    threads = lockstep.train(*options, launcher=["-m"], OMP_NUM_THREADS=2, MKL_DYNAMIC="false")
    assert outcome(threads) == outcome(lockstep.train(*options))
    assert outcome(threads)[0] != outcome(lockstep.train(*options, "seed=1"))[0]


@pytest.mark.parametrize(
    ("overrides", "ranks", "message"),
    [
        (["exact=2"], 3, "exact=2 has work for 2 ranks"),
        (["exact=2", "data.micro_batch_size=3"], 1, "micro_batch_size is 3. Set exact=3"),
        (["exact=2", "model.compile=true"], 1, "exact: model.compile"),
    ],
)
def test_what_cannot_keep_the_bits_is_refused(lockstep, monkeypatch, overrides, ranks, message):
    layout = Layout(cuda=False, devices=ranks, local_rank=0, port=1)
    for key, value in layout.environment().items():
        monkeypatch.setenv(key, value)
    with pytest.raises(InputError, match=message):
        build(lockstep.settings(lockstep.tasks("pair"), *overrides), layout)


def test_settings_that_change_rounding_count_only_under_exact(lockstep):
    def differs(*overrides):
        return (
            lockstep.settings(*overrides).decisive() != lockstep.settings(*overrides, "model.packed=false").decisive()
        )

    assert (differs(), differs("exact=4")) == (False, True)
