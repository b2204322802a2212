"""Intervals against Wilson's and against simulated sets, and what a table's rows add up to."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from scipy import stats
from sklearn.metrics import f1_score, roc_auc_score

from lockstep.addons.analysis.intervals import MAX_UNITS, interval, units_for, wilson
from lockstep.addons.analysis.statistics import RowStatistics, Tally
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.scores import F1, Accuracy, Correlation


def task_with(metric):
    return SimpleNamespace(
        head="sequence", metrics=lambda: {"score": metric()}, metric_inputs=lambda rows, _: [*rows.T]
    )


def statistics(task, rows):
    batch = Batch([Example.of([Window([0], [0])])] * len(rows))
    return list(map(json.dumps, RowStatistics(task).of(torch.as_tensor(rows), batch)))


def tally_of(task, texts):
    chunks = [texts[start : start + 700] for start in range(0, len(texts), 700)]
    return Tally(task, chunks, units_for(np.ones(len(texts), bool)))


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (31, 38), (38, 38), (2900, 3080)])
def test_wilsons_interval_is_scipys(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert wilson(right / rows, rows) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("right", "rows"), [(80, 100), (400, 400), (1800, 5 * MAX_UNITS)])
def test_resampling_rows_or_groups_of_them_gives_nearly_wilsons_interval(right, rows):
    task = task_with(lambda: Accuracy(2))
    hit, miss = statistics(task, [[1, 1], [0, 1]])
    tally = tally_of(task, [hit] * right + [miss] * (rows - right))  # sorted, which the groups must not exploit
    assert interval(tally, "score", right / rows, rows) == pytest.approx(wilson(right / rows, rows), abs=0.005)


def test_the_interval_of_f1_covers_the_truth():
    task, cells = task_with(lambda: F1(2)), [[1, 1], [1, 0], [0, 1], [0, 0]]
    shares, texts, rng = [0.2, 0.05, 0.08, 0.67], np.array(statistics(task, cells)), np.random.default_rng(0)
    covered = 0
    for _ in range(200):
        tally = tally_of(task, rng.choice(texts, 100, p=shares).tolist())
        low, high = interval(tally, "score", tally.score("score"), 28)
        covered += low <= 0.4 / (0.4 + 0.05 + 0.08) <= high
    assert 184 <= covered <= 196


def test_a_correlations_interval_is_near_fishers():
    task = task_with(Correlation)
    pairs = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 300)
    expected = stats.pearsonr(*pairs.T)
    found = interval(tally_of(task, statistics(task, pairs)), "score", expected.statistic, 300)
    assert found == pytest.approx(expected.confidence_interval(), abs=0.01)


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
