"""Scores that count every example once and are equal on all ranks."""

import math
from collections.abc import Container, Iterable, Mapping
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from lockstep.distributed.ranks import Ranks
from lockstep.evaluation.selection import Scores, Selection, task_of
from lockstep.evaluation.statistics import new_metrics
from lockstep.mixing import MicroBatch
from lockstep.step.batch_loss import gather
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch


class Scoreboard:
    """The loss and the metrics of some evaluation sets. Each rank updates its own, and `compute` joins them.

    Args:
        tasks: The tasks, by name.
        sets: The names of the sets: "task" or "task/set".
        ranks: All of them must call `compute`.
        exact: Update the metrics on every rank with every micro-batch, in an order that no layout changes.
            The ranks then exchange the metrics' inputs after each batch.
        tuned: The sets to score with their task's tuned thresholds. The others are scored as in training.
        batch_size: For a task with a loss over the whole batch and no size of its own. Every rank gathers all of such
            a task's logits, and scores them in batches of that many rows, in the file's order.
    """

    def __init__(
        self,
        tasks: Mapping[str, Task],
        sets: Iterable[str],
        ranks: Ranks,
        exact: bool = False,
        tuned: Container[str] = (),
        batch_size: int = 32,
    ) -> None:
        self.ranks, self.exact, self.batch_size = ranks, exact, batch_size
        self.tasks = {name: tasks[task_of(name)] for name in sets}
        self.tasks |= {name: task.uncalibrated() for name, task in self.tasks.items() if name not in tuned}
        # Examples, loss and weight. Fractions add without rounding, so their order does not matter.
        self.sums: dict[str, list[Any]] = {name: [0, 0, 0] for name in self.tasks}
        self.metrics = {name: new_metrics(task) for name, task in self.tasks.items()}
        self._inputs: dict[int, tuple[Any, ...]] = {}  # of the current batch, by micro-batch
        self._held: dict[str, list[tuple[MicroBatch, Tensor]]] = {
            name: [] for name, task in self.tasks.items() if task.loss_over == "batch"
        }
        for name, metrics in self.metrics.items():
            for metric in metrics.values():
                metric.dist_sync_fn = _own_state if exact or name in self._held else self._all_gather

    def _all_gather(self, state: Tensor, group: Any = None) -> list[Tensor]:
        """torchmetrics' own sync aborts on the empty state of a rank that got no examples."""
        return [part for part in self.ranks.all_gather(state) if part.numel()] or [state]

    def _add_loss(self, name: str, logits: Tensor, data: Batch) -> None:
        examples = sum(not example.first_window for example in data.examples)
        for index, value in enumerate((examples, float(self.tasks[name].loss(logits, data)), data.weight)):
            self.sums[name][index] += Fraction(value) if math.isfinite(value) else value

    def update(self, batch: MicroBatch, logits: Tensor) -> None:
        """Count a micro-batch, with the logits that the `Scorer` gave for it."""
        task, metrics, data = self.tasks[batch.task], self.metrics[batch.task], batch.data
        if batch.task in self._held:
            return self._held[batch.task].append((batch, logits))
        with torch.autocast("cpu", enabled=False):
            if batch.ids:
                self._add_loss(batch.task, logits, data)
                if metrics and len(logits):
                    self._inputs[batch.part] = task.metric_inputs(logits, data)
            if self.exact and not batch.last:
                return
            by_rank = self.ranks.all_gather(self._inputs) if self.exact else [self._inputs]
            self._inputs = {}
            for _, inputs in sorted(item for each in by_rank for item in each.items()):
                for metric in metrics.values():
                    metric.update(*inputs)

    def _score_whole_set(self, name: str) -> None:
        task = self.tasks[name]
        whole, size, row = gather(task, self._held.pop(name), self.ranks), task.spec.batch_size or self.batch_size, 0
        for start in range(0, len(whole.examples), size):
            data = Batch(whole.examples[start : start + size])
            rows = sum(task.rows_per_example(data))
            logits = whole.logits[row : row + rows]
            row += rows
            if self.ranks.rank == 0:  # the ranks' sums are added up
                self._add_loss(name, logits, data)
            for metric in self.metrics[name].values():
                metric.update(*task.metric_inputs(logits, data))

    def compute(self) -> Scores:
        """Each set's `examples`, `loss` and metrics. An undefined score is None."""
        for name in list(self._held):
            self._score_whole_set(name)
        all_sums = self.ranks.all_gather(self.sums)
        scores: Scores = {}
        for name, metrics in self.metrics.items():
            examples, loss, weight = map(sum, zip(*(sums[name] for sums in all_sums), strict=True))
            values = {"loss": float(loss / weight) if weight else math.nan}
            values |= {key: float(metric.compute()) if weight else math.nan for key, metric in metrics.items()}
            scores[name] = {"examples": int(examples)}
            scores[name] |= {key: value if math.isfinite(value) else None for key, value in values.items()}
        return scores


def _own_state(state: Tensor, group: Any = None) -> list[Tensor]:
    """In place of a sync, for a metric that every rank has updated with all examples."""
    return [state]


def flatten(scores: Scores, split: str, selection: Selection | None) -> dict[str, float]:
    """The defined scores under the names that loggers and callbacks see, such as `val/intent/accuracy`."""
    flat = {f"{split}/{name}/{key}": value for name, values in scores.items() for key, value in values.items()}
    if selection:
        flat[f"{split}/score"] = selection.score
    return {key: value for key, value in flat.items() if value is not None}
