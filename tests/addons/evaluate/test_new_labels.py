"""What the commands make of a file with labels that the model lacks."""

import json
import random

import pandas as pd
import pytest
from sklearn import metrics as sklearn

import lockstep as package
from tests.support import corpus

pytestmark = pytest.mark.addon("confidence", "predict", "report")
LABELS = [*corpus.COLOURS, "paris", "oslo"]


def rows(split, labels):
    """Each text holds its label. How often it says "very" keeps the sets apart."""
    rng = random.Random(split)
    true = [labels[row % len(labels)] for row in range(100)]
    return [
        {"text": corpus.sentence(rng, label, *["very"] * len(split), "see", "near"), "label": label} for label in true
    ]


TEST = rows("test", LABELS)


@pytest.fixture(scope="module")
def train(lockstep, tmp_path_factory):
    def run(labels, *options):
        folder = tmp_path_factory.mktemp("new_labels")
        sets = {"train": rows("train", labels), "val": rows("val", LABELS), "test": TEST}
        task = {key: str(corpus.write_rows(folder / f"{key}.jsonl", each)) for key, each in sets.items()}
        tasks = corpus.task_override(folder, {"t": {"kind": "classification", **task}})
        return lockstep.train(tasks, "trainer.max_steps=100", "optim.lr=5e-3", "model.dropout=0", *options)

    return run


@pytest.fixture(scope="module")
def run(train):
    return train(corpus.COLOURS)


@pytest.fixture(scope="module")
def careful(train):
    return train(corpus.COLOURS, "tasks.t.options.abstain=0.7")


def evaluate(lockstep, run, folder, *options):
    output = lockstep.run("evaluate", "split=test", f"output={folder / 'out.json'}", *options, run_dir=run.dir).output
    return output, json.loads((folder / "out.json").read_text())


def table_of(run):
    return pd.read_parquet(run.dir / "predictions" / "test" / "t.parquet")


def test_a_run_and_evaluate_on_two_ranks_count_them_as_wrong(lockstep, run, tmp_path):
    output, found = evaluate(lockstep, run, tmp_path, "trainer.devices=2")
    table, true = table_of(run), [row["label"] for row in TEST]
    assert table["truth"].tolist() == true and table["wrong"].tolist() == (table["prediction"] != true).tolist()
    assert table["loss"].isna().tolist() == [label not in corpus.COLOURS for label in true]
    expected = {
        "examples": 100,
        "loss": table["loss"].mean(),
        "accuracy": sklearn.accuracy_score(true, table["prediction"]),
        "f1": sklearn.f1_score(true, table["prediction"], average="macro"),
        "mcc": sklearn.matthews_corrcoef(true, table["prediction"]),
    }
    for metrics in (run.metrics, found):
        assert metrics["test"]["t"] == pytest.approx(expected, abs=1e-5)
        assert metrics["intervals"]["test"]["t"].keys() == {"loss", "accuracy", "f1", "mcc"}
        assert metrics["labels"]["test"]["t"]["oslo"] == {"precision": None, "recall": 0, "f1": 0, "support": 20}
    assert output.count("nor is 'oslo'. 40 of 100 rows have such a label. They count as wrong") == 1
    assert "The temperature is" in run.output and "oslo" in (run.dir / "report.html").read_text()


def test_under_abstain_they_are_out_of_scope_and_right_if_they_get_no_answer(careful):
    results = pd.DataFrame(package.load(careful.dir).predict("t", [row["text"] for row in TEST]))
    table, metrics = table_of(careful), careful.metrics
    new, right = ~table["truth"].isin(corpus.COLOURS), table["truth"] == table["prediction"]
    assert table["wrong"][new].tolist() == (~results["abstained"][new]).tolist() and 0 < table["wrong"][new].sum() < 40
    assert metrics["test"]["t"]["accuracy"] == pytest.approx(right[~new].mean())
    assert metrics["labels"]["test"]["t"].keys() == set(corpus.COLOURS)
    expected = {
        "answered": 1 - results["abstained"].mean(),
        "accuracy": right[~results["abstained"]].mean(),
        "out_of_scope": 40,
        "rejected": results["abstained"][new].mean(),
        "auroc": sklearn.roc_auc_score(~new, results["confidence"]),
    }
    assert {key: metrics["rejection"]["test"]["t"][key] for key in expected} == pytest.approx(expected, abs=1e-3)
    assert "40 of 100 rows have such a label. They are out of scope" in careful.output


def test_copies_of_the_rows_do_not_narrow_the_interval_of_the_answers(lockstep, careful, tmp_path):
    copies = corpus.write_rows(tmp_path / "copies.jsonl", TEST * 4)
    _, found = evaluate(lockstep, careful, tmp_path, f"tasks.t.test={copies}", "trainer.devices=2")
    once, four_times = (metrics["rejection"]["test"]["t"]["interval"] for metrics in (careful.metrics, found))
    assert four_times == pytest.approx(once, abs=0.01) and once[1] - once[0] > 0.1


def test_against_counts_them_as_wrong_for_the_model_that_lacks_them(lockstep, train, careful, tmp_path):
    wider = train(LABELS)
    output, found = evaluate(lockstep, wider, tmp_path, f"against={careful.dir}")
    before, after = ((table["truth"] == table["prediction"]).mean() for table in map(table_of, (careful, wider)))
    assert found["differences"]["test"]["t"]["accuracy"]["value"] == pytest.approx(after - before) and after > before
    assert "lacks 2 of the labels, such as 'oslo'. Their 40 cases in this set count as wrong for it." in output
    _, back = evaluate(lockstep, careful, tmp_path, f"against={wider.dir}")
    assert back["differences"]["test"]["t"]["accuracy"]["value"] == pytest.approx(before - after)
    assert back["test"]["t"] == pytest.approx(careful.metrics["test"]["t"], abs=1e-5)
