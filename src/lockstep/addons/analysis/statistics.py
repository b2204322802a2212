"""Each row's part of its set's scores, so that any selection of rows can be scored without the model.

A row's *statistics* are the states that the task's torchmetrics have after that row alone. Most states are counts or
sums, and add up. The others are lists, and are joined. So this works for every kind, a user's own too.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torchmetrics import Metric

from lockstep.scoring import new_metrics
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch
from lockstep.tasks.scores import RowStates

LEFT_OUT = -1  # in place of a row's unit
MEAN = ""  # in place of a state's name, for a score that is a weighted mean of the rows' own


class Statistic(NamedTuple):
    score: str
    state: str
    places: list[int] | None  # of the `values` in the flattened state. None if the state is a list.
    values: Any


def mean_statistic(score: str, total: float, weight: float) -> Statistic:
    return Statistic(score, MEAN, [0, 1], [total, weight])


class _ItemisedBatch(Batch):
    """A batch that notes each example's part of whatever `weighted_sum` adds up."""

    def __init__(self, batch: Batch) -> None:
        vars(self).update(vars(batch))
        self.by_example = np.zeros(len(batch.examples))

    def weighted_sum(self, losses: Tensor, per_example: Sequence[int] | int = 1) -> Tensor:
        owners = np.repeat(np.arange(len(self.examples)), per_example)
        if losses.shape == owners.shape:
            weights = [example.doc.meta.weight for example in self.examples]
            self.by_example += np.bincount(owners, losses.numpy(force=True), len(weights)) * weights
        return super().weighted_sum(losses, per_example)


def losses_by_example(task: Task, logits: Tensor, batch: Batch) -> list[float]:
    """A loss that is a `Batch.weighted_sum` gives them all in one call. Any other is called for each example."""
    itemised = _ItemisedBatch(batch)
    if math.isclose(float(task.loss(logits, itemised)), itemised.by_example.sum(), rel_tol=1e-12):
        return itemised.by_example.tolist()
    return [float(task.loss(own, alone)) for own, alone in _one_by_one(task, logits, batch)]


def _one_by_one(task: Task, logits: Tensor, batch: Batch) -> Iterator[tuple[Tensor, Batch]]:
    by_example = logits.split(batch.rows_per_example(task.head))
    return zip(by_example, (Batch([example]) for example in batch.examples), strict=True)


@runtime_checkable
class HasRowStates(Protocol):
    """A metric that can say, for a whole batch at once, what each example adds to its states."""

    def row_states(self, *inputs: Any) -> Iterable[RowStates]: ...


class RowStatistics:
    """Gives the statistics of a task's examples."""

    def __init__(self, task: Task) -> None:
        self.task, self._metrics = task, new_metrics(task)
        self._by_batch = {name: metric for name, metric in self._metrics.items() if isinstance(metric, HasRowStates)}

    def of(self, logits: Tensor, batch: Batch) -> list[list[Statistic]]:
        found: list[list[Statistic]] = [[] for _ in batch.examples]
        inputs = self.task.metric_inputs(logits, batch) if self._by_batch and len(logits) else None
        by_metric = {name: list(metric.row_states(*inputs)) for name, metric in self._by_batch.items() if inputs}
        # A kind may give a metric an entry for each token, and not for each example.
        by_metric = {name: rows for name, rows in by_metric.items() if len(rows) == len(found)}
        for name, rows in by_metric.items():
            for statistics, states in zip(found, rows, strict=True):
                statistics += _as_statistics(name, states)
        if others := [name for name in self._metrics if name not in by_metric]:
            for statistics, (own, alone) in zip(found, _one_by_one(self.task, logits, batch), strict=True):
                if len(own) and (inputs := self.task.metric_inputs(own, alone)):
                    for name in others:
                        statistics += _as_statistics(name, _states_after(self._metrics[name], inputs))
        return found


def _as_statistics(score: str, states: RowStates) -> Iterator[Statistic]:
    for state, added in states.items():
        if isinstance(added, list):
            yield Statistic(score, state, None, added)
        elif added:
            yield Statistic(score, state, list(added), list(added.values()))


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
                    sums = csr_array((values, (places, owners)), (self._size(*key), len(self.rows)), np.float64)
                    self._sums[key] = sums + self._sums[key] if key in self._sums else sums
                elif values:
                    self._lists[key].append((np.array(values), np.array(owners)))
            except (ValueError, AttributeError):  # the state changes its shape, or the metric no longer has it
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
