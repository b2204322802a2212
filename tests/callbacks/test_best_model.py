"""Which weights become `model/`."""

import logging
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint
from safetensors.torch import load_file
from torchmetrics import R2Score

import lockstep as package
from lockstep.callbacks import BestModel, Checkpointer, RunFolder
from lockstep.callbacks.noise import PARTS, deal, exceeds_noise, parts_of_rows
from lockstep.storage.saved_model import saved_facts
from lockstep.tasks.regression import Regression
from lockstep.tasks.scores import F1, Accuracy, Matthews
from tests.support import corpus
from tests.support.commands import gap
from tests.support.own_trainer import data_of, trainer_of


class Killed(Exception):
    pass


class Collapse(Callback):
    """The last step wipes the heads."""

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == trainer.max_steps:
            for weight in module.network.heads.parameters():
                weight.data.zero_()


class FirstLeads(Callback):
    """Gives the first validation the highest score, by a lead in so many parts."""

    def __init__(self, parts):
        self.parts = parts

    def on_validation_end(self, trainer, module):
        lead = 0.2 if trainer.global_step == 1 else 0.0
        module.val_score = module.val_score._replace(score=0.7 + lead * self.parts / PARTS)
        module.part_scores = [0.7 + lead * (part < self.parts) for part in range(len(module.part_scores))]


class KilledAfterValidating(Checkpoint):
    def on_validation_end(self, trainer, module):
        if trainer.global_step == trainer.max_steps:
            trainer.checkpoint_callback.save(trainer)
            raise Killed


class KilledAfterChoosing(Callback):
    def on_train_end(self, trainer, module):
        raise Killed


class WithR2(Regression):
    def metrics(self):
        return {"r2": R2Score()}


