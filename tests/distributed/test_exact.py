"""With dropout on: within 1e-9 on any layout by default, and the same bits under `exact`."""

import re

import pytest

from lockstep.distributed.layout import Layout
from lockstep.errors import InputError
from lockstep.training import build
from tests.support import corpus
from tests.support.commands import gap
from tests.support.plugins import PROBE

DROPOUT = ("trainer.precision=64-true", "checkpoint.select=last", "mixing=round_robin", "trainer.max_steps=24")
LAYOUTS = {
    "padded micro-batches": ["model.packed=false", "data.micro_batch_size=3"],
    "2 ranks, parted windows": ["trainer.devices=2", "data.micro_batch_tokens=16", "data.num_workers=1"],
    "3 ranks, checkpointing": ["trainer.devices=3", "data.micro_batch_size=2", "model.gradient_checkpointing=true"],
}
EXACT = ("exact=4", "trainer.max_steps=24", "trainer.val_check_interval=8", "data.micro_batch_tokens=30", PROBE)


@pytest.fixture(scope="module")
def alone(lockstep):
    return lockstep.train(*DROPOUT)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_dropout_every_kind_ends_within_1e9(lockstep, alone, layout):
    run = lockstep.train(*DROPOUT, *LAYOUTS[layout])
    assert gap(run.weights, alone.weights) < 1e-9
    for name in corpus.TASKS:
        assert run.metrics["val"][name] == pytest.approx(alone.metrics["val"][name], abs=1e-6)
        assert sum(rank["examples"][name] for rank in run.audit["ranks"]) == corpus.TRAIN_ROWS


def test_exact_is_the_same_mathematics(lockstep, alone):
    assert gap(lockstep.train(*DROPOUT, "exact=true").weights, alone.weights) < 1e-9


def outcome(run):
    (digest,) = re.findall(r"SHA-256 of the weights: ([0-9a-f]{64})", run.output)
    return digest, run.metrics


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_one_hash_and_equal_scores_on_any_layout_also_when_resumed_on_another(lockstep, precision):
    options = (*EXACT, f"trainer.precision={precision}", "checkpoint.every_n_steps=4")
    one = lockstep.train(*options)
    first = lockstep.train(*options, "trainer.devices=4", ok=False, PROBE="kill-all 10 3")
    lockstep.train(*options, "trainer.devices=2", run_dir=first.dir, ok=False, PROBE="SIGTERM 13 0")
    resumed = lockstep.train(*options, run_dir=first.dir)
    three = lockstep.train(
        *options, "trainer.devices=3", "data.micro_batch_size=2", "model.gradient_checkpointing=true"
    )
    assert outcome(one) == outcome(resumed) == outcome(three)
    assert gap(one.weights, three.weights) == 0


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
