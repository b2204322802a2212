"""The one loop that runs a network over data sets, and the one way to score them: in validation, and at the end.

The scores come from torchmetrics. They count every example once, and are equal on all ranks. A batch's loss, its
metrics' inputs and its predictions are each computed once, however many scores and tables are made of them.
"""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.distributed.allocator import collecting_only_new_objects
from lockstep.distributed.ranks import Ranks
from lockstep.model.heads import HeadOutput
from lockstep.model.inference import (
    AnyNetwork,
    Result,
    ScoredBatch,
    empty_result,
    infer,
    predicted_docs,
    result_of,
    run_heads,
)
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, forward_passes
from lockstep.tasks.kinds import needed_task, scores_on_device
from lockstep.tasks.scores import Score, States, unrounded

if TYPE_CHECKING:
    from lockstep.data.feeds import TaskFeed
    from lockstep.data.loading import Feeds, Loading
    from lockstep.mixing import MicroBatch, Step

UNSEEN = "_unseen"  # ends the name of a split without the rows that it shares with training
PARTS = 10  # into which a set's rows may be dealt, to be scored by themselves too

Scores = dict[str, dict[str, Any]]  # "task" or "task/set" -> score name -> value

Observer = Callable[[str, "MicroBatch", "FinalOutput"], None]  # gets the split's name, a micro-batch and its output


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


class FinalOutput:
    """A micro-batch's output in the final scoring.

    Attributes:
        scored: For each version of the task, by the split under which its scores are listed.
    """

    def __init__(self, output: HeadOutput, data: Batch, versions: Mapping[str, Task]) -> None:
        self._logits, self.vectors = output
        self.scored = {part: ScoredBatch(task, data, *output) for part, task in versions.items()}

    @cached_property
    def logits(self) -> Tensor:
        """In float64 on the CPU. Those of a kind that scores on its device are copied only if this is read."""
        return self._logits.cpu().double()


def gather(task: Task, own: Sequence[tuple[MicroBatch, ScoredBatch]], ranks: Ranks) -> ScoredBatch:
    """All ranks' micro-batches as one, in the order of the rows in their file. Dummies are left out."""
    sent = [(micro.ids, micro.data.examples, scored.logits, scored.vectors) for micro, scored in own if micro.scale]
    ids, examples, logits, vectors = zip(*chain(*ranks.all_gather(sent)), strict=True)
    joined = Batch([*chain(*examples)]), torch.cat(logits), None if vectors[0] is None else torch.cat(vectors)
    return ScoredBatch(task, *joined).part(np.argsort(np.concatenate(ids)).tolist())


def has_row_states(metric: Metric) -> bool:
    """Whether a metric's `update` does nothing but add its `row_states`. That of a subclass may do more."""
    return type(metric).update is Score.update


class _Selection:
    """One rank's count of some of a set's rows, for some of the task's `metrics`, and for its loss if `with_loss`."""

    def __init__(self, metrics: dict[str, Any], with_loss: bool) -> None:
        self.metrics, self.with_loss = metrics, with_loss
        self.others = [metric for metric in metrics.values() if not has_row_states(metric)]
        self.clear()

    def clear(self) -> None:
        self.sums: list[Any] = [0, 0, 0, 0]  # examples, rows of logits, weight and loss
        self.states = {name: States() for name, metric in self.metrics.items() if has_row_states(metric)}

    def add(self, scored: ScoredBatch, places: Sequence[int], order: Any) -> tuple[Any, ...]:
        """Count those examples of a batch. Returns the arguments with which to `update` the `others`, if any."""
        examples, edges = scored.data.examples, scored.edges
        self.sums[0] += sum(not examples[place].first_window for place in places)
        self.sums[1] += sum(edges[place + 1] - edges[place] for place in places)
        self.sums[2] += unrounded(sum(examples[place].weight for place in places))
        self.sums[3] += unrounded(scored.loss(places)) if self.with_loss else 0
        for name, states in self.states.items():
            states.add(scored.row_states(name, self.metrics[name], places), order)
        return scored.only(places).inputs if self.others else ()

    def update(self, inputs: tuple[Any, ...]) -> None:
        for metric in self.others if inputs else ():
            metric.update(*inputs)

    def compute(self, by_rank: Sequence[tuple[list[Any], dict[str, States]]]) -> dict[str, Any]:
        """The scores, from each rank's `sums` and `states`."""
        examples, rows, weight, loss = map(sum, zip(*(sums for sums, _ in by_rank), strict=True))
        if not examples:
            return {"examples": 0}
        values = {"loss": float(loss / weight) if weight else math.nan} if self.with_loss else {}
        for name, metric in self.metrics.items():
            # A row whose label the model lacks has no weight in the loss, and still counts in the metrics.
            if not (weight or rows):
                values[name] = math.nan
            elif name in self.states:
                joined = States()
                for _, states in by_rank:
                    joined.join(states[name])
                metric.reset()
                joined.add_to(metric)
                values[name] = float(type(metric).compute(metric))  # `metric.compute` would join the ranks again
            else:
                values[name] = float(metric.compute())
        return as_scores(examples, values)