def fit(folder, data, *before, select="auto", after=(), steps=3):
    """It validates three times."""
    saver = Checkpointer(folder, 2 * steps // 3)
    callbacks = [*before, BestModel(folder, select), saver, *after]
    trainer = trainer_of(
        folder, callbacks=callbacks, max_steps=steps, val_check_interval=steps // 3, check_val_every_n_epoch=None
    )
    module = package.MultiTaskModule(data, lr=1e-2, head_lr_factor=3, dropout=0.0)
    trainer.fit(module, datamodule=data, ckpt_path=saver.last)
    return module


def facts(folder):
    return saved_facts(folder / "model")


def data_with(home, **task):
    return package.MultiTaskDataModule({"t": task}, home / "bert", batch_size=7, cache_dir=home / "cache")


def learnable(home, *names):
    """With enough rows to learn from, so that a collapse loses something."""
    rng, tasks = random.Random(0), {}
    for name in names:
        rows = [corpus.ROWS[name](rng, number) for number in range(200)]
        tasks[name] = corpus.TASKS[name] | {"train": rows[:150], "val": rows[150:]}
    return package.MultiTaskDataModule(tasks, home / "bert", batch_size=16, cache_dir=home / "cache")


def weights(folder):
    return load_file(folder / "model" / "model.safetensors")


@pytest.fixture(autouse=True)
def messages(caplog):
    caplog.set_level(logging.INFO, "lockstep")


def beats(metric, first, second, true, copies=1):
    """Whether the `first` predictions are better by more than noise, and by how much they are."""
    rows = np.arange(len(true)).repeat(copies)
    selections = [rows, *(rows[deal(rows) == part] for part in range(PARTS))]
    (one, *ones), (other, *others) = (
        [float(metric(torch.tensor(side[own]), torch.tensor(true[own]))) for own in selections]
        for side in (first, second)
    )
    return exceeds_noise(one - other, ones, others), one - other


@pytest.mark.parametrize("copies", [1, 3])
def test_a_choice_between_equal_models_hardly_flatters_50_rows(copies):
    generator, true = np.random.default_rng(0), np.arange(50) % 2
    pairs = [[true ^ (generator.random(50) < 0.2) for _ in range(2)] for _ in range(100)]
    chosen, gains = np.array([beats(Accuracy(2), *pair, true, copies) for pair in pairs]).T
    assert (gains * chosen).mean() < 0.01 < 0.02 < gains.clip(0).mean()


@pytest.mark.parametrize("metric", [Accuracy(2), F1(2), Matthews(2)], ids=lambda metric: type(metric).__name__)
@pytest.mark.parametrize("rows", [12, 20, 50])
def test_a_collapse_exceeds_the_noise_of_few_rows_whose_labels_alternate(metric, rows):
    true = np.arange(rows) % 2
    assert beats(metric, true, 0 * true, true)[0]


def test_a_collapse_exceeds_the_noise_of_a_rare_class():
    true = (np.arange(200) < 3).astype(int)
    assert beats(F1(2), true, 0 * true, true)[0]


@pytest.mark.parametrize(
    ("select", "parts", "step", "why"),
    [
        ("auto", 3, 3, "no earlier validation was better by more than noise"),
        ("auto", 9, 1, "their val/score is 0.18 above the last step's, which is more than noise"),
        ("best", 3, 1, "they have the highest val/score"),
        ("last", 9, 3, "checkpoint.select is last"),
    ],
)
def test_a_run_says_which_weights_it_keeps(home, tmp_path, caplog, select, parts, step, why):
    module = fit(tmp_path, data_of(home, "colour"), FirstLeads(parts), select=select)
    assert facts(tmp_path)["step"] == step
    assert (gap(weights(tmp_path), module.whole_weights()) == 0) == (step == 3)
    (line,) = [message for message in caplog.messages if message.startswith("Keeping the weights")]
    assert f"step {step}" in line and why in line


@pytest.mark.parametrize("names", [("colour", "amount"), ("cloze",)], ids="+".join)
def test_a_run_that_collapses_keeps_its_earlier_weights(home, tmp_path, names):
    module = fit(tmp_path, learnable(home, *names), Collapse(), steps=45)
    assert facts(tmp_path)["step"] < 45 and facts(tmp_path)["standing"][0] > module.val_score.score


@pytest.mark.parametrize("kill", [KilledAfterValidating, KilledAfterChoosing])
@pytest.mark.parametrize(("parts", "step"), [(3, 3), (9, 1)])
def test_a_run_that_is_killed_at_its_end_chooses_the_same(home, tmp_path, kill, parts, step):
    with pytest.raises(Killed):
        fit(tmp_path, data_of(home, "colour"), FirstLeads(parts), after=[kill()])
    module = fit(tmp_path, data_of(home, "colour"), FirstLeads(parts))
    assert facts(tmp_path)["step"] == step
    assert (gap(weights(tmp_path), module.whole_weights()) == 0) == (step == 3)


def test_training_validates_only_on_the_rows_that_it_has_not_seen(home, tmp_path):
    train, fresh = corpus.rows("colour", "train"), corpus.rows("colour", "val")
    data = data_with(home, kind="classification", train=train, val=[*train, *fresh])
    module = fit(tmp_path, data, select="last", after=[RunFolder(tmp_path)])
    run = package.Run(tmp_path)
    whole, unseen = run.metrics["val"]["t"], run.metrics["val_unseen"]["t"]
    assert unseen["examples"] <= len(fresh) < whole["examples"]
    assert module.scores["t"] == pytest.approx(unseen) and run.score == pytest.approx(module.val_score.score)


def test_a_resumed_run_validates_on_the_rows_that_it_began_with(home, tmp_path):
    train, fresh = corpus.rows("colour", "train"), corpus.rows("colour", "val")
    first, second = (data_with(home, kind="classification", train=train, val=[*train, *fresh]) for _ in range(2))
    first.splits["val"]["t"].shared = frozenset()
    with pytest.raises(Killed):
        fit(tmp_path, first, after=[KilledAfterChoosing()])
    assert second.splits["val"]["t"].shared and fit(tmp_path, second).scores["t"]["examples"] == len(train + fresh)


def test_the_parts_keep_groups_together(home):
    rows = [{"text": f"cat {number}", "label": corpus.COLOURS[number % 2], "user": number % 15} for number in range(45)]
    data = data_with(home, kind="classification", train=rows, val=0.4, split_by="user")
    users = np.array([doc.meta.columns["user"] for doc in data.splits["val"]["t"].docs])
    parts = parts_of_rows(data.splits["val"])["t"]
    assert len(parts) == 18
    assert [len(set(users[parts == part])) for part in range(PARTS) if part in parts] == [1] * 6


def test_a_set_that_training_has_wholly_seen_still_validates(home, tmp_path):
    train = corpus.rows("colour", "train")
    module = fit(tmp_path, data_with(home, kind="classification", train=train, val=train))
    assert module.scores["t"]["examples"] == len(train)


def test_a_metric_may_refuse_a_part_of_one_row(home, tmp_path):
    train, val = corpus.rows("amount", "train"), corpus.rows("amount", "val")[:12]
    task = {"kind": f"{__name__}.WithR2", "text": ["a", "b"], "metric": "r2", "train": train, "val": val}
    scores = fit(tmp_path, data_with(home, **task)).part_scores
    assert len(scores) == PARTS and 0 < np.count_nonzero(scores) <= 2
