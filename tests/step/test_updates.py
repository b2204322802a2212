"""The update guarantee, for every kind, against a plain PyTorch loop."""

import pytest

from tests.support import corpus
from tests.support.commands import EXACT, gap
from tests.support.plugins import PROBE
from tests.support.reference import plain_loop

# 17 rows in batches of 7: nothing divides, and the third batch of a pass has 3 rows.
RUN = (*EXACT, "mixing=round_robin", f"trainer.max_steps={4 * len(corpus.TASKS)}", PROBE)
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "-m"]
LAYOUTS = {
    "one process": ([], {}),
    "one process, padded, micro-batches": (["model.packed=false", "data.micro_batch_size=3"], {}),
    "one process, workers, validating": (["data.num_workers=2", "trainer.val_check_interval=13"], {}),
    "2 ranks, padded": (["trainer.devices=2", "strategy=ddp", "model.packed=false"], {}),
    "2 ranks, gradient checkpointing": (["trainer.devices=2", "model.gradient_checkpointing=true"], {}),
    "3 ranks": (["trainer.devices=3"], {}),
    "3 ranks, workers, micro-batches": (
        ["trainer.devices=3", "data.num_workers=2", "data.micro_batch_size=1"],
        {"TOKENIZERS_PARALLELISM": "true"},
    ),
    "ddp_spawn": (
        ["trainer.devices=2", "trainer.strategy=ddp_spawn", "data.num_workers=1", "data.micro_batch_size=2"],
        {"launcher": ["-m"]},
    ),
    "torchrun": (["data.num_workers=1", "data.micro_batch_size=3"], {"launcher": TORCHRUN}),
}


@pytest.fixture(scope="module")
def reference(lockstep):
    job = lockstep.job(*RUN)
    initial = {name: weight.detach().clone() for name, weight in job.network.named_parameters()}
    final = plain_loop(job, lockstep.settings(*RUN))
    assert gap(initial, final) > 1e-2
    return final


@pytest.fixture(scope="module")
def alone(lockstep):
    return lockstep.train(*RUN)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_on_every_layout_matches_a_plain_loop(lockstep, reference, alone, layout):
    overrides, options = LAYOUTS[layout]
    run = lockstep.train(*RUN, *overrides, **options) if overrides else alone
    assert gap(run.weights, reference) < 1e-9
    for name in corpus.TASKS:
        assert run.metrics["val"][name] == pytest.approx(alone.metrics["val"][name], abs=1e-6)
        assert run.metrics["val"][name]["examples"] == corpus.VAL_ROWS
        assert sum(rank["examples"][name] for rank in run.audit["ranks"]) == corpus.TRAIN_ROWS + 7
    assert run.audit["steps"] == dict.fromkeys(corpus.TASKS, 4)
    assert sum(rank["tokens"] for rank in run.audit["ranks"]) == alone.audit["ranks"][0]["tokens"]
    assert run.output.count("Scores of the saved model") == 1
    assert "Warning" not in run.output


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


def test_float32_stays_close_across_layouts(lockstep):
    options = (*RUN, "trainer.precision=32-true", "optim.head_lr_factor=2")
    assert gap(lockstep.train(*options).weights, lockstep.train(*options, "trainer.devices=2").weights) < 1e-4


def test_bf16_trains(lockstep, alone):
    run = lockstep.train(*RUN, "trainer.precision=bf16-mixed")
    for name, scores in alone.metrics["val"].items():
        assert run.metrics["val"][name]["loss"] == pytest.approx(scores["loss"], rel=0.1)
