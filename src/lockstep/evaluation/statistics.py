"""Each row's part of its set's scores, so that any selection of rows can be scored without the model.

A row's *statistics* are the states that the task's torchmetrics have after that row alone. Most states are counts or
sums, and add up. The others are lists, and are joined. So this works for every kind, a user's own too.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torchmetrics import Metric

from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch

LEFT_OUT = -1  # in place of a row's unit
MEAN = ""  # in place of a state's name, for a score that is a weighted mean of the rows' own
MAX_REMEMBERED = 20_000  # pairs of classes


class Statistic(NamedTuple):
    score: str
    state: str
    places: list[int] | None  # of the `values` in the flattened state. None if the state is a list.
    values: Any


def mean_statistic(score: str, total: float, weight: float) -> Statistic:
    return Statistic(score, MEAN, [0, 1], [total, weight])


def new_metrics(task: Task) -> dict[str, Metric]:
    """The task's metrics, in float64."""
    return {name: metric.set_dtype(torch.float64) for name, metric in task.metrics().items()}


class RowStatistics:
    """Gives the statistics of a task's examples, one at a time."""

    def __init__(self, task: Task) -> None:
        self.task, self._metrics = task, new_metrics(task)
        self._of_classes: dict[tuple[int, ...], list[Statistic]] = {}

    def of(self, logits: Tensor, example: Batch) -> list[Statistic]:
        """Where the metrics read only a predicted and a true class, each such pair is computed once."""
        if not (self._metrics and len(logits)):
            return []
        inputs = self.task.metric_inputs(logits, example)
        if not all(isinstance(each, Tensor) and each.shape == (1,) and each.dtype == torch.long for each in inputs):
            return self._states_after(inputs)
        if (classes := tuple(map(int, inputs))) not in self._of_classes:
            if len(self._of_classes) == MAX_REMEMBERED:
                self._of_classes.clear()
            self._of_classes[classes] = self._states_after(inputs)
        return self._of_classes[classes]

    def _states_after(self, inputs: Sequence[Any]) -> list[Statistic]:
        found = []
        for name, metric in self._metrics.items():
            metric.update(*inputs)
            for key, state in metric.metric_state.items():
                if isinstance(state, list):
                    found += [Statistic(name, key, None, torch.atleast_1d(part).tolist()) for part in state]
                elif len(places := np.flatnonzero(state.numpy())):
                    found.append(Statistic(name, key, places.tolist(), state.numpy().ravel()[places].tolist()))
            metric.reset()
        return found


class Tally:
    """The statistics of a table's rows, added up by unit. A unit is a row, a slice, or a fold.

    Args:
        task: The task that scored the rows.
        chunks: The table's column `statistics`, some rows at a time.
        units: Each row's unit, from 0, or `LEFT_OUT`.
    """

    def __init__(self, task: Task, chunks: Iterable[Sequence[str]], units: np.ndarray) -> None:
        self.metrics = new_metrics(task)
        self.rows = np.bincount(units[units != LEFT_OUT])  # in each unit
        self._sums: dict[tuple[str, str], csr_array] = {}  # [units, the state's size]
        self._lists: dict[tuple[str, str], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)  # items, units
        self._unusable: set[str] = set()
        start = 0
        for chunk in chunks:
            self._add(chunk, units[start : start + len(chunk)].tolist())
            start += len(chunk)

    def _add(self, chunk: Sequence[str], units: list[int]) -> None:
        found: dict[tuple[str, str], tuple[list[Any], list[int], list[int]]] = defaultdict(lambda: ([], [], []))
        for text, unit in zip(chunk, units, strict=True):
            for score, state, places, values in json.loads(text) if unit != LEFT_OUT else ():
                all_values, all_units, all_places = found[score, state]
                all_values += values
                all_units += [unit] * len(values)
                all_places += places or ()
        for key, (values, owners, places) in found.items():
            try:
                if places:
                    sums = csr_array((values, (owners, places)), (len(self.rows), self._size(*key)), np.float64)
                    self._sums[key] = sums + self._sums[key] if key in self._sums else sums
                elif values:
                    self._lists[key].append((np.array(values), np.array(owners)))
            except ValueError:  # the state changes its shape
                self._unusable.add(key[0])

    def _size(self, score: str, state: str) -> int:
        return 2 if state == MEAN else getattr(self.metrics[score], state).numel()

    def score(self, name: str, kept: np.ndarray | None = None) -> float:
        """A score of all rows, or of the units that are true in `kept`. NaN if it is undefined."""
        kept = np.ones(len(self.rows), bool) if kept is None else kept
        if (name, MEAN) in self._sums:
            total, weight = self._sums[name, MEAN].T @ kept
            return float(total / weight) if weight else math.nan
        if name in self._unusable or name not in self.metrics:
            return math.nan
        metric = self.metrics[name]
        metric.reset()
        try:
            for key, empty in metric.metric_state.items():
                setattr(metric, key, self._state(name, key, empty, kept))
            return float(type(metric).compute(metric))  # `metric.compute` would wait for the other ranks
        except (ValueError, RuntimeError):  # some stock metrics refuse too few rows
            return math.nan

    def _state(self, name: str, key: str, empty: Any, kept: np.ndarray) -> Any:
        if isinstance(empty, list):
            return [torch.from_numpy(items[kept[owners]]) for items, owners in self._lists[name, key]]
        if (name, key) not in self._sums:
            return empty
        return torch.from_numpy(self._sums[name, key].T @ kept).reshape(empty.shape).to(empty.dtype)

    def gives(self, name: str, value: float, kept: np.ndarray | None = None) -> bool:
        """Whether the rows add up to a score's true `value`. Those of a metric that keeps a running mean do not."""
        return math.isclose(self.score(name, kept), value, rel_tol=1e-5, abs_tol=1e-6)

    def reproduced(self, scores: dict[str, Any]) -> list[str]:
        """The names of those of a set's `scores` that its rows give."""
        names = [name for name in ("loss", *self.metrics) if scores.get(name) is not None]
        return [name for name in names if self.gives(name, scores[name])]
