"""The one loop that runs a network over data sets, and the one way to score them: in validation, and at the end.

The scores come from torchmetrics. They count every example once, and are equal on all ranks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.distributed.allocator import collecting_only_new_objects
from lockstep.distributed.ranks import Ranks
from lockstep.model.heads import HeadOutput
from lockstep.model.inference import AnyNetwork, Result, empty_result, infer, predicted_docs, result_of, run_heads
from lockstep.step.loss import gather, in_batches
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, forward_passes
from lockstep.tasks.kinds import needed_task

if TYPE_CHECKING:
    from lockstep.data.feeds import TaskFeed
    from lockstep.data.loading import Feeds, Loading
    from lockstep.mixing import MicroBatch, Step

UNSEEN = "_unseen"  # ends the name of a split without the rows that it shares with training

Scores = dict[str, dict[str, Any]]  # "task" or "task/set" -> score name -> value

Observer = Callable[[str, "MicroBatch", HeadOutput], None]  # gets the split's name, a micro-batch and its output


class ValScore(NamedTuple):
    """A higher tuple is a better model, so the loss only breaks ties."""

    score: float
    negative_loss: float


def task_of(set_name: str) -> str:
    return set_name.partition("/")[0]


def val_score(scores: Scores, main_metrics: Mapping[str, tuple[str, bool]]) -> ValScore | None:
    """The mean over tasks of their main scores, or None if no task has a validation set.

    A score where lower is better counts as 1 / (1 + score), and an undefined one as 0.
    `main_metrics` has, for each task that counts, its metric's name and whether higher is better.
    """
    merits, losses = [], []
    for task, (metric, higher_is_better) in main_metrics.items():
        if sets := [values for name, values in scores.items() if task_of(name) == task]:
            values = [each[metric] for each in sets if each.get(metric) is not None]
            merits.append(sum(value if higher_is_better else 1 / (1 + value) for value in values) / len(sets))
            losses.append(fmean(each.get("loss") or 0.0 for each in sets))
    return ValScore(fmean(merits), -fmean(losses)) if merits else None


def new_metrics(task: Task) -> dict[str, Metric]:
    """The task's metrics, in float64."""
    return {name: metric.set_dtype(torch.float64) for name, metric in task.metrics().items()}


def as_scores(examples: int, values: Mapping[str, float]) -> dict[str, Any]:
    """A set's part of `metrics.json`, where an undefined score is None."""
    return {"examples": examples} | {key: value if math.isfinite(value) else None for key, value in values.items()}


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
        self._has_rows = False  # whether this rank has seen a row of logits
        self._inputs: dict[int, tuple[Any, ...]] = {}  # of the current batch, by micro-batch
        self._held: list[tuple[MicroBatch, Tensor]] = []
        for metric in self.metrics.values():
            metric.dist_sync_fn = _own_state if self.exact or task.loss_over == "batch" else self._all_gather

    def _all_gather(self, state: Tensor, group: Any = None) -> list[Tensor]:
        """torchmetrics' own sync aborts on the empty state of a rank that got no examples."""
        return [part for part in self.ranks.all_gather(state) if part.numel()] or [state]

    def _add_loss(self, logits: Tensor, data: Batch) -> None:
        self._has_rows |= bool(len(logits))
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
        if not self.ranks.all_reduce_max(sum(len(batch.ids) for batch, _ in self._held)):  # every row is left out
            return
        whole, self._held = gather(self.task, self._held, self.ranks), []
        for data, logits in in_batches(self.task, whole, self.batch_size):
            if self.ranks.rank == 0:  # the ranks' sums are added up
                self._add_loss(logits, data)
            inputs = self.task.metric_inputs(logits, data) if self.metrics else ()
            for metric in self.metrics.values():
                metric.update(*inputs)

    def compute(self) -> dict[str, Any]:
        """The set's `examples`, `loss` and metrics. If every row was left out, it has only `examples`."""
        if self.task.loss_over == "batch":
            self._score_whole_set()
        examples, loss, weight = map(sum, zip(*self.ranks.all_gather(self.sums), strict=True))
        if self.left_out and not examples:
            return {"examples": 0}
        values = {"loss": float(loss / weight) if weight else math.nan}
        # A row whose label the model lacks has no weight in the loss, and still counts in the metrics.
        has_rows = weight or any(self.ranks.all_gather(self._has_rows))
        values |= {key: float(metric.compute()) if has_rows else math.nan for key, metric in self.metrics.items()}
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


