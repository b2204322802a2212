"""The one loop that runs a network over data sets: in validation, calibration, the final scores and `evaluate`."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from lockstep.data.budget import forward_passes
from lockstep.data.loading import EvaluationLoader, Feeds, Loading
from lockstep.distributed.ranks import Ranks
from lockstep.evaluation.scoreboard import Scoreboard
from lockstep.evaluation.selection import Scores, task_of
from lockstep.evaluation.summary import summary
from lockstep.evaluation.table import Recorder, Table
from lockstep.evaluation.unseen import UnseenScoreboard
from lockstep.mixing import MicroBatch, Step
from lockstep.model.inference import AnyNetwork, infer_together
from lockstep.tasks.base import Task
from lockstep.terminal import TUNED, UNSEEN

Observer = Callable[[str, Task, MicroBatch, Tensor], None]  # gets the split's name, the task, a micro-batch, its logits


@dataclass(frozen=True)
class Scorer:
    """All ranks must call each method.

    Attributes:
        network: In evaluation mode, on its device.
        loading: How this rank loads.
        ranks: This rank and its peers.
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

    def logits(self, steps: Iterable[Step]) -> Iterator[tuple[MicroBatch, Tensor]]:
        """Yield each of this rank's micro-batches with its logits, in float64 on the CPU."""
        budget = self.loading.micro_batch_tokens
        for step in steps:
            task = task_of(step.task)
            passes = [data for micro_batch in step for data in forward_passes(micro_batch.data, budget)]
            missing = self.missing_passes(len(passes))
            for micro_batch in step:
                yield micro_batch, infer_together(self.network, [(task, micro_batch.data)], self.precision, budget)[0]
            for _ in range(missing):
                infer_together(self.network, [(task, passes[-1])], self.precision, budget)

    def read(self, feeds: Feeds, doing: str = "scoring") -> Iterator[tuple[MicroBatch, Tensor]]:
        """As `logits`, for a pass over each set. Over all ranks, every example comes once."""
        for steps in EvaluationLoader(feeds, self.loading):
            for micro_batch, logits in self.logits(steps):
                self.beat(f"{doing}, task {micro_batch.task!r}")
                yield micro_batch, logits

    def predictions(self, steps: Iterable[Step]) -> list[dict[str, Any]]:
        """All ranks' decoded results, in the input's order, each with its `task` and `line`."""
        own = {}
        for micro, logits in self.logits(steps):
            task = self.network.tasks[task_of(micro.task)]
            decoded = task.decode(logits, micro.data)
            for row, example, result in zip(micro.ids, micro.data.examples, decoded, strict=False):
                if example.empty:
                    result = task.empty_result()
                own[micro.step, row, example.first_window] = {"task": micro.task, "line": example.line} | result
        everyone = {key: result for part in self.ranks.all_gather(own) for key, result in part.items()}
        return [everyone[key] for key in sorted(everyone)]

    def board(self, sets: Iterable[str], tuned: Container[str] = ()) -> Scoreboard:
        """An empty scoreboard for these sets."""
        exact, batch_size = bool(self.loading.exact), self.loading.batch_size
        return Scoreboard(self.network.tasks, sets, self.ranks, exact, tuned, batch_size)

    def results(self, splits: Mapping[str, Feeds], tables: Path, observers: Iterable[Observer] = ()) -> dict[str, Any]:
        """The `scores`, and the `summary` of their tables. With the model's step, that is `metrics.json`."""
        scores = self.scores(splits, observers, tables)
        self.beat("computing intervals", True)
        return scores | self.ranks.on_rank_zero(lambda: summary(tables, splits, scores))

    def scores(
        self, splits: Mapping[str, Feeds], observers: Iterable[Observer] = (), tables: Path | None = None
    ) -> dict[str, Scores]:
        """The scores of each split's sets. Rank 0 writes each set's table of rows to the folder `tables`.

        They use the tuned thresholds, except on the rows that those were tuned on. Such a set is scored as in
        training, and again with the thresholds in a further split, such as "val_tuned". A set that shares rows
        with training is scored again without them, in a split such as "val_unseen".
        """
        scores: dict[str, Scores] = {}
        for split, feeds in splits.items():
            seen = self._seen_in_tuning(split, feeds)
            boards = {split: self.board(feeds, tuned=feeds.keys() - seen)}
            if seen:
                boards[split + TUNED] = self.board(seen, tuned=seen)
            unseen = UnseenScoreboard(feeds, partial(self.board, tuned=feeds.keys() - seen))
            recorders = self._recorders(tables, boards, feeds) if tables else []
            for micro_batch, logits in self.read(feeds, f"scoring {split}"):
                for recorder in recorders:
                    recorder.update(micro_batch, logits)
                unseen.update(micro_batch, logits)
                for board in boards.values():
                    if micro_batch.task in board.tasks:
                        board.update(micro_batch, logits)
                for observe in observers:
                    observe(split, self.network.tasks[task_of(micro_batch.task)], micro_batch, logits)
            for recorder in recorders:
                self.beat(f"writing the rows of {recorder.table.name}", True)
                recorder.finish()
            scores |= {name: board.compute() for name, board in boards.items()}
            if unseen.shared:
                scores[split + UNSEEN] = unseen.compute()
        return scores

    def _recorders(self, folder: Path, boards: Mapping[str, Scoreboard], feeds: Feeds) -> list[Recorder]:
        """One for each set of each split's board."""
        return [
            Recorder(Table(folder, split, name), task, feeds[name], self.ranks, self.loading.batch_size)
            for split, board in boards.items()
            for name, task in board.tasks.items()
        ]

    def _seen_in_tuning(self, split: str, feeds: Feeds) -> list[str]:
        """The sets that their task's thresholds were tuned on: validation sets, and others with the same content."""
        seen = []
        for name, feed in feeds.items():
            calibration = self.network.tasks[task_of(name)].calibration
            same_content = feed.rows.fingerprint in calibration.fingerprints and not feed.rows.holdout
            if calibration.thresholds and (split == "val" or same_content):
                seen.append(name)
        return seen
