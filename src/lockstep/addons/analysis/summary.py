"""What `metrics.json` holds besides the scores: `intervals`, `slices` and `labels`. All come from the tables."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.addons.analysis.intervals import interval, units_for, wilson
from lockstep.addons.analysis.slices import slice_columns
from lockstep.addons.analysis.statistics import Tally
from lockstep.addons.analysis.table import Table, slice_column
from lockstep.data.loading import Feeds
from lockstep.scoring import UNSEEN, Scores, as_scores
from lockstep.tasks.base import Task

SHARES = ("accuracy", "exact_match")  # scores that, for most kinds, are the share of the rows that are right


def summary(folder: Path, splits: Mapping[str, Feeds], scores: Mapping[str, Scores]) -> dict[str, Any]:
    """The three sections, each by split and set, for the `scores` whose tables are in `folder`."""
    found: dict[str, Any] = {"intervals": {}, "slices": {}, "labels": {}}
    for split, feeds in splits.items():
        for name, feed in feeds.items():
            for part in recorded_splits(scores, split, name):
                for section, content in _of_set(Table(folder, part, name), feed.task, scores[part][name]).items():
                    found[section].setdefault(part, {})[name] = content
            if (unseen := scores.get(split + UNSEEN, {}).get(name)) and unseen["examples"]:
                table, counted = Table(folder, split, name), ~np.isin(np.arange(len(feed)), list(feed.shared))
                intervals = _intervals(table, feed.task, unseen, counted, label_scores(table, counted))
                found["intervals"].setdefault(split + UNSEEN, {})[name] = intervals
    return found


def recorded_splits(scores: Mapping[str, Scores], split: str, name: str) -> list[str]:
    """Those under which a set has a table: `split`, and then one for each further version of its task."""
    return [part for part in scores if part.startswith(split) and part != split + UNSEEN and name in scores[part]]


def _of_set(table: Table, task: Task, scores: dict[str, Any]) -> dict[str, Any]:
    everything = np.ones(len(table), bool)
    labels = label_scores(table, everything)
    intervals = _intervals(table, task, scores, everything, labels)
    slices = {str(column): _slices(table, task, column, list(intervals)) for column in slice_columns(task)}
    found = {"intervals": intervals, "slices": slices, "labels": labels}
    return {section: content for section, content in found.items() if content}


def _intervals(
    table: Table, task: Task, scores: dict[str, Any], counted: np.ndarray, labels: dict[str, Any]
) -> dict[str, list[float]]:
    tally, rows = Tally(task, table.chunks("statistics"), units_for(counted)), int(counted.sum())
    right = int(np.fromiter((wrong is False for wrong in table.cells("wrong")), bool)[counted].sum())
    # A model may always give the commonest label, so a perfect score rests on the cases of the others.
    supports = sorted(each["support"] for each in labels.values())
    cases = sum(supports[:-1]) or sum(supports) or rows
    found = {}
    for name in tally.reproduced(scores):
        if name in SHARES and math.isclose(scores[name], right / rows, rel_tol=1e-6):
            found[name] = list(wilson(scores[name], rows))
        elif bounds := interval(tally, name, scores[name], cases):
            found[name] = list(bounds)
    return found


def _slices(table: Table, task: Task, column: int | str, names: list[str]) -> Scores:
    """The scores `names` for each of the column's values, in their order."""
    numbers: dict[str, int] = {}
    units = np.fromiter((numbers.setdefault(value, len(numbers)) for value in table.cells(slice_column(column))), int)
    tally, found = Tally(task, table.chunks("statistics"), units), {}
    for value, number in sorted(numbers.items()):
        own = np.arange(len(numbers)) == number
        found[value] = as_scores(int(tally.rows[number]), {name: tally.score(name, own) for name in names})
    return found


def label_scores(table: Table, counted: np.ndarray) -> dict[str, dict[str, Any]]:
    """Those of each label that is true or predicted in a `counted` row. A score with nothing to divide by is None."""
    found, missed, extra = Counter[str](), Counter[str](), Counter[str]()
    for row, counts in zip(table.explained_rows(), counted, strict=True):
        if counts and "found" in row:
            found.update(row["found"])
            missed.update(row["missed"])
            extra.update(row["extra"])
    scores = {}
    for label in sorted(found + missed + extra):
        right, predicted, true = found[label], found[label] + extra[label], found[label] + missed[label]
        scores[label] = {
            "precision": right / predicted if predicted else None,
            "recall": right / true if true else None,
            "f1": 2 * right / (predicted + true),
            "support": true,
        }
    return scores
