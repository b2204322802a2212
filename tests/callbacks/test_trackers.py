"""MLflow with a local database, and Comet as a stand-in: the real one calls out even when it is offline."""

import json
import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import pytest
import yaml

from lockstep import training
from lockstep.errors import Exit, InputError
from tests.support.plugins import PROBE

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
STEPS = ("trainer.max_steps=4", "trainer.log_every_n_steps=1")


@pytest.mark.mlflow
def test_mlflow_gets_one_run_with_the_settings_and_all_scores(lockstep, home, tmp_path):
    from mlflow import MlflowClient

    (task,) = yaml.safe_load((home / "pair.yaml").read_text())["tasks"].values()
    task["test"] = task["val"]
    (tmp_path / "tasks.yaml").write_text(yaml.safe_dump({"tasks": {"意图": task, "情感": task}}))
    address = f"sqlite:///{tmp_path}/mlflow.db"
    options = (f"task={tmp_path}/tasks.yaml", "logger=mlflow", PROBE, *STEPS)
    stopped = lockstep.train(*options, ok=False, PROBE="SIGTERM 1 0", MLFLOW_TRACKING_URI=address)
    client, run_id = MlflowClient(address), (stopped.dir / "mlflow_id.txt").read_text().strip()
    assert client.get_run(run_id).info.status == "KILLED"

    done = lockstep.train(*options, "trainer.devices=2", run_dir=stopped.dir, MLFLOW_TRACKING_URI=address)
    (run,) = client.search_runs([client.get_experiment_by_name("lockstep").experiment_id])
    assert (run.info.run_id, run.info.status) == (run_id, "FINISHED")
    assert (run.data.params["data.batch_size"], run.data.params["tasks.意图.kind"]) == ("7", "classification")
    assert sorted(row.step for row in client.get_metric_history(run_id, "lr")) == [1, 2, 3, 4]
    for name in ("意图", "情感"):
        assert run.data.metrics[f"test/{name}/loss"] == done.metrics["test"][name]["loss"]
        assert run.data.metrics[f"final/val/{name}/loss"] == done.metrics["val"][name]["loss"]
        assert f"val/{name}/loss" in run.data.metrics

    # A run that has been deleted in MLflow is made anew, with its whole history.
    client.delete_run(run_id)
    (done.dir / "metrics.json").unlink()
    lockstep.train(*options, run_dir=done.dir, MLFLOW_TRACKING_URI=address)
    new_id = (done.dir / "mlflow_id.txt").read_text().strip()
    assert new_id != run_id and len(client.get_metric_history(new_id, "lr")) == 4


@pytest.fixture
def comet(monkeypatch):
    package = MagicMock(__spec__=ModuleSpec("comet_ml", None))
    experiment = package.start.return_value
    experiment.get_key.return_value, experiment.project_name = "k" * 32, "lockstep"
    experiment.__internal_api__log_parameters__, experiment.__internal_api__log_metrics__ = MagicMock(), MagicMock()
    experiment.__internal_api__set_model_graph__ = MagicMock()
    monkeypatch.setitem(sys.modules, "comet_ml", package)
    monkeypatch.setattr("lightning.pytorch.loggers.comet._COMET_AVAILABLE", True)
    monkeypatch.setenv("COMET_DISABLE_AUTO_LOGGING", "1")  # Lightning sets it
    monkeypatch.setenv("COMET_START_ONLINE", "1")
    return package


def test_comet_starts_only_to_train_and_is_ended_and_continued(lockstep, comet, tmp_path, monkeypatch):
    words = ("logger=comet", "loggers.comet.online=false", f"run_dir={tmp_path}", *STEPS)
    settings = lockstep.settings(lockstep.tasks("pair"), *words)
    training.build(settings)  # as `doctor` does
    assert not comet.start.called

    with monkeypatch.context() as patch, pytest.raises(Exit):
        patch.setattr("lockstep.callbacks.RunFolder.on_fit_end", MagicMock(side_effect=Exit(143)))
        training.train(settings, training.ONE_CPU)
    experiment = comet.start.return_value
    assert experiment.end.call_count == 1
    assert os.environ["COMET_START_ONLINE"] == "0" and "disabled" not in comet.ExperimentConfig.call_args.kwargs
    training.train(settings, training.ONE_CPU)
    training.train(settings, training.ONE_CPU)  # it has finished
    assert [call.kwargs["experiment_key"] for call in comet.start.call_args_list] == [None, "k" * 32]
    assert experiment.end.call_count == 2
    (parameters,) = experiment.__internal_api__log_parameters__.call_args_list
    assert parameters.kwargs["parameters"]["trainer.max_steps"] == 4
    rows = [call.args[0] for call in experiment.__internal_api__log_metrics__.call_args_list]
    assert sum("lr" in row for row in rows) == 4
    assert rows[-1]["final/val/pair/loss"] == json.loads((tmp_path / "metrics.json").read_text())["val"]["pair"]["loss"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["_target_=builtins.dict"], "builtins.dict is not a Lightning Logger"),
        (["_target_=lightning.pytorch.loggers.CSVLogger", "nmae=a"], "unexpected keyword argument 'nmae'"),
    ],
)
def test_a_wrong_logger_is_refused_without_being_started(lockstep, words, message):
    with pytest.raises(InputError, match=rf"^loggers\.own: .*{message}"):
        lockstep.job(lockstep.tasks("pair"), *(f"loggers.own.{word}" for word in words))
