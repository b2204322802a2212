"""From a draw to this rank's micro-batches.

A global batch is dealt into *pieces* of about equal cost: one per rank or, with `exact=N`, N of them whatever the
number of ranks. A rank loads its own pieces, and cuts each into micro-batches that fit its device.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from lockstep.data.budget import fitting
from lockstep.data.feeds import Drawn, TaskFeed
from lockstep.data.joint import JointFeed
from lockstep.defaults import MICRO_BATCH_TOKENS
from lockstep.mixing import Draw, MicroBatch, Plan
from lockstep.mixing.split import balance
from lockstep.mixing.workers import map_in_workers

Feeds = Mapping[str, TaskFeed]
TrainingFeeds = Mapping[str, TaskFeed | JointFeed]


class Step:
    """This rank's share of one global batch. It is Lightning's training batch, and iterates over micro-batches.

    Attributes:
        task: The task that was drawn.
        tasks: That task, and those that join it.
        step: The optimizer step, from 0.
        size: The number of rows in the global batch.
        pieces: The micro-batches of each of this rank's pieces. Their `scale` is 1, or 0 for a stand-in.
        weights: What each task's summed loss is divided by. For a stream it is None: add up the ranks' own.
        wait_s: The time that training waited for it.
    """

    last = True  # for callbacks that ask whether a batch ends its optimizer step

    def __init__(
        self, tasks: list[str], step: int, size: int, pieces: list[list[MicroBatch]], weights: dict[str, float] | None
    ) -> None:
        self.task, self.tasks, self.step, self.pieces, self.weights = tasks[0], tasks, step, pieces, weights
        self.size, self.wait_s = size, 0.0

    def __iter__(self) -> Iterator[MicroBatch]:
        return (batch for piece in self.pieces for batch in piece)

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def to(self, device: Any, **_: Any) -> "Step":
        for batch in self:
            batch.data.to(device)
        return self


@dataclass(frozen=True)
class Loading:
    """How one rank loads. The arguments are those of `MultiTaskDataModule`, and this rank's place."""

    batch_size: int
    micro_batch_size: int | None = None
    rank: int = 0
    world_size: int = 1
    num_workers: int = 0
    micro_batch_tokens: int | None = MICRO_BATCH_TOKENS
    exact: int | None = None

    def steps(self, feeds: TrainingFeeds, draws: Iterable[tuple[int, Draw]]) -> Iterator[Step]:
        """Load each (step number, draw). Streams are read in this process, and tokenised in the workers."""
        jobs = ((number, feeds[draw.task].read(draw)) for number, draw in draws)
        return map_in_workers(partial(self._load, feeds), jobs, num_workers=self.num_workers)

    def in_order(self, feeds: Feeds) -> Iterator[MicroBatch]:
        """This rank's micro-batches for a pass over each set. Over all ranks, every example comes once."""
        return (batch for steps in EvaluationLoader(feeds, self) for step in steps for batch in step)

    def _load(self, feeds: TrainingFeeds, job: tuple[int, Drawn]) -> Step:
        number, drawn = job
        feed, count = feeds[drawn.draw.task], self.exact or self.world_size
        max_examples = None if self.exact else self.micro_batch_size
        capacity = math.ceil(len(drawn.ids) / count)
        if not self.exact:  # any count of rows is allowed that needs no further micro-batch
            capacity = math.ceil(capacity / max_examples) * max_examples if max_examples else len(drawn.ids)
        pieces = []
        for piece, positions in list(enumerate(balance(drawn.costs, count, capacity)))[self.rank :: self.world_size]:
            loaded = positions or [drawn.costs.index(min(drawn.costs))]  # an empty piece runs a stand-in
            examples = feed.inputs(drawn, loaded, self.micro_batch_tokens)
            groups = fitting(examples if positions else examples[:1], self.micro_batch_tokens, max_examples)
            batches = []
            for index, (ids, data) in enumerate(groups):
                part = index * count + piece  # with `exact`, the same number on any layout
                real = bool(positions)
                batches.append(MicroBatch(drawn.draw.task, data, float(real), ids * real, number, part, last=False))
            pieces.append(batches)
        pieces[-1][-1] = pieces[-1][-1]._replace(last=True)
        return Step(list(drawn.members) or [drawn.draw.task], number, len(drawn.ids), pieces, drawn.weights)


class TrainingLoader:
    """Yields an epoch of `Step`s, from the step that `next_step` gives. Its workers live on between epochs."""

    def __init__(self, feeds: TrainingFeeds, plan: Plan, loading: Loading, next_step: Callable[[], int]) -> None:
        self.feeds, self.plan, self.loading, self.next_step = feeds, plan, loading, next_step
        self.waiting_for: int | None = None  # the step that is being loaded now, for the watchdog's message
        self._steps: Iterator[Step] = iter(())
        self._position: int | None = None

    def __len__(self) -> int:
        """A whole epoch, also after a resume: Lightning would stop early on a count of steps left."""
        return self.plan.epoch_steps

    def __iter__(self) -> Iterator[Step]:
        # This body runs at the first next(), by when Lightning has restored the step.
        first = self.next_step()
        if first != self._position:
            draws = ((number, self.plan[number]) for number in range(first, len(self.plan)))
            self._steps = self.loading.steps(self.feeds, draws)
        for number in range(first, min(first + len(self), len(self.plan))):
            asked, self.waiting_for = time.perf_counter(), number
            step = next(self._steps)
            step.wait_s, self.waiting_for, self._position = time.perf_counter() - asked, None, number + 1
            yield step

    def close(self) -> None:
        """End the workers."""
        self._steps, self._position = iter(()), None


class EvaluationLoader:
    """Item *i* is a list with the *i*-th batch of each set, so Lightning's `limit_val_batches` counts per set.

    With `limited`, a batch has `batch_size` rows on any layout. Otherwise each rank gets that many, which is faster.
    """

    def __init__(self, feeds: Feeds, loading: Loading, limited: bool = False) -> None:
        self.feeds, self.loading = feeds, loading
        ranks = 1 if limited or loading.exact else loading.world_size
        by_set = []
        for name, feed in feeds.items():
            rows, size = len(feed), (feed.task.spec.batch_size or loading.batch_size) * ranks
            by_set.append([Draw(name, rows, start, min(start + size, rows)) for start in range(0, rows, size)])
        self._rounds = [list(filter(None, draws)) for draws in zip_longest(*by_set)]

    def __len__(self) -> int:
        return len(self._rounds)

    def __iter__(self) -> Iterator[list[Step]]:
        steps = self.loading.steps(self.feeds, enumerate(draw for draws in self._rounds for draw in draws))
        for draws in self._rounds:
            yield list(islice(steps, len(draws)))
