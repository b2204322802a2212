"""The two Lightning classes under a user's own `Trainer`."""

import json
import shutil
import subprocess
import sys
from datetime import timedelta

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

import lockstep as package
from lockstep import registry
from lockstep.callbacks import BestModel, Checkpointer, RunFolder, SafeStop, Watchdog
from lockstep.errors import InputError
from lockstep.storage.saved_model import load_network
from tests.support import corpus
from tests.support.commands import ROOT, gap
from tests.support.own_trainer import STEPS, data_of, main, trainer_of
from tests.support.plugins import Probe

pytestmark = pytest.mark.filterwarnings("ignore")


def fitted(home, folder, ckpt_path=None, **options):
    data = data_of(home, "colour", "pair")  # six steps to an epoch
    model, trainer = package.MultiTaskModule(data, lr=1e-3), trainer_of(folder, **options)
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    return data, model, trainer


class Events(Callback):
    def __init__(self):
        self.seen, self.rates = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen.append(("step", trainer.current_epoch, batch_idx, batch.step))
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.seen.append(("validated", trainer.global_step, float(trainer.callback_metrics["val/score"])))

    def on_train_epoch_end(self, trainer, module):
        self.seen.append(("epoch", trainer.current_epoch))


@pytest.fixture(scope="module")
def command_line(lockstep):
    default = "model.dropout=hidden"
    return lockstep.train(default, "trainer.precision=64-true", "checkpoint.select=last", f"trainer.max_steps={STEPS}")


@pytest.fixture(scope="module", params=[1, 2])
def script(request, lockstep, home, tmp_path_factory):
    """The number of devices, and the folder that the script filled."""
    devices, folder = request.param, tmp_path_factory.mktemp("script")
    if devices == 1:
        lockstep.call(main, home, folder, devices).finish()
        return devices, folder
    # Lightning starts further ranks by running the script again.
    command = [sys.executable, "-m", "tests.support.own_trainer", home, folder, str(devices)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-3000:]
    return devices, folder


