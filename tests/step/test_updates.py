"""Corners of the update guarantee. tests/test_contract.py has every kind on every layout."""

import random

import pytest

from tests.support import corpus
from tests.support.commands import EXACT, gap
from tests.support.plugins import PROBE


def test_probabilities_one_and_zero_train_like_the_first_task_alone(lockstep):
    options = ("trainer.precision=64-true", "trainer.max_epochs=3", "trainer.val_check_interval=2")
    single = lockstep.train(lockstep.tasks("pair"), *options)
    mixed = lockstep.train(lockstep.tasks("amount", "pair"), "tasks.pair.prob=1", "tasks.amount.prob=0", *options)
    assert gap(single.weights, {name: mixed.weights[name] for name in single.weights}) < 1e-9
    assert mixed.metrics["step"] == single.metrics["step"]
    assert mixed.audit["steps"] == {"pair": 9}
    assert mixed.metrics["val"]["amount"]["examples"] == corpus.VAL_ROWS


def test_clipping_does_not_undo_a_loss_weight(lockstep):
    options = (*EXACT, lockstep.tasks("amount", "pair"), "mixing=round_robin", "trainer.max_steps=6")
    options += ("trainer.gradient_clip_val=0.001", "optim.eps=1e-10")  # every step is clipped
    light, heavy = (lockstep.train(*options, f"tasks.pair.loss_weight={weight}") for weight in (1, 10))
    assert gap(light.weights, heavy.weights) > 1e-3


def test_two_rows_on_four_ranks_train_as_on_one(lockstep, tmp_path):
    rows = corpus.write_rows(tmp_path / "two.jsonl", corpus.rows("pair", "train")[:2])
    one_row = corpus.write_rows(tmp_path / "one.jsonl", corpus.rows("pair", "val")[:1])
    options = (
        *EXACT,
        lockstep.tasks("pair"),
        f"tasks.pair.train={rows}",
        f"tasks.pair.val={one_row}",
        "data.batch_size=64",
    )
    one, four = lockstep.train(*options), lockstep.train(*options, "trainer.devices=4")
    assert gap(one.weights, four.weights) < 1e-9
    assert four.metrics["val"]["pair"]["examples"] == 1


def test_dropout_is_on_and_validation_does_not_disturb_it(lockstep):
    options = (lockstep.tasks("colour", "places"), "trainer.max_steps=8", "checkpoint.select=last", PROBE)
    quiet = lockstep.train(*options)
    assert gap(quiet.weights, lockstep.train(*options, "trainer.val_check_interval=1").weights) == 0
    assert gap(quiet.weights, lockstep.train(*options, "model.dropout=0").weights) > 1e-4


def test_bf16_trains(lockstep, tmp_path):
    """A third of the rows is right by chance."""
    rng = random.Random(0)
    rows = corpus.write_rows(tmp_path / "train.jsonl", [corpus.classification(rng, i) for i in range(240)])
    options = (lockstep.tasks("colour"), f"tasks.colour.train={rows}", "trainer.max_steps=150", "optim.lr=5e-3")
    run = lockstep.train(*options, "optim.head_lr_factor=3", "model.dropout=hidden", "trainer.precision=bf16-mixed")
    assert run.metrics["val"]["colour"]["accuracy"] > 0.9 and run.metrics["val"]["colour"]["loss"] < 0.3


def test_in_bf16_every_kinds_loss_stays_near_float64s(lockstep):
    options = (*EXACT, "mixing=round_robin", f"trainer.max_steps={4 * len(corpus.TASKS)}")
    half, double = lockstep.train(*options, "trainer.precision=bf16-mixed"), lockstep.train(*options)
    for name, scores in double.metrics["val"].items():
        assert half.metrics["val"][name]["loss"] == pytest.approx(scores["loss"], rel=0.1)
