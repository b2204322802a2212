"""Tasks that `joins` another: one step, one encoder pass, and each loss over its own count."""

import logging
from dataclasses import replace

import pytest
import torch

from lockstep.data.overview import show_overview
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.step.loss import StepLoss
from tests.support import corpus
from tests.support.joint import rows, task_file


@pytest.fixture(scope="module")
def joint(tmp_path_factory):
    return task_file(tmp_path_factory.mktemp("joint"), rows(18, gaps=True))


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
