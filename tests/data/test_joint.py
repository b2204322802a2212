"""Tasks that `joins` another: one step, one encoder pass, and each loss over its own count."""

import logging
import random
from dataclasses import replace

import pytest
import torch

from lockstep.data.overview import show_overview
from lockstep.distributed.ranks import Ranks
from lockstep.doc import Doc, Meta
from lockstep.errors import InputError
from lockstep.step.loss import StepLoss
from lockstep.tasks.base import examples_of
from tests.support import corpus
from tests.support.commands import EXACT, gap
from tests.support.plugins import PROBE
from tests.support.reference import mean_loss, plain_loop

LABELS = ("intent", "slots", "amount")
RUN = (*EXACT, "trainer.max_steps=7", PROBE)
SPLIT = ("trainer.devices=3", "data.micro_batch_size=1", "data.micro_batch_tokens=16", "data.num_workers=1")


def rows(count, gaps):
    """Some are longer than a window. With `gaps`, each label is missing on some rows, and row 0 has none."""
    rng, made = random.Random(count), []
    for i in range(count):
        row = corpus.tagging(rng, i)
        labels = {"intent": corpus.COLOURS[i % 3], "slots": " ".join(row["label"]), "amount": i / 4}
        kept = {
            key: None if gaps and i % every == 0 else labels[key] for key, every in zip(LABELS, (4, 3, 5), strict=True)
        }
        made.append({"text": " ".join(row["text"]), **kept})
    return made


def labelled_doc(name, text, label):
    if name == "slots":
        return replace(Doc.from_words(text.split()), tags=label.split(), meta=Meta(labelled=True))
    return Doc((text,), **{"labels" if name == "intent" else "values": [label]}, meta=Meta(labelled=True))


def task_file(folder, records, **keys):
    train, val = (corpus.write_rows(folder / f"{n}.jsonl", r) for n, r in (("train", records), ("val", rows(5, False))))
    tasks = {
        "intent": {"kind": "classification", "train": str(train), "val": str(val), "label": "intent", "max_length": 16},
        "slots": {"kind": "tagging", "joins": "intent", "label": "slots", "loss_weight": 2},
        "amount": {"kind": "regression", "joins": "intent", "label": "amount"},
    }
    tasks["intent"] |= keys
    return f"task={corpus.write_tasks(folder / 'joint.yaml', tasks)}"


@pytest.fixture(scope="module")
def joint(tmp_path_factory):
    return task_file(tmp_path_factory.mktemp("joint"), rows(18, gaps=True))


@pytest.fixture(scope="module")
def reference(lockstep, joint):
    """A plain loop that runs each task on its own labelled rows of the step, and adds the mean losses."""
    job, records = lockstep.job(joint, *RUN), rows(18, gaps=True)[1:]
    assert job.plan.rows == {"intent": 17}

    def step_loss(models, draw):
        total = 0
        for name, task in job.network.tasks.items():
            pairs = [(records[i]["text"], records[i][name]) for i in draw.ids if records[i][name] is not None]
            examples = examples_of(task, [labelled_doc(name, *pair) for pair in pairs])
            total += task.spec.loss_weight * mean_loss(models[name], task, examples) if examples else 0
        return total, 2

    return plain_loop(job, lockstep.settings(joint, *RUN), step_loss=step_loss)


@pytest.mark.parametrize("layout", [("model.packed=false",), SPLIT], ids=["one process", "3 ranks, parted"])
def test_it_equals_a_plain_loop_that_adds_the_losses(lockstep, joint, reference, layout):
    run = lockstep.train(joint, *RUN, *layout)
    assert gap(run.weights, reference) < 1e-9
    assert run.audit["steps"] == dict.fromkeys(LABELS, 7) and set(run.metrics["val"]) == set(LABELS)
    assert "with intent" in run.output and "take a pass each" in run.output and "same texts" not in run.output


@pytest.mark.deepspeed
def test_zero_3_matches_it_though_ranks_lack_some_labels(lockstep, joint, reference):
    zero = ("trainer.precision=32", "trainer.devices=2", "strategy=deepspeed", "strategy.stage=3")
    assert gap(lockstep.train(joint, *RUN, *zero, "data.micro_batch_size=1").weights, reference) < 1e-4


def test_a_stream_with_dropout_does_not_depend_on_the_layout_or_a_resume(lockstep, tmp_path):
    tasks = task_file(tmp_path, rows(18, gaps=True), streaming=True, shuffle_buffer=5)
    options = (tasks, "trainer.precision=64-true", "trainer.max_steps=6", PROBE)
    whole = lockstep.train(*options)
    first = lockstep.train(*options, *SPLIT, "trainer.devices=2", ok=False, PROBE="SIGTERM 3 1")
    assert gap(lockstep.train(*options, run_dir=first.dir).weights, whole.weights) < 1e-9
    assert whole.audit["ranks"][0]["examples"] == {"intent": 2 * 13, "slots": 2 * 12, "amount": 2 * 14}


def test_rows_that_fit_take_one_pass_of_the_encoder(lockstep, tmp_path):
    job = lockstep.job(task_file(tmp_path, rows(7, gaps=False), max_length=48))
    ((step, *_),) = job.data.train_dataloader()
    ((micro,),) = step.pieces
    assert len(micro.data.ids) == job.splits["train"]["slots"].file.tokens.sum()
    calls = []
    job.network.encoder.register_forward_hook(lambda *_: calls.append(1))
    loss_of = StepLoss(job.network.eval(), step, Ranks(), seed=0)
    loss_of(micro)
    assert len(calls) == 1
    alone = replace(job.plan[0], task="slots")
    batch = job.splits["train"]["slots"].load(alone).collate(range(7))
    summed = loss_of.parts[0]["slots"] * step.weights["slots"]
    assert torch.isclose(summed, job.network.tasks["slots"].loss(job.network("slots", batch), batch))


def test_tasks_that_could_be_joined_are_named_once(lockstep, joint, caplog):
    caplog.set_level(logging.INFO, "lockstep")
    train = lockstep.settings(joint).tasks["intent"].train
    job = lockstep.job(joint, "tasks.amount.joins=null", f"tasks.amount.train={train}")
    show_overview(job.splits, job.plan, job.data.training_feeds)
    assert caplog.text.count("same texts") == 1 and "set tasks.amount.joins=intent" in caplog.text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tasks.slots.joins=intnet", "no other task 'intnet'. Did you mean 'intent'"),
        ("tasks.amount.joins=slots", "slots itself joins intent"),
        ("tasks.slots.prob=0.5", "tasks.slots.prob: it trains in the steps of intent"),
        ("tasks.slots.val=0.2", "tasks.slots.val must equal tasks.intent.val"),
        ("tasks.slots.streaming=true", "tasks.slots.streaming must equal"),
        ("tasks.amount.train={other}", "tasks.amount.train: it joins intent, and must have the same file"),
    ],
)
def test_what_cannot_be_joined_is_refused_by_name(lockstep, joint, tmp_path, override, message):
    other = corpus.write_rows(tmp_path / "other.jsonl", rows(18, gaps=False))
    with pytest.raises(InputError, match=message):
        lockstep.job(joint, override.format(other=other))
