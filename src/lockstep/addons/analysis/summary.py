"""What `metrics.json` holds besides the scores: `intervals`, `slices` and `labels`. All come from the tables."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.addons.analysis.intervals import Interval, interval, share_interval
from lockstep.addons.analysis.slices import slice_columns
from lockstep.addons.analysis.statistics import Tally
from lockstep.addons.analysis.table import Table, slice_column
from lockstep.addons.analysis.units import Grouping
from lockstep.data.loading import Feeds
from lockstep.scoring import UNSEEN, Scores, as_scores
from lockstep.tasks.base import Task

SHARES = ("accuracy", "exact_match")  # scores that, for most kinds, are the share of the rows that are right


def summary(
    folder: Path, splits: Mapping[str, Feeds], scores: Mapping[str, Scores], tasks: Collection[Task]
) -> dict[str, Any]:
    """The three sections, each by split and set, for the `scores` of some of `tasks`, whose tables are in `folder`."""
    found: dict[str, Any] = {"intervals": {}, "slices": {}, "labels": {}}
    for split, feeds in splits.items():
        for name, feed in feeds.items():
            grouping = Grouping.of(feed, tasks)
            for part in recorded_splits(scores, split, name):
                table = Table(folder, part, name)
                for section, content in _of_set(table, feed.task, scores[part][name], grouping).items():
                    found[section].setdefault(part, {})[name] = content
            if (unseen := scores.get(split + UNSEEN, {}).get(name)) and unseen["examples"]:
                table, counted = Table(folder, split, name), ~np.isin(np.arange(len(feed)), list(feed.shared))
                intervals = intervals_from(table, feed.task, unseen, grouping, counted, label_scores(table, counted))
                found["intervals"].setdefault(split + UNSEEN, {})[name] = intervals
    return found


def recorded_splits(scores: Mapping[str, Scores], split: str, name: str) -> list[str]:
    """Those under which a set has a table: `split`, and then one for each further version of its task."""
    return [part for part in scores if part.startswith(split) and part != split + UNSEEN and name in scores[part]]


def _of_set(table: Table, task: Task, scores: dict[str, Any], grouping: Grouping) -> dict[str, Any]:
    everything = np.ones(len(table), bool)
    labels = label_scores(table, everything)
    intervals = intervals_from(table, task, scores, grouping, everything, labels)
    slices = {str(column): _slices(table, task, column, list(intervals)) for column in slice_columns(task)}
    found = {"intervals": intervals, "slices": slices, "labels": labels}
    return {section: content for section, content in found.items() if content}


def intervals_from(
    table: Table, task: Task, scores: dict[str, Any], grouping: Grouping, counted: np.ndarray, labels: dict[str, Any]
) -> dict[str, list[float]]:
    """For those of `scores` that the `counted` rows add up to. `labels` is their `label_scores`."""
    units, rows = grouping.units(counted), int(counted.sum())
    tally = Tally(task, table.chunks("statistics"), units.of_row)
    right = np.fromiter((wrong is False for wrong in table.cells("wrong")), bool)
    hits, found = int(right[counted].sum()), {}
    for name in tally.reproduced(scores):
        if name in SHARES and math.isclose(scores[name], hits / rows, rel_tol=1e-6):
            found[name] = around(scores[name], share_interval(right, grouping.units(counted, merged=False)))
        elif bounds := interval(tally, units, name, chances_to_fail(name, labels, rows), rows - hits):
            found[name] = around(scores[name], bounds)
    return found


def around(value: float, bounds: Interval) -> list[float]:
    """The rows give a score only up to rounding, which must not leave it outside its interval."""
    return [min(value, bounds[0]), max(value, bounds[1])]


def chances_to_fail(score: str, labels: dict[str, Any], rows: int) -> int:
    """A model may always give the commonest of the `labels`, so a perfect F1 rests on the cases of the others."""
    supports = sorted(each["support"] for each in labels.values())
    return rows if score in SHARES else sum(supports[:-1]) or sum(supports) or rows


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
