"""How one rank loads, and the loader of validation, test and prediction."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, zip_longest

from lockstep.data.feeds import TaskFeed, TextFeed
from lockstep.mixing import Draw, Step
from lockstep.mixing.steps import Split, load_steps
from lockstep.settings import MICRO_BATCH_TOKENS
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch

STEPS_AT_ONCE, ROWS_AT_ONCE = 4, 1024  # the second bounds the memory of the steps that are loaded ahead

Feeds = Mapping[str, TaskFeed]
TrainingFeeds = Mapping[str, TextFeed]


@dataclass(frozen=True)
class Loading:
    """The settings that say how to load, and this rank's place."""

    batch_size: int
    micro_batch_size: int | None = None
    rank: int = 0
    world_size: int = 1
    num_workers: int = 0
    micro_batch_tokens: int | None = MICRO_BATCH_TOKENS
    exact: int | None = None

    def steps_at_once(self, batch_size: int) -> int:
        """How many training steps of up to this size a worker sends in one message."""
        fitting = ROWS_AT_ONCE * self.world_size // batch_size
        return max(1, min(STEPS_AT_ONCE, fitting)) if self.num_workers else 1

    def steps(self, feeds: TrainingFeeds, draws: Iterable[tuple[int, Draw]]) -> Iterator[Step]:
        """Load this rank's share of each (step number, draw)."""
        split = Split(self.rank, self.world_size, self.micro_batch_size, self.micro_batch_tokens, self.exact)
        return load_steps(feeds, draws, split, num_workers=self.num_workers)

    def batches(self, feeds: Feeds) -> "EvaluationLoader":
        """This rank's share of one pass over each set."""
        return EvaluationLoader(feeds, self)


def prepare_step(tasks: Mapping[str, Task], for_encoder: Callable[[Batch], None] | None, step: Step) -> None:
    """The part of a training step that needs no weights, and so is left to the loader's workers."""
    for micro_batch in step:
        for name in step.tasks:
            micro_batch.data.prepare_for(tasks[name])
        if for_encoder:
            for_encoder(micro_batch.data)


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
        self._rounds = [[draw for draw in draws if draw] for draws in zip_longest(*by_set)]

    def __len__(self) -> int:
        return len(self._rounds)

    def __iter__(self) -> Iterator[list[Step]]:
        steps = self.loading.steps(self.feeds, enumerate(draw for draws in self._rounds for draw in draws))
        for draws in self._rounds:
            yield list(islice(steps, len(draws)))