@dataclass(frozen=True)
class Scorer:
    """All ranks must call each method.

    Attributes:
        network: In evaluation mode, on its device.
        precision: A mixed precision turns autocast on. Any other leaves autocast as the caller has it.
        beat: Hears what is being done, at each micro-batch, and whether that may be slow.
        missing_passes: See `Reducer.missing_passes`.
    """

    network: AnyNetwork
    loading: Loading
    ranks: Ranks = Ranks()  # noqa: RUF009 (it is frozen)
    precision: str = "32-true"
    beat: Callable[..., None] = lambda doing, slow=False: None
    missing_passes: Callable[[int], int] = lambda passes: 0

    def outputs(self, steps: Iterable[Step], with_vectors: bool = False) -> Iterator[tuple[MicroBatch, HeadOutput]]:
        """Yield each of this rank's micro-batches with its head's output, in float64 on the CPU."""
        network, budget = self.network, self.loading.micro_batch_tokens
        for step in steps:
            task = task_of(step.task)
            passes = [data for micro_batch in step for data in forward_passes(micro_batch.data, budget)]
            missing = self.missing_passes(len(passes))
            for micro in step:
                yield micro, infer(network, [(task, micro.data)], self.precision, budget, with_vectors=with_vectors)[0]
            for _ in range(missing):
                heads = filter(None, (task, needed_task(network.tasks[task])))
                run_heads(network, [(head, passes[-1]) for head in heads], self.precision, budget)

    def read(
        self, feeds: Feeds, doing: str = "scoring", with_vectors: bool = False
    ) -> Iterator[tuple[MicroBatch, HeadOutput]]:
        """As `outputs`, for a pass over each set. Over all ranks, every example comes once."""
        for steps in self.loading.batches(feeds):
            for micro_batch, output in self.outputs(steps, with_vectors):
                self.beat(f"{doing}, task {micro_batch.task!r}")
                yield micro_batch, output

    def predictions(self, steps: Iterable[Step]) -> list[Result]:
        """All ranks' results, in the input's order, each with its `task` and `line`."""
        own = {}
        for micro, output in self.outputs(steps):
            task = self.network.tasks[task_of(micro.task)]
            docs, reader = predicted_docs(task, output, micro.data), task.reader(task.spec).for_prediction()
            for row, example, doc in zip(micro.ids, micro.data.examples, docs, strict=False):
                result = empty_result(task) if reader.is_empty(example.doc) else result_of(task, doc, example)
                place = {"task": micro.task, "line": example.doc.meta.line}
                own[micro.step, row, example.first_window] = place | task.postprocess_result(result)
        everyone = {key: result for part in self.ranks.all_gather(own) for key, result in part.items()}
        return [everyone[key] for key in sorted(everyone)]

    def versions(self, split: str, feed: TaskFeed) -> dict[str, Task]:
        """What `scored_as` gives for a set, from the network's own task."""
        return self.network.tasks[feed.task.name].scored_as(split, feed.docs)

    def boards(self, feeds: Feeds, left_out: Mapping[str, Container[int]] | None = None) -> dict[str, Scoreboard]:
        """An empty scoreboard for each set, which scores it as validation does, without its rows in `left_out`."""
        left_out = left_out or {}
        tasks = {name: self.versions("val", feed)["val"] for name, feed in feeds.items()}
        return {
            name: Scoreboard(task, self.ranks, self.loading, left_out.get(name, ())) for name, task in tasks.items()
        }

    @collecting_only_new_objects()
    def scores(self, splits: Mapping[str, Feeds], observers: Iterable[Observer] = ()) -> dict[str, Scores]:
        """The final scores of each split's sets, from one pass, which the `observers` see too.

        A set that shares rows with training is also scored without them, in a split such as "val_unseen".
        """
        scores: dict[str, Scores] = {}
        for split, feeds in splits.items():
            boards = {name: self._final_boards(split, feed) for name, feed in feeds.items()}
            for micro_batch, output in self.read(feeds, f"scoring {split}"):
                for board in boards[micro_batch.task].values():
                    board.update(micro_batch, output.logits)
                for observe in observers:
                    observe(split, micro_batch, output)
            scores[split] = {}
            for part in sorted({part for own in boards.values() for part in own}):
                self.beat(f"computing the scores of {part}", True)
                scores[part] = {name: own[part].compute() for name, own in boards.items() if part in own}
        return scores

    def _final_boards(self, split: str, feed: TaskFeed) -> dict[str, Scoreboard]:
        """For one set, by the split under which each one's scores are listed."""
        tasks = self.versions(split, feed)
        boards = {part: Scoreboard(task, self.ranks, self.loading) for part, task in tasks.items()}
        if feed.shared:
            boards[split + UNSEEN] = Scoreboard(tasks[split], self.ranks, self.loading, left_out=feed.shared)
        return boards
