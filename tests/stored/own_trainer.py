"""A user's programs with a Trainer of their own. Release 2 began them, and the tests continue them."""

import os
import signal

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import lockstep
from lockstep.callbacks import BestModel, Checkpointer, RunFolder, SafeStop, Watchdog

TASKS = {
    "colour": {"kind": "classification", "train": "data/colour.train.jsonl", "val": "data/colour.val.jsonl"},
    "places": {"kind": "tagging", "train": "data/places.train.jsonl", "max_length": 16, "prob": 0.3},
}
TRAINER = {"accelerator": "cpu", "precision": "64-true", "max_steps": 10, "logger": False}


class Interrupt(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            os.kill(os.getpid(), signal.SIGTERM)


def new_data():
    return lockstep.MultiTaskDataModule(TASKS, encoder="bert", batch_size=7)


def with_run_folder(folder, interrupt=False):
    """As in release 2's docs."""
    data, checkpointer = new_data(), Checkpointer(folder)
    callbacks = [Watchdog(), BestModel(folder), SafeStop(), checkpointer, RunFolder(folder)]
    if interrupt:
        callbacks.append(Interrupt())
    model = lockstep.MultiTaskModule(data, lr=5e-4)
    Trainer(**TRAINER, callbacks=callbacks).fit(model, datamodule=data, ckpt_path=checkpointer.last)


def with_stock_checkpoints(folder, schedule, ckpt_path=None):
    """Writes `step=6.ckpt`, and at the end `model/`."""
    data = new_data()
    model = lockstep.MultiTaskModule(data, lr=5e-4, schedule=schedule)
    stock = ModelCheckpoint(folder, "{step}", every_n_train_steps=6)
    Trainer(**TRAINER, callbacks=[stock]).fit(model, datamodule=data, ckpt_path=ckpt_path)
    model.save(f"{folder}/model")
