"""Corners of the update guarantee. tests/test_contract.py has every kind on every layout."""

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


def test_bf16_trains(lockstep):
    """It learns: each loss falls well below that of a model that has hardly moved."""
    options = (lockstep.tasks("colour", "pair", "amount", "places"), "trainer.precision=bf16-mixed", "model.dropout=0")
    before = lockstep.train(*options, "trainer.max_steps=1", "optim.lr=1e-9").metrics["val"]
    after = lockstep.train(*options, "trainer.max_steps=200", "optim.lr=5e-3", "optim.head_lr_factor=3").metrics["val"]
    for name, scores in before.items():
        assert after[name]["loss"] < 0.7 * scores["loss"], name
