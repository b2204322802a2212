"""Scores against scikit-learn, SciPy and seqeval, recomputed from what `predict` writes."""

import csv
import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from sklearn.preprocessing import MultiLabelBinarizer

import lockstep as package
from lockstep.tasks.scores import Correlation, Matthews
from tests.support import corpus
from tests.support.commands import EXACT


def classes(true, predicted):
    binary = {"pos_label": "yes"} if "yes" in true else {"average": "macro"}
    return {
        "accuracy": sklearn.accuracy_score(true, predicted),
        "f1": sklearn.f1_score(true, predicted, **binary),
        "mcc": sklearn.matthews_corrcoef(true, predicted),
    }


def label_sets(true, predicted):
    sides = [MultiLabelBinarizer(classes=corpus.COLOURS).fit_transform(side) for side in (true, predicted)]
    return {
        "accuracy": sklearn.accuracy_score(*sides),
        "f1": sklearn.f1_score(*sides, average="macro"),
        "micro_f1": sklearn.f1_score(*sides, average="micro"),
    }


def numbers(true, predicted):
    return {
        "pearson": stats.pearsonr(true, predicted)[0],
        "spearman": stats.spearmanr(true, predicted)[0],
        "mse": sklearn.mean_squared_error(true, predicted),
    }


def tags(true, predicted):
    return {"f1": seqeval.f1_score(true, predicted), "accuracy": seqeval.accuracy_score(true, predicted)}


def answers(true, predicted):
    """Every true answer is one word."""
    said = [[word for word in answer.split() if word not in ("a", "the")] for answer in predicted]
    pairs = [(each[0]["text"], words) for each, words in zip(true, said, strict=True)]
    return {
        "exact_match": sum(words == [word] for word, words in pairs) / len(pairs),
        "f1": sum(2 * (word in words) / (1 + len(words)) for word, words in pairs) / len(pairs),
    }


SCORERS = {"classification": classes, "multilabel": label_sets, "regression": numbers, "tagging": tags, "qa": answers}


@pytest.mark.addon("predict")
@pytest.mark.parametrize("name", [name for name, task in corpus.TASKS.items() if task["kind"] in SCORERS])
def test_scores_recomputed_from_predictions_on_three_ranks_equal_the_runs(lockstep, trained, tmp_path, name):
    rows = corpus.rows(name, "val")
    true = [row.pop("answers" if "answers" in row else "label") for row in rows]
    unlabelled, output = corpus.write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    lockstep.run(
        "predict", f"name={name}", f"input={unlabelled}", f"output={output}", "trainer.devices=3", run_dir=trained.dir
    )
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    assert [line["line"] for line in lines] == list(range(1, len(rows) + 1))
    predicted = [line["prediction"] for line in lines]
    assert len(set(map(str, predicted))) > 1
    expected = SCORERS[corpus.TASKS[name]["kind"]](true, predicted)
    assert {key: trained.metrics["val"][name][key] for key in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.addon("evaluate")
def test_evaluate_on_three_ranks_repeats_the_runs_metrics(lockstep, trained, tmp_path):
    output = tmp_path / "scores.json"
    lockstep.run("evaluate", "trainer.devices=3", "data.num_workers=1", f"output={output}", run_dir=trained.dir)
    again = json.loads(output.read_text())
    assert again["step"] == trained.metrics["step"]
    for name, scores in trained.metrics["val"].items():
        assert again["val"][name] == pytest.approx(scores, rel=1e-6, abs=1e-6)
    assert again["val"]["cloze"]["perplexity"] == pytest.approx(math.exp(again["val"]["cloze"]["loss"]))


def test_the_saved_model_is_chosen_by_the_mean_of_main_scores(trained):
    with (trained.dir / "csv" / "metrics.csv").open() as file:
        rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file) if row["val/pair/loss"]]
    main = [f"{name}/accuracy" for name in ("colour", "pair", "flow")] + ["amount/pearson"]
    main += [f"{name}/f1" for name in corpus.present("colours", "places", "where")]
    for row in rows:
        merits = [*(row[f"val/{key}"] for key in main), 1 / (1 + row["val/cloze/loss"])]
        assert row["val/score"] == pytest.approx(sum(merits) / len(merits))
    assert [row["step"] for row in rows] == [100, 200, 300]
    (kept,) = [row for row in rows if row["step"] == trained.metrics["step"]]
    assert f"Keeping the weights of step {trained.metrics['step']}" in trained.output
    unseen = trained.metrics["val"] | trained.metrics.get("val_unseen", {})
    assert unseen["amount"]["mse"] == pytest.approx(kept["val/amount/mse"], abs=1e-6)


def test_every_metric_survives_two_examples_on_three_ranks(lockstep, tmp_path):
    options = [*EXACT, "trainer.max_steps=2", "tasks.pair.kind=tests.support.plugins.Ranked"]
    for name in corpus.TASKS:
        options.append(
            f"tasks.{name}.val={corpus.write_rows(tmp_path / f'{name}.jsonl', corpus.rows(name, 'val')[:2])}"
        )
    options.append(f"tasks.amount.test={corpus.write_rows(tmp_path / 'one.jsonl', corpus.rows('amount', 'val')[:1])}")
    one, three = (lockstep.train(*options, f"trainer.devices={ranks}").metrics for ranks in (1, 3))
    for name, scores in one["val"].items():
        assert three["val"][name] == pytest.approx(scores, abs=1e-6)
        assert scores["examples"] == 2 and None not in scores.values()
    assert three["test"]["amount"]["pearson"] is None


@pytest.fixture(scope="module")
def word_tagger(home):
    tasks = {"t": {"kind": "tagging", "train": [{"text": ["a", "red", "cat"], "label": ["0", "1", "2"]}]}}
    return package.MultiTaskDataModule(tasks, home / "bert", cache_dir=home / "cache").tasks["t"]


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=2, max_size=12))
def test_our_own_metrics_match_also_with_ties_and_constants(word_tagger, pairs):
    predicted, true = torch.tensor(pairs).T
    assert float(Matthews(3)(predicted, true)) == pytest.approx(sklearn.matthews_corrcoef(true, predicted), abs=1e-9)
    for metric, reference in ((Correlation(), stats.pearsonr), (Correlation(ranked=True), stats.spearmanr)):
        expected = reference(predicted.tolist(), true.tolist())[0]
        assert float(metric(predicted.double(), true.double())) == pytest.approx(expected, abs=1e-9, nan_ok=True)
    sentence = package.Doc.from_words(["a"] * len(pairs))
    sides = ([replace(sentence, tags=list(map(str, side.tolist())))] for side in (predicted, true))
    macro = word_tagger.metrics()["f1"](*sides)
    assert float(macro) == pytest.approx(sklearn.f1_score(true, predicted, average="macro"))
