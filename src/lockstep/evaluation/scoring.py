"""The one loop that runs a network over data sets: in validation, calibration, the final scores and `evaluate`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lockstep.addons.analysis.recorder import Recorder
from lockstep.addons.analysis.summary import summary
from lockstep.addons.analysis.table import Table
from lockstep.addons.confidence.calibration import without_thresholds
from lockstep.data.budget import forward_passes
from lockstep.data.feeds import TaskFeed
from lockstep.data.loading import EvaluationLoader, Feeds, Loading
from lockstep.distributed.allocator import collecting_only_new_objects
from lockstep.distributed.ranks import Ranks
from lockstep.evaluation.scoreboard import Scoreboard
from lockstep.evaluation.selection import TUNED, UNSEEN, Scores, task_of
from lockstep.mixing import MicroBatch, Step
from lockstep.model.heads import HeadOutput
from lockstep.model.inference import AnyNetwork, infer, run_heads
from lockstep.model.results import Result, empty_result, results_of
from lockstep.tasks.base import Task
from lockstep.tasks.kinds import needed_task

Observer = Callable[[str, Task, MicroBatch, Tensor], None]  # gets the split's name, the task, a micro-batch, its logits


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
        for steps in EvaluationLoader(feeds, self.loading):
            for micro_batch, output in self.outputs(steps, with_vectors):
                self.beat(f"{doing}, task {micro_batch.task!r}")
                yield micro_batch, output

    def predictions(self, steps: Iterable[Step]) -> list[Result]:
        """All ranks' results, in the input's order, each with its `task` and `line`."""
        own = {}
        for micro, output in self.outputs(steps):
            task = self.network.tasks[task_of(micro.task)]
            results, reader = results_of(task, output, micro.data), task.reader(task.spec).for_prediction()
            for row, example, result in zip(micro.ids, micro.data.examples, results, strict=False):
                result = empty_result(task) if reader.is_empty(example.doc) else result
                place = {"task": micro.task, "line": example.doc.meta.line}
                own[micro.step, row, example.first_window] = place | result
        everyone = {key: result for part in self.ranks.all_gather(own) for key, result in part.items()}
        return [everyone[key] for key in sorted(everyone)]

    def boards(self, sets: Iterable[str]) -> dict[str, Scoreboard]:
        """An empty scoreboard for each of these sets. They score as in training, without tuned thresholds."""
        tasks = {name: without_thresholds(self.network.tasks[task_of(name)]) for name in sets}
        return {name: Scoreboard(task, self.ranks, self.loading) for name, task in tasks.items()}

    @collecting_only_new_objects()
    def results(self, splits: Mapping[str, Feeds], tables: Path, observers: Iterable[Observer] = ()) -> dict[str, Any]:
        """The `scores`, and the `summary` of their tables. With the model's step, that is `metrics.json`."""
        scores = self.scores(splits, tables, observers)
        self.beat("computing intervals", True)
        return scores | self.ranks.on_rank_zero(lambda: summary(tables, splits, scores))

    def scores(
        self, splits: Mapping[str, Feeds], tables: Path, observers: Iterable[Observer] = ()
    ) -> dict[str, Scores]:
        """The scores of each split's sets, from their tables of rows, which rank 0 writes to the folder `tables`.

        They use the tuned thresholds, except on the rows that those were tuned on. Such a set is scored as in
        training, and again with the thresholds in a further split, such as "val_tuned". A set that shares rows
        with training is scored again without them, in a split such as "val_unseen".
        """
        scores: dict[str, Scores] = {}
        for split, feeds in splits.items():
            recorders = {name: self._recorders(split, name, feed, tables) for name, feed in feeds.items()}
            for micro_batch, output in self.read(feeds, f"scoring {split}"):
                for recorder in recorders[micro_batch.task].values():
                    recorder.update(micro_batch, output)
                for observe in observers:
                    observe(split, self.network.tasks[task_of(micro_batch.task)], micro_batch, output.logits)
            found: dict[str, Scores] = {split: {}, split + TUNED: {}, split + UNSEEN: {}}
            for name, by_split in recorders.items():
                self.beat(f"writing the rows of {name}", True)
                for part, recorder in by_split.items():
                    found[part][name], unseen = recorder.finish()
                    if unseen:
                        found[split + UNSEEN][name] = unseen
            scores |= {part: sets for part, sets in found.items() if sets or part == split}
        return scores

    def _recorders(self, split: str, name: str, feed: TaskFeed, tables: Path) -> dict[str, Recorder]:
        """By the split that it scores. A set that its task's thresholds were tuned on has two."""
        task = self.network.tasks[task_of(name)]
        same_content = feed.docs.fingerprint in task.calibration.fingerprints and not feed.docs.is_share

        def recorder(part: str, task: Task, shared: frozenset[int]) -> Recorder:
            return Recorder(Table(tables, part, name), task, self.ranks, self.loading, len(feed), shared)

        if not (task.calibration.thresholds and (split == "val" or same_content)):
            return {split: recorder(split, task, feed.shared)}
        untuned = recorder(split, without_thresholds(task), feed.shared)
        return {split: untuned, split + TUNED: recorder(split + TUNED, task, frozenset())}
