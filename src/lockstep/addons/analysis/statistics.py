"""Each row's part of its set's scores, so that any selection of rows can be scored without the model.

A row's *statistics* are the states that the task's torchmetrics have after that row alone. Most states are counts or
sums, and add up. The others are lists, and are joined. So this works for every kind, a user's own too.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torchmetrics import Metric

from lockstep.model.inference import ScoredBatch
from lockstep.scoring import has_row_states, new_metrics
from lockstep.tasks.base import Task
from lockstep.tasks.scores import RowStates

LEFT_OUT = -1  # in place of a row's unit
MEAN = ""  # in place of a state's name, for a score that is a weighted mean of the rows' own


# A score's name, one of its states, the places of some values in the flattened state, and those values. The places
# are None if the state is a list.
Statistic = tuple[str, str, list[int] | None, list[Any]]


def mean_statistic(score: str, total: float, weight: float) -> Statistic:
    return score, MEAN, [0, 1], [total, weight]


class RowStatistics:
    """Gives the statistics of a task's examples."""

    def __init__(self, task: Task) -> None:
        self._metrics: dict[str, Any] = new_metrics(task)

    def of(self, scored: ScoredBatch) -> list[list[Statistic]]:
        found: list[list[Statistic]] = [[] for _ in range(scored.data.size)]
        for name, metric in self._metrics.items():
            if has_row_states(metric):
                by_example = [scored.row_states(name, metric, [place]) for place in range(len(found))]
            else:
                alone = (scored.only([place]).inputs for place in range(len(found)))
                by_example = [[_states_after(metric, inputs)] if inputs else [] for inputs in alone]
            for statistics, rows in zip(found, by_example, strict=True):
                for states in rows:
                    for state, added in states.items():
                        if isinstance(added, list):
                            statistics.append((name, state, None, added))
                        elif added:
                            statistics.append((name, state, list(added), list(added.values())))
        return found


def _states_after(metric: Metric, inputs: Sequence[Any]) -> RowStates:
    """The states of any metric that has seen nothing but `inputs`."""
    metric.update(*inputs)
    states: RowStates = {}
    for name, state in metric.metric_state.items():
        if isinstance(state, list):
            states[name] = [item for part in state for item in torch.atleast_1d(part).tolist()]
        else:
            places = np.flatnonzero(state.numpy())
            states[name] = dict(zip(places.tolist(), state.numpy().ravel()[places].tolist(), strict=True))
    metric.reset()
    return states


class _Entries(NamedTuple):
    """What some rows add to one state. `values[i]` is from the row `rows[i]`. A list has no `places`."""

    values: list[Any]
    rows: list[int]
    places: list[int]


def _parsed(chunks: Iterable[Sequence[str]]) -> Iterator[dict[tuple[str, str], _Entries]]:
    """For each chunk of the column `statistics`, its entries by score and state."""
    start = 0
    for chunk in chunks:
        found: dict[tuple[str, str], _Entries] = defaultdict(lambda: _Entries([], [], []))
        for row, statistics in enumerate(json.loads(f"[{','.join(chunk)}]"), start):
            for score, state, places, values in statistics:
                all_values, all_rows, all_places = found[score, state]
                all_values += values
                all_rows += [row] * len(values)
                all_places += places or ()
        start += len(chunk)
        yield found


class Tally:
    """The statistics of a table's rows, added up by unit. A unit is a group, a slice, or a fold.

    `chunks` is the table's column `statistics`, some rows at a time. `units` has each row's unit, or `LEFT_OUT`.
    """

    def __init__(self, task: Task, chunks: Iterable[Sequence[str]], units: np.ndarray) -> None:
        self.metrics = new_metrics(task)
        self.names = ["loss", *self.metrics]  # of the scores
        self._empty = {name: metric.metric_state for name, metric in self.metrics.items()}
        self.rows = np.bincount(units[units != LEFT_OUT])  # in each unit
        self._sums: dict[tuple[str, str], csr_array] = {}  # [the state's size, units]
        self._lists: dict[tuple[str, str], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)  # items, units
        self._unusable: set[str] = set()
        self._units = units
        for entries in _parsed(chunks):
            self._add(entries)

    @classmethod
    def several(cls, task: Task, chunks: Iterable[Sequence[str]], units: Iterable[np.ndarray]) -> list["Tally"]:
        """One for each of `units`, from one reading of the rows."""
        tallies = [cls(task, (), each) for each in units]
        for entries in _parsed(chunks):
            for tally in tallies:
                tally._add(entries)
        return tallies

    def _add(self, entries: dict[tuple[str, str], _Entries]) -> None:
        for key, (values, rows, places) in entries.items():
            owners = self._units[rows]
            if not (kept := owners != LEFT_OUT).any():
                continue
            try:
                if places:
                    cells = np.array(values, np.float64)[kept], (np.array(places)[kept], owners[kept])
                    sums = csr_array(cells, (self._size(*key), len(self.rows)))
                    self._sums[key] = sums + self._sums[key] if key in self._sums else sums
                else:
                    self._lists[key].append((np.array(values)[kept], owners[kept]))
            except (ValueError, IndexError, AttributeError):  # the state changes its shape, or the metric has lost it
                self._unusable.add(key[0])

    def _size(self, score: str, state: str) -> int:
        return 2 if state == MEAN else getattr(self.metrics[score], state).numel()

    def score(self, name: str, kept: np.ndarray | None = None) -> float:
        """A score of all rows, or of the units that are true in `kept`. NaN if it is undefined."""
        kept = np.ones(len(self.rows), bool) if kept is None else kept
        if (name, MEAN) in self._sums:
            total, weight = self._sums[name, MEAN] @ kept
            return float(total / weight) if weight else math.nan
        if name in self._unusable or name not in self.metrics:
            return math.nan
        metric = self.metrics[name]
        try:
            for key, empty in self._empty[name].items():
                setattr(metric, key, self._state(name, key, empty, kept))
            return float(type(metric).compute(metric))  # `metric.compute` would wait for the other ranks
        except (ValueError, RuntimeError):  # some stock metrics refuse too few rows
            return math.nan

    def _state(self, name: str, key: str, empty: Any, kept: np.ndarray) -> Any:
        if isinstance(empty, list):
            return [torch.from_numpy(items[kept[owners]]) for items, owners in self._lists[name, key]]
        if (name, key) not in self._sums:
            return empty.clone()
        return torch.from_numpy(self._sums[name, key] @ kept).reshape(empty.shape).to(empty.dtype)

    def has_sums(self, name: str) -> bool:
        """Whether the rows add to sums for a score. For a correlation they only list their values."""
        return any(score == name for score, _ in self._sums)

    def gives(self, name: str, value: float, kept: np.ndarray | None = None) -> bool:
        """Whether the rows add up to a score's true `value`. Those of a metric that keeps a running mean do not."""
        return math.isclose(self.score(name, kept), value, rel_tol=1e-5, abs_tol=1e-6)

    def reproduced(self, scores: dict[str, Any]) -> list[str]:
        """The names of those of a set's `scores` that its rows give."""
        return [name for name in self.names if scores.get(name) is not None and self.gives(name, scores[name])]
