"""After the folds, a model trains on all rows, and is fitted to the answers of the folds' models."""

import json
import random
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import lockstep as package
from lockstep.errors import InputError
from tests.support import corpus

pytestmark = pytest.mark.addon("confidence", "predict")
LEARNING = ("trainer.max_steps=60", "optim.lr=5e-3", "optim.head_lr_factor=3", "checkpoint.every_n_steps=20")


@pytest.fixture(scope="module")
def rows():
    from tests.addons.confidence.test_abstaining import rows

    return {split: [row | {"customer": i // 2} for i, row in enumerate(rows(split))] for split in ("val", "test")}


@pytest.fixture(scope="module")
def options(tmp_path_factory, rows):
    """A fold has 40 rows, which is too few for any fit of its own."""
    folder = tmp_path_factory.mktemp("last_model")
    train, test = (str(corpus.write_rows(folder / f"{split}.jsonl", own)) for split, own in rows.items())
    task = {"kind": "classification", "train": train, "test": test, "options": {"abstain": 0.8}}
    return corpus.task_override(folder, {"t": task}), *LEARNING, "folds=3", "tasks.t.split_by=customer"


@pytest.fixture(scope="module")
def run(lockstep, options):
    return lockstep.train(*options)


def fitted(folder):
    task = json.loads((folder / "model/tasks.json").read_text())["tasks"]["t"]
    return task["calibration"], task["confidence"]


def test_the_temperature_and_the_threshold_come_from_each_folds_own_answers(run, rows):
    folds, parts = pd.read_parquet(run.dir / "predictions/val/t.parquet")["fold"], []
    for fold, own in pd.DataFrame(rows["val"]).groupby(folds):
        results = package.load(run.dir / f"fold-{fold}").predict("t", own["text"].tolist(), top_k=3)
        parts.append(pd.DataFrame(results).assign(label=own["label"].tolist()))
    table, (calibration, confidence) = pd.concat(parts), fitted(run.dir)
    logits = np.log(pd.DataFrame(table["scores"].tolist()))
    truth = logits.columns.to_numpy() == table[["label"]].to_numpy()
    targets = np.where(truth, 1 - 1 / 122, 1 / 122 / 2)
    best = optimize.minimize_scalar(lambda t: -(targets * special.log_softmax(logits / t, 1)).sum(), bounds=(0.1, 10))
    assert calibration["rows"] == 120 and calibration["temperature"] == pytest.approx(best.x, rel=0.02)

    likeness = table["confidence"] / table["score"]
    expected = (likeness * special.softmax(logits / calibration["temperature"], 1).max(1)).to_numpy()
    assert np.load(run.dir / "abstaining/t.npz")["confidence"] == pytest.approx(expected, abs=1e-3)
    pooled = pd.read_parquet(run.dir / "predictions/val/t.parquet").sort_values("fold", kind="stable")
    assert pooled["confidence"].tolist() == pytest.approx(expected, abs=1e-3) and "not calibrated" not in run.output
    answered, found = table[expected > confidence["threshold"]["value"]], run.metrics["rejection"]["val"]["t"]
    assert found["answered"] == len(answered) / 120 and 0.2 < found["answered"] < 1
    assert found["accuracy"] == pytest.approx((answered["prediction"] == answered["label"]).mean())
    assert "fitted on these val rows" in run.output and run.metrics["rejection"]["test"]["t"]["fitted_on"] == []


@pytest.mark.addon("evaluate", "update")
def test_the_folder_is_a_run_of_all_rows(lockstep, options, run, tmp_path):
    plain = lockstep.train(*options[:-2], "tasks.t.options.abstain=null")
    assert plain.output.splitlines()[-1] == run.output.splitlines()[-1] and "SHA-256" in run.output.splitlines()[-1]
    lockstep.run("evaluate", f"output={tmp_path / 'scores.json'}", run_dir=run.dir)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["test"] == run.metrics["test"] and scores["rejection"]["test"] == run.metrics["rejection"]["test"]
    update = lockstep.job(lockstep.tasks("pair"), f"init_from={run.dir}", "keep_tasks=true", "model.freeze=true")
    assert update.network.tasks["t"].calibration.abstain_up_to.value == fitted(run.dir)[1]["threshold"]["value"]


def test_it_resumes_in_the_last_model_and_a_folder_without_one_gets_it(lockstep, options, run, tmp_path):
    kept = lockstep.train(*options, "checkpoint.keep=3", run_dir=without_a_model(run.dir, tmp_path / "run"))
    assert kept.metrics == run.metrics and fitted(kept.dir) == fitted(run.dir)
    (kept.dir / "checkpoints/step-000000040.ckpt").replace(kept.dir / "checkpoints/last.ckpt")
    for name in ("metrics.json", "model/model.safetensors"):
        (kept.dir / name).unlink()
    resumed = lockstep.train(*options, run_dir=kept.dir)
    assert "Resuming after step 40" in resumed.output
    assert resumed.metrics == run.metrics and fitted(resumed.dir) == fitted(run.dir)


def without_a_model(run_dir, folder):
    shutil.copytree(run_dir, folder)
    for name in ("model", "checkpoints", "abstaining"):
        shutil.rmtree(folder / name)
    (folder / "metrics.json").unlink()
    with pytest.raises(InputError, match="fold-0"):
        package.load(folder)
    return folder


def test_after_folds_that_stop_early_it_trains_for_as_many_epochs(lockstep, options):
    stopping = "early_stopping.patience=1", "early_stopping.min_delta=1", "trainer.val_check_interval=2"
    run = lockstep.train(*options, *stopping)
    assert (package.Run(run.dir / "fold-0").metrics["step"], run.metrics["step"]) == (4, 6)


def test_too_few_rows_in_all_are_refused_before_any_fold(lockstep, options):
    with pytest.raises(InputError, match=r"takes 999 unseen validation rows, and it has 1\d\d\. Label more rows"):
        lockstep.job(*options, "tasks.t.options.abstain=0.999")


@pytest.mark.addon("multilabel")
def test_several_kinds_on_many_columns(lockstep, tmp_path):
    """The multi-label task has steps of its own, and its thresholds come from the folds."""
    rng = random.Random(0)
    rows = [corpus.multilabel(rng, i) | {"n": i % 5, "id": i, "size": ["s", "l"][i % 5 > 2]} for i in range(120)]
    columns = {"train": str(corpus.write_rows(tmp_path / "rows.jsonl", rows)), "text": ["text", "n", "id"]}
    tasks = {
        "colours": {"kind": "multilabel", **columns, "options": {"calibrate": True}},
        "size": {"kind": "classification", **columns, "label": "size", "options": {"abstain": 0.6}},
        "amount": {"kind": "regression", "joins": "size", "label": "n", "text": ["text", "size", "id"]},
    }
    run = lockstep.train(corpus.task_override(tmp_path, tasks), *LEARNING, "folds=2")
    assert [run.metrics["val"][name]["examples"] for name in tasks] == [120] * 3
    saved = json.loads((run.dir / "model/tasks.json").read_text())["tasks"]
    assert saved["colours"]["calibration"]["rows"] == saved["size"]["calibration"]["rows"] == 120
    assert saved["colours"]["calibration"]["thresholds"] and saved["size"]["confidence"]["threshold"]
    model = package.load(run.dir)
    assert [type(model.predict(name, rows[:1])[0]["prediction"]) for name in ("colours", "amount")] == [list, float]