def test_stock_ddp_with_micro_batches_ends_where_the_command_line_does(command_line, script):
    devices, folder = script
    assert gap(load_file(folder / "model" / "model.safetensors"), command_line.weights) < 1e-9
    (scores, predictions), *others = (json.loads(file.read_text()) for file in folder.glob("rank*.json"))
    assert others == [[scores, predictions]] * (devices - 1)
    for name, expected in command_line.metrics["val"].items():
        assert {key: scores[f"val/{name}/{key}"] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert scores["val/score"] == pytest.approx(package.Run(command_line.dir).score, abs=1e-6)


@pytest.mark.addon("predict")
def test_stock_ddp_predicts_what_the_saved_model_does(script):
    _, folder = script
    _, predictions = json.loads((folder / "rank0.json").read_text())
    texts = [row["text"] for row in corpus.rows("places", "val")]
    loaded = [each["prediction"] for each in package.load(folder / "model").predict("places", texts)]
    assert [each["prediction"] for each in predictions if each["task"] == "places"] == loaded


def test_epochs_are_lightnings_and_the_rate_stays_under_its_peak(home, tmp_path):
    fitted(home, tmp_path, max_epochs=2, callbacks=[events := Events()])
    steps = [event[1:] for event in events.seen if event[0] == "step"]
    assert steps == [(step // 6, step % 6, step) for step in range(12)]
    assert [event[1] for event in events.seen if event[0] == "validated"] == [6, 12]
    assert events.rates == pytest.approx([1e-3, *(1e-3 * left / 11 for left in range(11, 0, -1))])


@pytest.mark.parametrize(
    ("saving", "name", "events_before"),
    [
        ({"every_n_train_steps": 4}, "4", 4),  # inside an epoch
        ({"every_n_train_steps": 6}, "6", 6),  # before the validation and the epoch's end
        ({"save_on_train_epoch_end": False}, "6", 7),  # between the two
        ({}, "6", 8),  # after both
        ({"every_n_train_steps": 12}, "12", 14),  # before the last validation
    ],
)
def test_a_stock_checkpoint_resumes_with_nothing_skipped_or_repeated(home, tmp_path, saving, name, events_before):
    saver = stock.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, auto_insert_metric_name=False, **saving)
    _, whole, _ = fitted(home, tmp_path, max_steps=12, callbacks=[all_events := Events(), saver])
    _, resumed, _ = fitted(home, tmp_path, tmp_path / f"{name}.ckpt", max_steps=12, callbacks=[events := Events()])
    assert events.seen == all_events.seen[events_before:]
    assert gap(resumed.state_dict(), whole.state_dict()) == 0


def test_a_checkpoint_loads_with_no_data_or_encoder_and_then_tests_and_predicts(home, tmp_path):
    encoder, rows = shutil.copytree(home / "bert", tmp_path / "bert"), corpus.rows("colour", "val")
    tasks = {"colour": {"kind": "classification", "train": corpus.rows("colour", "train"), "test": rows}}
    unlabelled = {"colour": [*({"text": row["text"]} for row in rows), {"text": ""}]}
    data = package.MultiTaskDataModule(tasks, encoder, batch_size=5, predict=unlabelled, cache_dir=tmp_path)
    model, trainer = (
        package.MultiTaskModule(data, lr=1e-2, optimizer=torch.optim.RAdam),
        trainer_of(tmp_path, max_epochs=3),
    )
    trainer.fit(model, datamodule=data)
    shutil.rmtree(encoder)

    loaded = package.MultiTaskModule.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert gap(loaded.state_dict(), model.state_dict()) == 0 and loaded.hparams["lr"] == 1e-2
    (scores,) = trainer_of(tmp_path).test(loaded, datamodule=data, verbose=False)
    *predicted, blank = [
        each["prediction"] for batch in trainer_of(tmp_path).predict(loaded, datamodule=data) for each in batch
    ]
    assert blank is None
    right = sum(label == row["label"] for label, row in zip(predicted, rows, strict=True))
    assert scores["test/colour/accuracy"] == scores["test/score"] == pytest.approx(right / len(rows))
    loaded.save(tmp_path / "model")
    assert gap(load_network(tmp_path / "model").state_dict(), model.network.state_dict()) == 0


def test_scores_and_losses_reach_a_logger_at_their_steps(home, tmp_path):
    logger = CSVLogger(tmp_path)
    fitted(home, tmp_path, max_epochs=2, logger=logger, log_every_n_steps=4, limit_val_batches=1)
    rows = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert rows.dropna(subset="val/score")["step"].tolist() == [6, 12]
    assert rows.dropna(subset="lr")["step"].tolist() == [4, 6, 8, 12]
    assert set(rows["val/colour/examples"].dropna()) == set(rows["val/pair/examples"].dropna()) == {7}


def test_lockstep_callbacks_give_a_run_folder_that_resumes_after_a_signal(home, tmp_path, monkeypatch):
    def fit(folder, resume=True):
        saver = Checkpointer(folder)
        callbacks = [Probe(), Watchdog(), BestModel(folder), SafeStop(), saver, RunFolder(folder)]
        fitted(home, folder, saver.last if resume else None, max_epochs=2, callbacks=callbacks)
        return package.Run(folder).metrics

    whole = fit(tmp_path / "whole")
    monkeypatch.setenv("PROBE", "SIGTERM 7 0")
    with pytest.raises(SystemExit, match="143"):
        fit(tmp_path / "cut")
    with pytest.raises(InputError, match="pass ckpt_path="):
        fit(tmp_path / "cut", resume=False)
    assert fit(tmp_path / "cut") == whole
    assert (tmp_path / "cut" / "report.html").is_file() == ("report" in registry.addons())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate_grad_batches": 2}, "accumulate_grad_batches: .*micro_batch_size"),
        ({"overfit_batches": 1}, "overfit_batches"),
        ({"val_check_interval": timedelta(seconds=5)}, "val_check_interval: each rank has its own clock"),
        ({"precision": "bf16-true"}, "precision: bf16-true"),
        ({"max_epochs": -1}, "max_steps or trainer.max_epochs"),
        ({"callbacks": [stock.GradientAccumulationScheduler({0: 2})]}, "GradientAccumulationScheduler cannot"),
        ({"callbacks": [stock.EarlyStopping("val/score")]}, "EarlyStopping cannot be used: .*mode to max"),
        ({"callbacks": [stock.ModelCheckpoint(monitor="val/pair/acuracy")]}, "Did you mean 'val/pair/accuracy'"),
        ({"callbacks": [stock.StochasticWeightAveraging(1e-3)]}, "StochasticWeightAveraging .*max_epochs to 2"),
        ({"callbacks": [SafeStop()]}, "SafeStop needs lockstep.callbacks.Checkpointer"),
    ],
)
def test_what_would_break_a_guarantee_or_do_nothing_is_refused_by_name(home, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fitted(home, tmp_path, **{"max_epochs": 1} | options)
