"""What a loader's worker does for a step, so that the training process does not."""

import copy
import gc
import pickle
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lockstep as package
from lockstep.callbacks import TrainingLog
from lockstep.distributed.lightning_internals import callbacks_of
from lockstep.mixing.steps import map_in_workers
from lockstep.tasks.batch import Batch, Example, Window
from tests.support import corpus
from tests.support.commands import gap
from tests.support.own_trainer import data_of, trainer_of

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(data, folder, steps):
    """The weights, and the batches that were trained on."""
    model, batches = package.MultiTaskModule(data, 1e-3), []
    keep = LambdaCallback(on_train_batch_end=lambda *hook: batches.extend(micro.data for micro in hook[3]))
    options = {"limit_val_batches": 0, "log_every_n_steps": 1, "enable_checkpointing": False}
    trainer_of(folder, max_steps=steps, callbacks=[keep], **options).fit(model, datamodule=data)
    return model.whole_weights(), batches


def test_a_step_of_the_templates_kinds_unpickles_no_example_and_gives_the_same_weights(home, tmp_path):
    (weights, _), (with_worker, batches) = (
        fit(data_of(home, *corpus.TEMPLATE_TASKS, mixing="round_robin", num_workers=workers), tmp_path, 6)
        for workers in (0, 1)
    )
    assert len(batches) == len(corpus.TEMPLATE_TASKS) and not any("examples" in vars(each) for each in batches)
    assert gap(weights, with_worker) == 0
    assert all(example.doc.texts for batch in batches for example in batch.examples)


def test_nor_does_a_step_of_joined_tasks(home, tmp_path):
    tasks = {
        "first": {"kind": "classification", "train": home / "colour.train.jsonl"},
        "second": {"kind": "classification", "joins": "first"},
    }
    data = package.MultiTaskDataModule(tasks, home / "bert", cache_dir=home / "cache", num_workers=1)
    _, (batch,) = fit(data, tmp_path, 1)
    assert not any("examples" in vars(each) for each in (batch, batch.own("first")[0], batch.own("second")[0]))


def test_loss_inputs_travel_with_the_batch_but_not_to_other_targets_or_labels():
    calls = []

    def task(*labels):
        return SimpleNamespace(name="t", labels=labels, loss_over="example", loss_inputs=doubled)

    def doubled(batch):
        calls.append(batch)
        return (2 * batch.target).tolist()

    batch = Batch([Example.of([Window([1, 2], [0, 0])], [3.0])])
    batch.prepare_for(task("a"))
    sent = pickle.loads(pickle.dumps(batch))
    assert sent.loss_inputs(task("a")) == [6.0] and len(calls) == 1
    assert sent.loss_inputs(task("a", "b")) == [6.0] and len(calls) == 2
    changed = copy.copy(sent)
    changed.target = sent.target + 1
    assert changed.loss_inputs(task("a")) == [8.0] and changed.examples == sent.examples == batch.examples


def test_the_logged_loss_reaches_callbacks_and_the_progress_bar(home, tmp_path):
    data, seen = data_of(home, "colour"), []
    look = LambdaCallback(on_train_epoch_end=lambda trainer, _: seen.append(dict(trainer.callback_metrics)))
    trainer = trainer_of(tmp_path, max_steps=2, log_every_n_steps=2, limit_val_batches=0, callbacks=[look])
    trainer.fit(package.MultiTaskModule(data), datamodule=data)
    loss = callbacks_of(trainer, TrainingLog)[0].history[-1]["train/colour/loss"]
    assert seen == [{"train/colour/loss": torch.tensor(loss)}]
    assert trainer.progress_bar_metrics == {"train/colour/loss": loss}


def test_a_worker_leaves_what_it_has_inherited_out_of_its_garbage_collections():
    inherited = []
    (is_walked,) = map_in_workers(lambda _: any(each is inherited for each in gc.get_objects()), [0], num_workers=1)
    assert not is_walked and any(each is inherited for each in gc.get_objects())
