"""What `metrics.json` holds besides the scores: `intervals`, `slices` and `labels`. All come from the tables."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.addons.analysis.intervals import Interval, interval, share_interval
from lockstep.addons.analysis.slices import slice_columns
from lockstep.addons.analysis.statistics import LEFT_OUT, Tally
from lockstep.addons.analysis.table import Table, slice_column
from lockstep.addons.analysis.units import Grouping, Units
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
                by_split = {part: (scores[part][name], np.ones(len(feed), bool))}
                if part == split and (unseen := scores.get(split + UNSEEN, {}).get(name)) and unseen["examples"]:
                    by_split[split + UNSEEN] = unseen, ~np.isin(np.arange(len(feed)), list(feed.shared))
                for section, own, content in _of_table(Table(folder, part, name), feed.task, grouping, by_split):
                    found[section].setdefault(own, {})[name] = content
    return found


def recorded_splits(scores: Mapping[str, Scores], split: str, name: str) -> list[str]:
    """Those under which a set has a table: `split`, and then one for each further version of its task."""
    return [part for part in scores if part.startswith(split) and part != split + UNSEEN and name in scores[part]]


def _of_table(
    table: Table, task: Task, grouping: Grouping, by_split: dict[str, tuple[dict[str, Any], np.ndarray]]
) -> Iterator[tuple[str, str, Any]]:
    """Yield (section, split, content). `by_split` has the scores and a mask of the rows: first of all rows."""
    units = [grouping.units(counted) for _, counted in by_split.values()]
    slices = {str(column): _numbered(table.cells(slice_column(column))) for column in slice_columns(task)}
    of_rows = [*(each.of_row for each in units), *(of_row for _, of_row in slices.values())]
    tallies = Tally.several(task, table.chunks("statistics"), of_rows)
    for number, (split, (scores, counted)) in enumerate(by_split.items()):
        labels = label_scores(table, counted)
        intervals = intervals_from(table, tallies[number], scores, grouping, units[number], labels)
        if number:
            yield "intervals", split, intervals
            continue
        pairs = zip(slices.items(), tallies[len(units) :], strict=True)
        by_column = {column: _slices(tally, numbers, intervals) for (column, (numbers, _)), tally in pairs}
        found = {"intervals": intervals, "slices": by_column, "labels": labels}
        yield from ((section, split, content) for section, content in found.items() if content)


def intervals_from(
    table: Table, tally: Tally, scores: dict[str, Any], grouping: Grouping, units: Units, labels: dict[str, Any]
) -> dict[str, list[float]]:
    """For those of `scores` that the rows in `units` add up to. `tally` and `labels` are of those rows."""
    counted = units.of_row != LEFT_OUT
    right = np.fromiter((wrong is False for wrong in table.cells("wrong")), bool)
    rows, hits, found = int(counted.sum()), int(right[counted].sum()), {}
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


def _numbered(values: Iterable[str]) -> tuple[dict[str, int], np.ndarray]:
    """A number for each different value, and each row's."""
    numbers: dict[str, int] = {}
    return numbers, np.fromiter((numbers.setdefault(value, len(numbers)) for value in values), int)


def _slices(tally: Tally, numbers: dict[str, int], names: Collection[str]) -> Scores:
    """The scores `names` for each of a column's values, in their order."""
    found = {}
    for value, number in sorted(numbers.items()):
        own = np.arange(len(numbers)) == number
        found[value] = as_scores(int(tally.rows[number]), {name: tally.score(name, own) for name in names})
    return found


def label_scores(table: Table, counted: np.ndarray) -> dict[str, dict[str, Any]]:
    """Those of each label that is true or predicted in a `counted` row. A score with nothing to divide by is None."""
    found, missed, extra = Counter[str](), Counter[str](), Counter[str]()
    start = 0
    for chunk in table.chunks("explanation"):
        # Most rows of a classifier have one of a few texts.
        for text, rows in Counter(compress(chunk, counted[start : start + len(chunk)].data)).items():
            explanation = json.loads(text)
            for side, counts in (("found", found), ("missed", missed), ("extra", extra)):
                for label in explanation.get(side, ()):
                    counts[label] += rows
        start += len(chunk)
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
