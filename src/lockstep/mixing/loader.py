"""One loader, with one pool of workers, for all tasks."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Dataset

from lockstep.errors import InputError, LockstepError
from lockstep.mixing.feeds import DatasetFeed, Feed
from lockstep.mixing.plan import Draw, Plan
from lockstep.mixing.policies import Policy
from lockstep.mixing.split import Split


class MicroBatch(NamedTuple):
    """One rank's part of a step.

    Multiply the loss *summed* over `data` by `scale`. The usual means over ranks and over
    micro-batches then give the global batch's mean.
    """

    task: str
    data: Any
    scale: float
    ids: list[int]  # empty if `data` is a stand-in that only keeps the ranks in step; `scale` is then 0
    step: int
    part: int  # which micro-batch of the step
    last: bool
    wait_s: float = 0.0  # time that the consumer spent waiting for it


class _Steps(Dataset[list[MicroBatch] | LockstepError]):
    def __init__(self, feeds: Mapping[str, Feed], draws: Plan | Sequence[Draw], split: Split) -> None:
        self.feeds, self.draws, self.split = feeds, draws, split

    def __getitem__(self, step: int) -> list[MicroBatch] | LockstepError:
        draw = self.draws[step]
        try:
            batch = self.feeds[draw.task].load(draw)
        except LockstepError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback
        parts = self.split(batch.costs)
        scale = self.split.ranks * len(parts) / batch.weight if batch.weight else 0.0
        cheapest = min(range(len(batch.ids)), key=batch.costs.__getitem__)
        return [
            MicroBatch(
                task=draw.task,
                data=batch.collate(positions or [cheapest]),
                scale=scale if positions else 0.0,
                ids=[batch.ids[position] for position in positions],
                step=step,
                part=part,
                last=part == len(parts) - 1,
            )
            for part, positions in enumerate(parts)
        ]


def _unchanged(item: Any) -> Any:
    return item


class MicroBatches:
    """This rank's micro-batches for a sequence of draws. `options` go to the `DataLoader`."""

    def __init__(
        self,
        feeds: Mapping[str, Feed],
        draws: Plan | Sequence[Draw],
        split: Split,
        first_step: Callable[[], int] = lambda: 0,
        **options: Any,
    ) -> None:
        self._steps = _Steps(feeds, draws, split)
        self._first_step = first_step
        self._options = options
        if options.get("num_workers") and sys.platform == "linux":
            options.setdefault("multiprocessing_context", "fork")  # also inside a rank that was spawned

    def __len__(self) -> int:
        """The full length, also after a resume: Lightning would stop early on a count of batches left."""
        return len(self._steps.draws) * self._steps.split.micro_batches

    def __iter__(self) -> Iterator[MicroBatch]:
        # This body runs at the first next(), by when Lightning has restored the step.
        asked = time.perf_counter()
        loader: Any = DataLoader(
            self._steps,
            batch_size=None,
            sampler=range(self._first_step(), len(self._steps.draws)),
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or the loader would draw from the generator that dropout uses
            **self._options,
        )
        for step in loader:
            if isinstance(step, LockstepError):
                raise step
            for batch in step:
                yield batch._replace(wait_s=time.perf_counter() - asked)
                asked = time.perf_counter()


class MixedLoader(CombinedLoader):
    """A `CombinedLoader` with `mode="random"`: each step is one task's batch, the same task on every rank.

    It yields `(MicroBatch, batch_idx, 0)`. `batch_size` is global, and `rank` and `ranks` default to the
    process group's. Under Lightning set `use_distributed_sampler=False` and
    `accumulate_grad_batches=loader.micro_batches`. To resume, pass `first_step=lambda: trainer.global_step`.
    Other keywords, such as `num_workers`, go to the one `DataLoader` that serves all tasks.
    """

    def __init__(
        self,
        datasets: Mapping[str, Any],
        mode: Literal["random"] = "random",
        *,
        batch_size: int | Mapping[str, int] = 32,
        probs: Mapping[str, float] | None = None,
        policy: Policy | None = None,
        seed: int = 0,
        steps: int | None = None,
        micro_batch_size: int | None = None,
        rank: int | None = None,
        ranks: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        first_step: Callable[[], int] = lambda: 0,
        **options: Any,
    ) -> None:
        if mode != "random":
            raise InputError(f"MixedLoader has only mode='random'; use CombinedLoader for {mode!r}.")
        if rank is None:
            rank = dist.get_rank() if dist.is_initialized() else 0
        if ranks is None:
            ranks = dist.get_world_size() if dist.is_initialized() else 1
        feeds = {
            task: data if isinstance(data, Feed) else DatasetFeed(data, collate_fn) for task, data in datasets.items()
        }
        rows = {task: len(feed) for task, feed in feeds.items()}
        self.plan = Plan(rows, batch_size, probs=probs, policy=policy, seed=seed, steps=steps)
        largest = max(min(self.plan.batch_size[task], rows[task]) for task in self.plan.active)
        split = Split.fitting(largest, rank, ranks, micro_batch_size)
        self.micro_batches = split.micro_batches
        self._batches = MicroBatches(feeds, self.plan, split, first_step, **options)
        super().__init__(self._batches, mode="min_size")

    @property
    def mode(self) -> str:
        return "random"

    def __len__(self) -> int:
        return int(min([len(self._batches), *(self.limits or [])]))