class Scoreboard:
    """The loss and the metrics of one set, without the rows `left_out`. All ranks must call each method.

    Each rank counts its own micro-batches, and `compute` joins them, in one exchange. There are two exceptions:

    - Under `exact`, the ranks exchange the inputs of any metric that is no `Score` after each batch, and all update it
      with all of them, in an order that no layout changes.
    - For a loss over the whole batch, every rank gathers all logits, and scores them in the file's order.

    Args:
        parts: Each row's part, from 0 to under `PARTS`. The task's main score is then also computed for each part.

    Attributes:
        part_scores: After `compute`, each part's scores.
    """

    def __init__(
        self, task: Task, ranks: Ranks, loading: Loading, left_out: Container[int] = (), parts: np.ndarray | None = None
    ) -> None:
        self.task, self.ranks, self.left_out, self.parts = task, ranks, left_out, parts
        self.exact, self.batch_size = loading.exact, task.spec.batch_size or loading.batch_size
        self.part_scores: list[dict[str, Any]] = []
        self._selections = [_Selection(new_metrics(task), with_loss=True)]  # the set, and then each part
        for _ in range(0 if parts is None else PARTS):
            main = {name: metric for name, metric in new_metrics(task).items() if name == task.metric}
            self._selections.append(_Selection(main, with_loss=not main))
        self._inputs: dict[tuple[int, int], tuple[Any, ...]] = {}  # of the current batch, by micro-batch and selection
        self._held: list[tuple[MicroBatch, ScoredBatch]] = []
        for metric in (metric for selection in self._selections for metric in selection.others):
            metric.dist_sync_fn = _own_state if self.exact or task.loss_over == "batch" else self._all_gather

    def _all_gather(self, state: Tensor, group: Any = None) -> list[Tensor]:
        """torchmetrics' own sync aborts on the empty state of a rank that got no examples."""
        return [part for part in self.ranks.all_gather(state) if part.numel()] or [state]

    def _places(self, rows: Iterable[int]) -> dict[int, list[int]]:
        """For the number of each selection that has some of these rows, their places among them."""
        places = defaultdict(list)
        for place, row in enumerate(rows):
            if row not in self.left_out:
                places[0].append(place)
                if self.parts is not None:
                    places[1 + int(self.parts[row])].append(place)
        return places

    def update(self, batch: MicroBatch, logits: Tensor | ScoredBatch) -> None:
        """Count a micro-batch, with the logits that the `Scorer` gave for it, or as others have scored it too."""
        scored = logits if isinstance(logits, ScoredBatch) else ScoredBatch(self.task, batch.data, logits)
        if self.task.loss_over == "batch":
            return self._held.append((batch, scored))
        with torch.autocast(scored.logits.device.type, enabled=False):
            for number, places in self._places(batch.ids).items():
                self._inputs[batch.part, number] = self._selections[number].add(
                    scored, places, (batch.step, batch.part)
                )
            is_exchanged = self.exact and self._selections[0].others
            if is_exchanged and not batch.last:
                return
            by_rank, self._inputs = self.ranks.all_gather(self._inputs) if is_exchanged else [self._inputs], {}
            for (_, number), inputs in sorted(item for each in by_rank for item in each.items()):
                self._selections[number].update(inputs)

    def _score_whole_set(self) -> None:
        whole, self._held = gather(self.task, self._held, self.ranks), []
        for number, places in self._places(range(whole.data.size)).items():
            selection = self._selections[number]
            for start in range(0, len(places), self.batch_size):
                batch = whole.part(places[start : start + self.batch_size])
                selection.update(selection.add(batch, range(batch.data.size), start))
            if self.ranks.rank:  # the ranks' counts are added up
                selection.clear()

    def compute(self) -> dict[str, Any]:
        """The set's `examples`, `loss` and metrics. If every row was left out, it has only `examples`."""
        if self.task.loss_over == "batch":
            self._score_whole_set()
        by_rank = self.ranks.all_gather([(selection.sums, selection.states) for selection in self._selections])
        (whole, counts), *parts = zip(self._selections, zip(*by_rank, strict=True), strict=True)
        self.part_scores = [_scores_of_part(*part) for part in parts]
        return whole.compute(counts)


