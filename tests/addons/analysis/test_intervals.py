"""Intervals against Wilson's and against simulated sets, and what a table's rows add up to."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from scipy import stats
from sklearn.metrics import f1_score, roc_auc_score

from lockstep.addons.analysis.differences import Difference, changes_between
from lockstep.addons.analysis.intervals import wilson
from lockstep.addons.analysis.statistics import RowStatistics, Tally
from lockstep.addons.analysis.units import MAX_UNITS, Grouping
from lockstep.model.inference import ScoredBatch
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.scores import F1, Accuracy, Correlation
from tests.addons.analysis.simulation import copied, coverage, in_groups, interval_of, scored
from tests.support import corpus


def task_with(metric):
    return SimpleNamespace(
        head="sequence", metrics=lambda: {"score": metric()}, metric_inputs=lambda rows, _: [*rows.T]
    )


def statistics(task, rows):
    batch = Batch([Example.of([Window([0], [0])])] * len(rows))
    return list(map(json.dumps, RowStatistics(task).of(ScoredBatch(task, batch, torch.as_tensor(rows)))))


def tally_of(task, texts):
    return Tally(task, [texts[:30], texts[30:]], np.arange(len(texts)))


def answering(right, rows, name="accuracy"):
    """The rows are sorted, which their units must not exploit."""
    return scored(name, lambda: Accuracy(2), [1] * right + [0] * (rows - right), [1] * rows)


def difference(name, metric, before, after, true, grouping=None):
    old, new = (scored(name, metric, answers, true) for answers in (before, after))
    changes, changed = changes_between(old, new, (grouping or in_groups([1] * len(true))).units())
    counts = Counter(fixed=sum(was != wanted == now for was, now, wanted in zip(before, after, true, strict=True)))
    return Difference(new.task, old.scores, new.scores, changes, changed, counts, {})


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (31, 38), (38, 38), (2900, 3080)])
def test_wilsons_interval_is_scipys(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert wilson(right / rows, rows) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("right", "rows"), [(80, 100), (400, 400), (1800, 5 * MAX_UNITS)])
def test_resampling_rows_or_groups_of_them_gives_nearly_wilsons_interval(right, rows):
    found = interval_of(answering(right, rows, "another share"), in_groups([1] * rows))
    assert found == pytest.approx(wilson(right / rows, rows), abs=0.005)


def test_a_correlations_interval_is_near_fishers():
    pairs = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 300)
    found = interval_of(scored("pearson", Correlation, *pairs.T), in_groups([1] * 300))
    assert found == pytest.approx(stats.pearsonr(*pairs.T).confidence_interval(), abs=0.01)


@pytest.mark.parametrize(
    ("shape", "score"),
    [
        ("5 groups of 40", "Accuracy"),
        ("60 texts, and 12 more 10 times each", "Accuracy"),
        ("20 groups of unequal size", "F1"),
        ("10 groups of 20", "Pearson"),
        ("10 groups of 20", "Change of accuracy"),
    ],
)
def test_intervals_cover_the_truth(shape, score):
    assert 0.92 <= coverage(shape, score, sets=300) <= 0.98


def test_copies_do_not_narrow_an_interval():
    once, often = (interval_of(answering(30 * n, 40 * n, "another share"), copied([n] * 40)) for n in (1, 25))
    assert often == pytest.approx(once, abs=1e-3)


def test_a_perfect_score_rests_on_its_groups_and_a_mistake_does_not_raise_its_bound_at_a_stroke():
    perfect, nearly = (interval_of(answering(right, 500), in_groups([50] * 10)) for right in (500, 499))
    assert perfect == pytest.approx(wilson(1, 10)) and nearly[0] < 0.92
    assert interval_of(answering(45, 50), in_groups([50])) == pytest.approx(wilson(0.9, 1))


def test_a_million_rows_are_dealt_into_few_units_of_whole_groups():
    units = in_groups([4] * 250_000).units()
    assert len(units) == 50 and units.groups == 250_000 and not np.ptp(units.of_row.reshape(-1, 4), axis=1).any()


@pytest.mark.parametrize("streaming", [False, True])
def test_a_sets_groups_are_its_copies_and_its_values_of_split_by(prepare, tmp_path, streaming):
    texts = ["red one", "Red  one!", "blue two", "not labelled", "red three", "blue four", "red five"]
    test = [{"text": text, "label": text.split()[0].lower()} for text in texts]
    test[3]["label"] = None
    corpus.write_rows(tmp_path / "plain.jsonl", test)
    corpus.write_rows(tmp_path / "named.jsonl", [row | {"by": by} for row, by in zip(test, "abcdcef", strict=True)])
    train = [{"text": f"text {i}", "label": ["red", "blue"][i % 2], "by": i // 4} for i in range(80)]
    corpus.write_rows(tmp_path / "a.jsonl", train)
    keys = {"val": 0.25, "split_by": "by", "test": {name: f"{name}.jsonl" for name in ("plain", "named")}}
    splits = prepare(kind="classification", train="a.jsonl", streaming=streaming, **keys)
    assert Grouping.of(splits["val"]["t"]).units().rows.tolist() == [4] * 5
    for name, groups in (("plain", [0, 0, 1, 2, 3, 4]), ("named", [0, 0, 1, 1, 2, 3])):
        grouping = Grouping.of(splits["test"][f"t/{name}"])
        assert np.unique(grouping.groups, return_inverse=True)[1].tolist() == groups
        assert len(set(grouping.texts)) == 5
    other = prepare(kind="classification", train="a.jsonl", val="a.jsonl", streaming=streaming)["val"]["t"]
    assert [len(Grouping.of(other, tasks).units()) for tasks in ([], [splits["val"]["t"].task])] == [80, 20]


@pytest.mark.parametrize(("name", "metric"), [("accuracy", lambda: Accuracy(3)), ("f1", lambda: F1(3))])
@pytest.mark.parametrize(("right", "swapped"), [(2, 2), (80, 16)])
@pytest.mark.parametrize("fixed", [4, 12])
def test_one_wrong_answer_for_another_is_no_sign_of_a_better_model(name, metric, right, swapped, fixed):
    true = np.arange(fixed + swapped + right) % 3
    errors = [1] * (fixed + swapped) + [0] * right, [0] * fixed + [2] * swapped + [0] * right
    found = difference(name, metric, *((true + each) % 3 for each in errors), true)
    assert found.changed == fixed and (found.verdict == "better") == (fixed == 12)


@pytest.mark.parametrize(
    ("before", "grouping", "verdict"),
    [
        ([0] * 20 + [1] * 60, in_groups([1] * 80), "better"),
        ([0] * 20 + [1] * 60, copied([20] + [1] * 60), "within noise"),
        ([0, 1, 1, 1] * 19 + [1] * 4, in_groups([16] * 5), "too few groups differ"),
    ],
)
def test_fixed_rows_count_by_their_groups(before, grouping, verdict):
    assert difference("accuracy", lambda: Accuracy(2), before, [1] * 80, [1] * 80, grouping).verdict == verdict


@pytest.mark.parametrize(
    "rows", [([1, 0, 0], [0, 1, 0], [0, 1, 0]), ([0, 0], [1, 0], [1, 0]), ([0] * 3, [1] * 3, [1] * 3)]
)
def test_a_change_of_f1_has_a_wide_interval_within_what_is_possible(rows):
    found = difference("f1", lambda: F1(2), *rows)
    low, high = found.changes["f1"]["interval"]
    assert -1 <= low < 0.5 and high == 1 and found.verdict != "better"


def test_equal_answers_on_few_rows_do_not_prove_equal_models():
    found = difference("accuracy", lambda: Accuracy(2), [0, 1] * 10, [0, 1] * 10, [1] * 20)
    assert found.verdict == "the same" and found.changes["accuracy"]["interval"][1] == pytest.approx(wilson(0, 20)[1])


def test_rows_add_up_to_stock_metrics_or_are_known_not_to():
    rng = np.random.default_rng(0)
    true, guessed = rng.integers(2, size=50), rng.random(50)
    for metric, expected in [
        (torchmetrics.classification.BinaryF1Score, f1_score(true, guessed > 0.5)),
        (torchmetrics.classification.BinaryAUROC, roc_auc_score(true, guessed)),
    ]:
        task = task_with(metric)
        task.metric_inputs = lambda row, _: (row[:, 0], row[:, 1].long())
        assert tally_of(task, statistics(task, np.c_[guessed, true])).reproduced({"score": expected}) == ["score"]
    task = task_with(torchmetrics.PearsonCorrCoef)  # it keeps running means
    tally = tally_of(task, statistics(task, np.c_[guessed, true]))
    assert tally.reproduced({"score": np.corrcoef(guessed, true)[0, 1]}) == []
