"""`folds=K`: every row is held out once, by a holdout's rules, and wrong labels come first."""

import csv
import random
import shutil
from collections import Counter

import pandas as pd
import pytest
from sklearn.metrics import f1_score

import lockstep as package
from lockstep.errors import InputError
from tests.support import corpus
from tests.support.plugins import PROBE

ROWS = 240
FLIPPED = {"colour": (7, "red"), "colours": (9, ["green", "blue"]), "places": (11, None)}  # a line, and its new label


def one_word_entities(rng, i):
    """A word alone decides its tag, so the test's encoder can learn it."""
    before, (word, tag) = (
        corpus.words(rng, 1, 6),
        ((rng.choice(corpus.PLACES), "B-LOC") if i % 2 else ("green", "B-COL")),
    )
    return {"text": [*before, word], "label": ["O"] * len(before) + [tag]}


def rows_of(name):
    rng, row = random.Random(name), one_word_entities if name == "places" else corpus.ROWS[name]
    rows = [row(rng, i) | {"customer": i // 2} for i in range(ROWS)]
    line, label = FLIPPED.get(name, (1, rows[0]["label"]))
    rows[line - 1]["label"] = label or ["O"] * len(rows[line - 1]["label"])
    if name == "colour":
        rows[line - 1]["text"] = "=blue blue"
        rows[2]["label"] = None
    return rows


def task_file(folder, names, **keys):
    files = {name: str(corpus.write_rows(folder / f"{name}.jsonl", rows_of(name))) for name in names}
    tasks = {name: {key: corpus.TASKS[name].get(key) for key in ("kind", "text")} for name in names}
    tasks = {name: task | {"train": files[name]} | keys for name, task in tasks.items()}
    return f"task={corpus.write_tasks(folder / 'tasks.yaml', tasks)}"


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    tasks = task_file(tmp_path_factory.mktemp("folds"), [*FLIPPED, "amount"], split_by="customer")
    return tasks, "folds=3", "trainer.max_steps=300", "optim.lr=5e-3", "optim.head_lr_factor=3", "model.dropout=0"


@pytest.fixture(scope="module")
def run(lockstep, options):
    return lockstep.train(*options)


def table_of(folder, name):
    return pd.read_parquet(folder / "predictions" / "val" / f"{name}.parquet")


@pytest.mark.addon("multilabel")
def test_each_row_is_scored_once_by_the_fold_that_held_it_out(run):
    table = table_of(run.dir, "colour")
    assert table["line"].tolist() == [line for line in range(1, ROWS + 1) if line != 3]
    assert table.groupby((table["line"] - 1) // 2)["fold"].nunique().max() == 1  # a customer's rows
    for fold, rows in table.groupby("fold"):
        assert table_of(run.dir / f"fold-{fold}", "colour")["score"].tolist() == rows["score"].tolist()
        assert all(24 <= count <= 29 for count in Counter(rows["truth"]).values())
    scores, amounts = run.metrics["val"], table_of(run.dir, "amount")
    assert scores["colour"]["examples"] == ROWS - 1
    assert scores["colour"]["f1"] == pytest.approx(f1_score(table["truth"], table["prediction"], average="macro"))
    assert scores["amount"]["pearson"] == pytest.approx(amounts["truth"].corr(amounts["prediction"]))
    assert run.metrics["intervals"]["val"].keys() == scores.keys() and 0 < package.Run(run.dir).score < 1


@pytest.mark.addon("multilabel")
def test_a_fold_neither_trains_on_its_rows_nor_chooses_its_weights_on_them(lockstep, options, run):
    assert [package.Run(run.dir / f"fold-{fold}").metrics["step"] for fold in range(3)] == [300] * 3
    table = table_of(run.dir, "colour")
    trained = [doc.meta.line for doc in lockstep.job(*options, "fold=1").splits["train"]["colour"].docs]
    assert trained == table["line"][table["fold"] != 1].tolist()


@pytest.mark.addon("multilabel", "report")
def test_the_flipped_labels_are_the_first_suspects(run):
    with (run.dir / "suspects.csv").open(newline="") as file:
        suspects = list(csv.DictReader(file))
    assert [float(row["score"]) for row in suspects] == sorted((float(row["score"]) for row in suspects), reverse=True)
    first = {row["task"]: row for row in reversed(suspects)}
    assert {name: int(row["line"]) for name, row in first.items()} == {name: at for name, (at, _) in FLIPPED.items()}
    assert [first["colour"][key] for key in ("text", "label", "suggestion")] == ["'=blue blue", "red", "blue"]
    assert (first["places"]["label"], first["places"]["suggestion"]) == ("", "green [COL]")
    assert "green [COL]" in (run.dir / "report.html").read_text()


@pytest.mark.addon("multilabel", "predict")
def test_it_resumes_at_the_unfinished_fold_and_refuses_other_settings(lockstep, options, run, tmp_path):
    folder = shutil.copytree(run.dir, tmp_path / "run")
    (folder / "metrics.json").unlink()
    shutil.rmtree(folder / "fold-2")
    assert "folds (3 against 2)" in lockstep.train(*options, "folds=2", run_dir=folder, ok=False).output
    resumed = lockstep.train(*options, run_dir=folder)
    assert resumed.metrics == run.metrics and resumed.output.count("has finished, and is left as it is") == 2
    assert package.load(folder).predict("colour", ["red"]) == package.load(run.dir).predict("colour", ["red"])


@pytest.mark.parametrize(("name", "devices", "code"), [("SIGTERM", 1, 143), ("SIGUSR1", 2, 138)])
def test_a_signal_after_the_last_step_of_a_fold_stops_the_next_fold(lockstep, tmp_path, name, devices, code):
    options = task_file(tmp_path, ["colour"]), "folds=3", "trainer.max_steps=3", f"trainer.devices={devices}", PROBE
    run = lockstep.train(*options, ok=False, PROBE=f"late-{name} 3 {devices - 1}")
    assert run.code == code and f"{name}: saved step 1." in run.output
    assert [file.parent.name for file in run.dir.rglob("metrics.json")] == ["fold-0"]
    assert lockstep.train(*options, run_dir=run.dir).metrics["val"]


@pytest.mark.addon("multilabel", "predict")
def test_the_thresholds_are_the_best_on_the_rows_of_all_folds(run):
    rows, folds = pd.DataFrame(rows_of("colours")), table_of(run.dir, "colours")["fold"]
    scores = pd.concat(
        pd.DataFrame([each["scores"] for each in model.predict("colours", own["text"].tolist(), top_k=9)], own.index)
        for fold, own in rows.groupby(folds)
        for model in [package.load(run.dir / f"fold-{fold}")]
    ).sort_index()
    task = package.load(run.dir).network.tasks["colours"]
    assert task.calibration.rows == ROWS and task.calibration.thresholds.keys() == set(scores)
    for label, threshold in task.thresholds.items():
        truth = [label in labels for labels in rows["label"]]
        best = max(f1_score(truth, scores[label] > each) for each in (0.1, 0.3, 0.5, 0.7, 0.9))
        assert f1_score(truth, scores[label] > threshold) >= best


@pytest.mark.addon("multilabel")
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("tasks.amount.split_by=label folds=6", "fill only 5 of 6 folds"),
        ("fold=3", "needs folds=4"),
        ("init_from={run}/fold-0", "learns from has trained on"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(lockstep, options, run, option, message):
    with pytest.raises(InputError, match=message):
        lockstep.job(*options, *option.format(run=run.dir).split())