def _scores_of_part(part: _Selection, by_rank: Sequence[Any]) -> dict[str, Any]:
    """A part may hold only one row or one class, which some torchmetrics warn of, or refuse."""
    with warnings.catch_warnings(action="ignore"), suppress(ValueError):
        return part.compute(by_rank)
    return {}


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

    def outputs(
        self, steps: Iterable[Step], with_vectors: bool = False, to_score: bool = False
    ) -> Iterator[tuple[MicroBatch, HeadOutput]]:
        """Yield each of this rank's micro-batches with its head's output, in float64 on the CPU.

        If they are only `to_score`, the logits of a kind that `scores_on_device` stay as the network gives them.
        """
        network, budget = self.network, self.loading.micro_batch_tokens
        for step in steps:
            task = task_of(step.task)
            passes = [data for micro_batch in step for data in forward_passes(micro_batch.data, budget)]
            missing = self.missing_passes(len(passes))
            kept = [task] if to_score and scores_on_device(network.tasks[task]) else []
            run = partial(infer, network, precision=self.precision, max_tokens=budget, with_vectors=with_vectors)
            for micro in step:
                yield micro, run([(task, micro.data)], on_device=kept)[0]
            for _ in range(missing):
                heads = filter(None, (task, needed_task(network.tasks[task])))
                run_heads(network, [(head, passes[-1]) for head in heads], self.precision, budget, on_device=kept)

    def read(
        self, feeds: Feeds, doing: str = "scoring", with_vectors: bool = False, to_score: bool = False
    ) -> Iterator[tuple[MicroBatch, HeadOutput]]:
        """As `outputs`, for a pass over each set. Over all ranks, every example comes once."""
        for steps in self.loading.batches(feeds):
            for micro_batch, output in self.outputs(steps, with_vectors, to_score):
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

    def boards(
        self,
        feeds: Feeds,
        left_out: Mapping[str, Container[int]] | None = None,
        parts: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, Scoreboard]:
        """An empty scoreboard for each set, which scores it as validation does. The arguments are by set."""
        left_out, parts = left_out or {}, parts or {}
        tasks = {name: self.versions("val", feed)["val"] for name, feed in feeds.items()}
        return {
            name: Scoreboard(task, self.ranks, self.loading, left_out.get(name, ()), parts.get(name))
            for name, task in tasks.items()
        }

    @collecting_only_new_objects()
    def scores(self, splits: Mapping[str, Feeds], observers: Iterable[Observer] = ()) -> dict[str, Scores]:
        """The final scores of each split's sets, from one pass, which the `observers` see too.

        A set that shares rows with training is also scored without them, in a split such as "val_unseen".
        """
        scores: dict[str, Scores] = {}
        for split, feeds in splits.items():
            versions = {name: self.versions(split, feed) for name, feed in feeds.items()}
            boards = {name: self._final_boards(split, feed, versions[name]) for name, feed in feeds.items()}
            for micro, head_output in self.read(feeds, f"scoring {split}", to_score=True):
                output = FinalOutput(head_output, micro.data, versions[micro.task])
                for part, board in boards[micro.task].items():
                    board.update(micro, output.scored[split if part == split + UNSEEN else part])
                for observe in observers:
                    observe(split, micro, output)
            scores[split] = {}
            for part in sorted({part for own in boards.values() for part in own}):
                self.beat(f"computing the scores of {part}", True)
                scores[part] = {name: own[part].compute() for name, own in boards.items() if part in own}
        return scores

    def _final_boards(self, split: str, feed: TaskFeed, tasks: Mapping[str, Task]) -> dict[str, Scoreboard]:
        """For one set, by the split under which each one's scores are listed."""
        boards = {part: Scoreboard(task, self.ranks, self.loading) for part, task in tasks.items()}
        if feed.shared:
            boards[split + UNSEEN] = Scoreboard(tasks[split], self.ranks, self.loading, left_out=feed.shared)
        return boards
