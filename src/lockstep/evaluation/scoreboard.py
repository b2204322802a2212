"""Scores from torchmetrics, which count every example once and are equal on all ranks."""

import math
from collections.abc import Container
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from lockstep.addons.analysis.statistics import as_scores, new_metrics
from lockstep.data.loading import Loading
from lockstep.distributed.ranks import Ranks
from lockstep.evaluation.selection import Scores, ValScore
from lockstep.mixing import MicroBatch
from lockstep.step.batch_loss import gather, in_batches
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch


class Scoreboard:
    """The loss and the metrics of one set, without the rows `left_out`. All ranks must call each method.

    Each rank counts its own micro-batches, and `compute` joins them. There are two exceptions:

    - Under `exact`, the ranks exchange the metrics' inputs after each batch, and all update the metrics with all of
      them, in an order that no layout changes.
    - For a loss over the whole batch, every rank gathers all logits, and scores them in the file's order.
    """

    def __init__(self, task: Task, ranks: Ranks, loading: Loading, left_out: Container[int] = ()) -> None:
        self.task, self.ranks, self.left_out = task, ranks, left_out
        self.exact, self.batch_size = loading.exact, task.spec.batch_size or loading.batch_size
        # Examples, loss and weight. Fractions add without rounding, so their order does not matter.
        self.sums: list[Any] = [0, 0, 0]
        self.metrics = new_metrics(task)
        self._inputs: dict[int, tuple[Any, ...]] = {}  # of the current batch, by micro-batch
        self._held: list[tuple[MicroBatch, Tensor]] = []
        for metric in self.metrics.values():
            metric.dist_sync_fn = _own_state if self.exact or task.loss_over == "batch" else self._all_gather

    def _all_gather(self, state: Tensor, group: Any = None) -> list[Tensor]:
        """torchmetrics' own sync aborts on the empty state of a rank that got no examples."""
        return [part for part in self.ranks.all_gather(state) if part.numel()] or [state]

    def _add_loss(self, logits: Tensor, data: Batch) -> None:
        examples = sum(not example.first_window for example in data.examples)
        for index, value in enumerate((examples, float(self.task.loss(logits, data)), data.weight)):
            self.sums[index] += Fraction(value) if math.isfinite(value) else value

    def _counted(self, batch: MicroBatch, logits: Tensor) -> tuple[MicroBatch, Tensor]:
        """Without the rows that are left out. If none remain, a dummy batch keeps this rank in step."""
        kept = [place for place, row in enumerate(batch.ids) if row not in self.left_out]
        if len(kept) == len(batch.ids):
            return batch, logits
        if not kept:
            return batch._replace(ids=[], scale=0.0), logits
        by_example = logits.split(batch.data.rows_per_example(self.task.head))
        ids, data = [batch.ids[place] for place in kept], Batch([batch.data.examples[place] for place in kept])
        return batch._replace(ids=ids, data=data), torch.cat([by_example[place] for place in kept])

    def update(self, batch: MicroBatch, logits: Tensor) -> None:
        """Count a micro-batch, with the logits that the `Scorer` gave for it."""
        batch, logits = self._counted(batch, logits)
        if self.task.loss_over == "batch":
            return self._held.append((batch, logits))
        with torch.autocast("cpu", enabled=False):
            if batch.ids:
                self._add_loss(logits, batch.data)
                if self.metrics and len(logits):
                    self._inputs[batch.part] = self.task.metric_inputs(logits, batch.data)
            if self.exact and not batch.last:
                return
            by_rank = self.ranks.all_gather(self._inputs) if self.exact else [self._inputs]
            self._inputs = {}
            for _, inputs in sorted(item for each in by_rank for item in each.items()):
                for metric in self.metrics.values():
                    metric.update(*inputs)

    def _score_whole_set(self) -> None:
        whole, self._held = gather(self.task, self._held, self.ranks), []
        for data, logits in in_batches(self.task, whole, self.batch_size):
            if self.ranks.rank == 0:  # the ranks' sums are added up
                self._add_loss(logits, data)
            inputs = self.task.metric_inputs(logits, data) if self.metrics else ()
            for metric in self.metrics.values():
                metric.update(*inputs)

    def compute(self) -> dict[str, Any]:
        """The set's `examples`, `loss` and metrics."""
        if self.task.loss_over == "batch":
            self._score_whole_set()
        examples, loss, weight = map(sum, zip(*self.ranks.all_gather(self.sums), strict=True))
        values = {"loss": float(loss / weight) if weight else math.nan}
        values |= {key: float(metric.compute()) if weight else math.nan for key, metric in self.metrics.items()}
        return as_scores(int(examples), values)


def _own_state(state: Tensor, group: Any = None) -> list[Tensor]:
    """In place of a sync, for a metric that every rank has updated with all examples."""
    return [state]


def flatten(scores: Scores, split: str, val_score: ValScore | None) -> dict[str, float]:
    """The defined scores under the names that loggers and callbacks see, such as `val/intent/accuracy`."""
    flat = {f"{split}/{name}/{key}": value for name, values in scores.items() for key, value in values.items()}
    if val_score:
        flat[f"{split}/score"] = val_score.score
    return {key: value for key, value in flat.items() if value is not None}
