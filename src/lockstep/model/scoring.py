"""Scores that count every example once and are equal on all ranks."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep.distributed.ranks import Ranks
from lockstep.mixing import MicroBatch
from lockstep.model.network import Network
from lockstep.tasks.base import Task

Scores = dict[str, dict[str, Any]]  # "task" or "task/set" -> score name -> value


def task_of(set_name: str) -> str:
    return set_name.partition("/")[0]


class Scoreboard:
    """Ranks update it alone, and meet once, in `compute`."""

    def __init__(self, tasks: Mapping[str, Task], sets: Iterable[str], ranks: Ranks) -> None:
        self.ranks = ranks
        self.tasks = {name: tasks[task_of(name)] for name in sets}
        self.sums = {name: [0.0, 0.0, 0.0] for name in self.tasks}  # examples, loss, weight
        self.metrics = {name: task.metrics() for name, task in self.tasks.items()}
        for metrics in self.metrics.values():
            for metric in metrics.values():
                metric.set_dtype(torch.float64)
                metric.dist_sync_fn = self._gather

    def _gather(self, state: Tensor, group: Any = None) -> list[Tensor]:
        """torchmetrics' own sync aborts on the empty state of a rank that got no examples."""
        return [part for part in self.ranks.all_gather(state) if part.numel()] or [state]

    def update(self, batch: MicroBatch, logits: Tensor) -> None:
        if not batch.ids:
            return
        task, data = self.tasks[batch.task], batch.data.to(torch.device("cpu"))
        with torch.autocast("cpu", enabled=False):
            logits = logits.detach().to("cpu", torch.float64)
            for index, value in enumerate((len(batch.ids), float(task.loss(logits, data)), data.weight)):
                self.sums[batch.task][index] += value
            if self.metrics[batch.task] and len(logits):
                inputs = task.metric_inputs(logits, data)
                for metric in self.metrics[batch.task].values():
                    metric.update(*inputs)

    def compute(self) -> Scores:
        all_sums = self.ranks.all_gather(self.sums)
        scores: Scores = {}
        for name, metrics in self.metrics.items():
            examples, loss, weight = (math.fsum(column) for column in zip(*(s[name] for s in all_sums), strict=True))
            values = {"loss": loss / weight if weight else math.nan}
            values |= {key: float(metric.compute()) if weight else math.nan for key, metric in metrics.items()}
            scores[name] = {"examples": int(examples)}
            scores[name] |= {key: value if math.isfinite(value) else None for key, value in values.items()}
        return scores


def standing(scores: Scores, tasks: Iterable[Task]) -> tuple[float, float] | None:
    """How good a model is over `tasks`: the mean of their main scores, then minus their mean loss.

    A score where lower is better counts as 1 / (1 + score), and an undefined one as 0.
    """
    merits, losses = [], []
    for task in tasks:
        if sets := [values for name, values in scores.items() if task_of(name) == task.name]:
            values = [each[task.metric] for each in sets]
            merits.append(sum(v if task.higher_is_better else 1 / (1 + v) for v in values if v is not None) / len(sets))
            losses.append(sum(each["loss"] or 0.0 for each in sets) / len(sets))
    return (sum(merits) / len(merits), -sum(losses) / len(losses)) if merits else None


def infer(network: Network, batches: Iterable[MicroBatch], precision: str) -> Iterator[tuple[MicroBatch, Tensor]]:
    """Run a saved network outside training. Yields each batch with its float64 logits on the CPU."""
    device = next(network.parameters()).device
    half = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision)
    for batch in batches:
        with torch.no_grad(), torch.autocast(device.type, half, enabled=half is not None):
            logits = network(task_of(batch.task), batch.data.to(device))
        batch.data.to(torch.device("cpu"))
        yield batch, logits.to("cpu", torch.float64)
