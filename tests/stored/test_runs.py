"""Runs, checkpoints and exports of earlier releases open, and continue to the weights that those releases reached."""

import json
import re
import shutil
from pathlib import Path

import pandas
import pytest
from safetensors.torch import load_file

import lockstep as package
from lockstep.scoring import task_of
from lockstep.step.optimizer import cosine
from lockstep.storage.checkpoints import LAST, load_checkpoint
from tests.stored import own_trainer
from tests.stored.runs import FLOAT64, FOLDS, INPUTS, RUNS
from tests.support.commands import Run, gap
from tests.support.results import approximately

# The stored runs use most add-ons, and open through `migrations`.
pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.addon(
        "distil", "evaluate", "lora", "migrations", "multilabel", "predict", "qa", "relations", "search", "update"
    ),
]

STORED = Path(__file__).with_name("project")
WHOLE_RUNS = ["release_1/all_kinds", "release_2/all_kinds", pytest.param("release_2/update", marks=pytest.mark.lora)]
WHOLE_RUNS += ["release_3/all_kinds", "release_3/update"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy of the stored project, as the current folder."""
    folder = shutil.copytree(STORED, tmp_path / "project")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    return folder


@pytest.fixture
def repeat(lockstep, project):
    """Repeats the command of a stored run, in its folder `state`."""

    def train(name, state, *more, **options):
        return lockstep.run("train", *RUNS[name][0], *more, run_dir=project / name / state, cwd=project, **options)

    return train


def finished(name):
    return Run(None, None, None, STORED / name / "finished")


def assert_same_scores(found, stored):
    """Later releases may add scores."""
    assert found.keys() == stored.keys()
    for task, scores in stored.items():
        assert {key: found[task][key] for key in scores} == pytest.approx(scores, abs=1e-6), task


def assert_same_predictions(model, file, tolerance):
    """Later releases may add keys to a result."""
    for task, stored in json.loads(file.read_text()).items():
        results = zip(model.predict(task, INPUTS[task]), stored, strict=True)
        found = [{key: result[key] for key in earlier} for result, earlier in results]
        assert json.loads(json.dumps(found)) == approximately(stored, tolerance), task


def calibrations(run):
    tasks = json.loads((run.dir / "model" / "tasks.json").read_text())["tasks"]
    return {name: task["calibration"] for name, task in tasks.items() if task.get("calibration")}


@pytest.mark.parametrize("name", WHOLE_RUNS)
def test_a_model_scores_and_predicts_as_it_did(lockstep, project, name):
    run_dir = project / name / "finished"
    assert_same_predictions(package.load(run_dir), project / name / "predictions.json", 1e-6)
    lockstep.run("evaluate", "output=scores.json", "trainer.precision=64", run_dir=run_dir, cwd=project)
    stored = finished(name).metrics["val"]
    stored.pop("hue/earlier", None)  # only the update itself scores the earlier model's rows
    assert_same_scores(json.loads(Path("scores.json").read_text())["val"], stored)


@pytest.mark.parametrize("name", WHOLE_RUNS)
def test_a_finished_run_is_recognised_and_another_setting_is_refused(repeat, name):
    assert "has finished, and is left as it is" in repeat(name, "finished").output
    refused = repeat(name, "finished", "optim.schedule=cosine", ok=False)
    assert "optim.schedule ('linear' against 'cosine')" in refused.output


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("release_1/all_kinds", 16),
        ("release_2/all_kinds", 18),
        pytest.param("release_2/update", 7, marks=pytest.mark.lora),
        ("release_3/all_kinds", 135),
        ("release_3/update", 4),
    ],
)
def test_an_interrupted_run_continues_to_the_unbroken_runs_weights(repeat, name, step):
    resumed, whole = repeat(name, "interrupted", RENDER_CHARTS=1), finished(name)
    assert f"Resuming after step {step}" in resumed.output
    assert gap(resumed.weights, whole.weights) < 1e-9
    assert (resumed.audit["steps"], resumed.audit["validations"]) == (whole.audit["steps"], whole.audit["validations"])
    assert_same_scores(resumed.metrics["val"], whole.metrics["val"])
    if name == "release_1/all_kinds":
        assert "Warning" not in resumed.output
        assert_last_weights_of_release_1(resumed)
    else:
        assert calibrations(whole).keys() >= {"colours"}
        now, then = calibrations(resumed), calibrations(whole)
        # Those releases fitted on seen rows too. Of an update's tasks, only `hue` is fitted again.
        unseen = resumed.metrics.get("val_unseen", {})
        for task in now.keys() & map(task_of, unseen) & ({"hue"} if name.endswith("update") else now.keys()):
            sets = [scores for key, scores in (resumed.metrics["val"] | unseen).items() if task_of(key) == task]
            assert now.pop(task)["rows"] == sum(scores["examples"] for scores in sets) < then.pop(task)["rows"]
        assert now == approximately(then, 1e-6)


def assert_last_weights_of_release_1(run):
    """`model/` holds the best weights, which are earlier ones."""
    found, stored = (load_checkpoint(each.dir / LAST)["state_dict"] for each in (run, finished("release_1/all_kinds")))
    assert gap({name: found[f"network.{name}"] for name in stored}, stored) < 1e-9


@pytest.mark.addon("folds")
def test_a_cross_validation_continues_with_its_second_fold(lockstep, project):
    folds = project / "release_3/folds"
    resumed = lockstep.run("train", *FOLDS, run_dir=folds / "interrupted", cwd=project)
    metrics, stored = resumed.metrics, json.loads((folds / "metrics.json").read_text())
    intervals, stored_intervals = (each.pop("intervals")["val"] for each in (metrics, stored))
    assert metrics == approximately(stored, 1e-9)
    assert intervals == approximately(stored_intervals, 0.005)  # release 3 had another jackknife
    found, stored = (pandas.read_csv(folder / "suspects.csv") for folder in (resumed.dir, folds))
    pandas.testing.assert_frame_equal(found, stored, atol=1e-9)


@pytest.mark.parametrize("name", ["release_2/all_kinds", "release_3/all_kinds"])
def test_a_run_whose_rows_are_read_differently_today_is_kept_and_can_be_trained_on(repeat, project, name):
    run_dir = project / name / "interrupted"
    manifest = json.loads((run_dir / "model/tasks.json").read_text())
    manifest["tasks"]["pair"]["survey"]["rows"] += 1  # as if its reader had kept a row that is now left out
    (run_dir / "model/tasks.json").write_text(json.dumps(manifest))
    before = {file: file.read_bytes() for file in run_dir.rglob("*") if file.is_file()}

    refused = repeat(name, "interrupted", ok=False)
    assert "tasks.pair.train: it is unchanged, but now gives other rows or labels" in refused.output
    assert "Traceback" not in refused.output
    assert {file: file.read_bytes() for file in before} == before

    (remedy,) = re.findall(r"init_from=\S+", refused.output)
    still = ("optim.lr=1e-30", "trainer.max_steps=1", "trainer.val_check_interval=1")
    weights = load_checkpoint(run_dir / LAST)["state_dict"]  # a run's first weights are float32
    restarted = repeat(name, "anew", remedy, *still).weights
    assert gap(restarted, {key: weights[f"network.{key}"].float() for key in restarted}) < 1e-12


@pytest.mark.parametrize("name", ["release_1/all_kinds", pytest.param("release_2/update", marks=pytest.mark.lora)])
def test_two_ranks_start_from_an_old_checkpoint_as_one_does(lockstep, project, name):
    settings = (*FLOAT64, "task=tasks/colour.yaml", f"init_from={name}/interrupted/{LAST}", "trainer.max_steps=2")
    two, one = (
        lockstep.run("train", *settings, f"trainer.devices={devices}", run_dir=project / f"{devices}", cwd=project)
        for devices in (2, 1)
    )
    assert gap(one.weights, two.weights) < 1e-9


def test_a_run_is_repeated_from_its_config_and_the_key_release_is_explained(lockstep, project):
    stored = project / "release_3/all_kinds/finished"
    config = (stored / "config.yaml").read_text().replace("/tmp/project", str(project))
    (project / "config.yaml").write_text(config)
    again = ("train", "--config-dir", project, "--config-name", "config")
    repeated = lockstep.run(*again, run_dir=project / "again", cwd=project)
    assert gap(repeated.weights, finished("release_3/all_kinds").weights) < 1e-9

    refused = lockstep.run(*again, "tasks.pair.release=2", run_dir=project / "refused", cwd=project, ok=False)
    assert "tasks.pair: the key `release` is gone, so remove it." in refused.output


def test_a_checkpoint_of_release_1_continues_in_another_folder(repeat):
    checkpoint = "ckpt_path=release_1/all_kinds/finished/checkpoints/step-000000024.ckpt"
    assert_last_weights_of_release_1(repeat("release_1/all_kinds", "elsewhere", checkpoint))


def test_a_run_begun_under_release_1s_default_dropout_continues_with_that(repeat):
    resumed = repeat("release_1/default_dropout", "interrupted")
    assert "Resuming after step 4" in resumed.output and "dropout: null" in (resumed.dir / "config.yaml").read_text()
    assert "has finished" in repeat("release_1/default_dropout", "interrupted").output


def test_a_run_under_a_users_own_trainer_continues_and_is_then_finished(project):
    resumed, whole = (
        Run(None, None, None, project / "release_2/own_trainer/interrupted"),
        finished("release_2/own_trainer"),
    )
    assert load_checkpoint(resumed.dir / LAST)["global_step"] == 4
    own_trainer.with_run_folder(resumed.dir)
    assert "checkpoint.select: best" in (resumed.dir / "config.yaml").read_text()  # the default of its release
    assert gap(resumed.weights, whole.weights) < 1e-9
    assert_same_scores(resumed.metrics["val"], whole.metrics["val"])
    with pytest.raises(package.InputError, match=r"^The run in \S+ has finished"):
        own_trainer.with_run_folder("release_2/own_trainer/finished")


def test_the_checkpoint_of_a_command_opens_as_a_module(project):
    checkpoint = project / "release_2/all_kinds/finished" / LAST
    module = package.MultiTaskModule.load_from_checkpoint(checkpoint)
    assert module.network.tasks.keys() == json.loads(Path("release_2/all_kinds/predictions.json").read_text()).keys()
    stored = load_checkpoint(checkpoint)["state_dict"]
    assert gap(module.state_dict(), stored) < 1e-6  # a module opens in float32


@pytest.mark.parametrize("schedule", ["given again", "from the checkpoint"])
def test_a_stock_checkpoint_that_names_a_function_of_release_2_continues(project, schedule):
    """Its schedule was `lockstep.model.optimizer.cosine`."""
    folder = project / "release_2/stock_checkpoint"
    checkpoint = folder / "step=6.ckpt"
    if schedule == "given again":
        own_trainer.with_stock_checkpoints("continued", cosine, checkpoint)
    else:
        data = own_trainer.new_data()
        module = package.MultiTaskModule.load_from_checkpoint(checkpoint, data=data)
        own_trainer.Trainer(**own_trainer.TRAINER).fit(module, datamodule=data, ckpt_path=checkpoint)
        module.save("continued/model")
    assert gap(load_file("continued/model/model.safetensors"), load_file(folder / "model/model.safetensors")) < 1e-9
    assert package.MultiTaskModule.load_from_checkpoint(checkpoint).network.tasks.keys() == own_trainer.TASKS.keys()


@pytest.mark.addon("export")
@pytest.mark.onnx
@pytest.mark.parametrize("release", ["release_2", "release_3"])
def test_an_onnx_export_predicts_as_it_did(lockstep, project, release):
    folder = project / release / "onnx"
    assert_same_predictions(package.load(folder / "export"), folder / "predictions.json", 1e-5)  # float32's rounding
    output = lockstep.run("predict", "name=colour", f"text={INPUTS['colour'][0]}", run_dir=folder / "export").output
    *warnings, printed = output.splitlines()
    stored = json.loads((folder / "predictions.json").read_text())["colour"][0]
    assert {key: json.loads(printed)[key] for key in stored} == approximately(stored)
    assert ["hue abstains on EVERY input" in line for line in warnings] == ([True] if release == "release_3" else [])
