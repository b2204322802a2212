"""`lockstep.train`, on data in memory."""

import signal

import datasets
import pandas as pd
import pytest
from safetensors.torch import load_file

import lockstep as package
from tests.support import corpus
from tests.support.commands import gap

pytestmark = pytest.mark.usefixtures("restored_messages")


@pytest.fixture
def train(home, tmp_path):
    def call(tasks, name="run", trainer=(), **keys):
        return package.train(
            tasks,
            model={"encoder": str(home / "bert")},
            data={"batch_size": 7, "cache_dir": home / "cache"},
            optim={"lr": 1e-3},
            trainer={"max_steps": 6, "precision": "64-true", "accelerator": "cpu", **dict(trainer)},
            run_dir=tmp_path / name,
            **keys,
        )

    return call


def tasks_as(convert):
    names = corpus.present("colour", "places", "colours")
    splits = ("train", "val")
    return {n: corpus.TASKS[n] | {split: convert(corpus.rows(n, split)) for split in splits} for n in names}


def weights(run):
    return load_file(run.dir / "model" / "model.safetensors")


def test_frames_datasets_and_lists_train_as_files_do_on_the_command_line(lockstep, train, capsys):
    tasks = lockstep.tasks(*corpus.present("colour", "places", "colours"))
    files = lockstep.train(tasks, "trainer.max_steps=6", "trainer.precision=64-true", "model.dropout=hidden")
    handler = signal.getsignal(signal.SIGINT)
    runs = [
        train(tasks_as(pd.DataFrame), "frame"),
        train(tasks_as(datasets.Dataset.from_list), "dataset"),
        train(tasks_as(list), "list", trainer={"devices": 2}),
    ]
    for run in runs:
        assert gap(weights(run), files.weights) < 1e-9
        assert run.metrics["val"]["colour"] == pytest.approx(files.metrics["val"]["colour"])
    assert "on 2 CPU ranks" in capsys.readouterr().out and signal.getsignal(signal.SIGINT) == handler


def test_empty_cells_and_class_names_mean_what_they_mean_in_the_table(home, tmp_path):
    def data(table):
        tasks = {"own": {"kind": "classification", "train": table}}
        return package.MultiTaskDataModule(tasks, home / "bert", cache_dir=tmp_path).tasks["own"]

    texts = ["red", "blue", "green"]
    for empty in (pd.Series([0, None, 1]), pd.Series([0, None, 1], dtype="Int64")):
        task = data(pd.DataFrame({"text": texts, "label": empty}))
        assert (task.labels, task.survey.skipped) == (["0", "1"], 1)
    table = datasets.Dataset.from_dict({"text": texts, "label": [1, -1, 0]})
    task = data(table.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).with_format("torch"))
    assert (task.labels, task.survey.skipped) == (["no", "yes"], 1)
    with pytest.raises(package.InputError, match=r"tasks.own.train is a set. Give a path"):
        data({"a", "b"})


@pytest.mark.parametrize("devices", [1, 2])
def test_bad_input_raises(train, devices):
    tasks = {"own": {"kind": "classification", "train": corpus.rows("colour", "train"), "label": "lable"}}
    with pytest.raises(package.InputError, match=r"tasks.own.train: .*Did you mean 'label'"):
        train(tasks, trainer={"devices": devices})


def test_ctrl_c_saves_and_raises_and_the_same_call_continues(train, monkeypatch):
    probe = {"probe": {"_target_": "tests.support.plugins.Probe"}}
    whole = train(tasks_as(list), "whole", callbacks=probe)
    monkeypatch.setenv("PROBE", "SIGINT 2 0")
    with pytest.raises(KeyboardInterrupt):
        train(tasks_as(list), callbacks=probe)
    assert gap(weights(train(tasks_as(list), callbacks=probe)), weights(whole)) == 0


def test_a_signal_after_the_last_step_reaches_the_caller_once_the_run_has_finished(train, monkeypatch, tmp_path):
    monkeypatch.setenv("PROBE", "late-SIGINT 6 0")
    with pytest.raises(KeyboardInterrupt):
        train(tasks_as(list), callbacks={"probe": {"_target_": "tests.support.plugins.Probe"}})
    assert (tmp_path / "run" / "metrics.json").exists()
    assert train(tasks_as(list), "next").metrics["val"]


def test_a_stall_raises_and_leaves_the_interpreter_alive(train, monkeypatch):
    monkeypatch.setenv("PROBE", "pause 2 0")
    with pytest.raises(package.LockstepError, match="no progress"):
        train(tasks_as(list), callbacks={"probe": {"_target_": "tests.support.plugins.Probe"}}, timeout_s=3)
