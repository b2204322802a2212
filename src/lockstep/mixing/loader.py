"""`MixedLoader`: the mixer for any data set and any `LightningModule`."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader

from lockstep.errors import InputError
from lockstep.mixing.feeds import DatasetFeed, Feed
from lockstep.mixing.plan import Plan
from lockstep.mixing.policies import Policy
from lockstep.mixing.split import Split
from lockstep.mixing.workers import map_in_workers


class MicroBatch(NamedTuple):
    """The examples that one device holds at once.

    Attributes:
        task: The task's name.
        data: The collated examples.
        scale: `MixedLoader` sets it so that the loss *summed* over `data`, times `scale`, gives the global batch's
            mean after the usual means over ranks and micro-batches. It is 0 for a stand-in.
        ids: The examples' numbers. It is empty for a stand-in, which a rank without examples runs to stay in step.
        step: The optimizer step, from 0.
        part: The number of this micro-batch within the step.
        last: Whether it is this rank's last micro-batch of the step.
        wait_s: The time that the consumer spent waiting for it.
    """

    task: str
    data: Any
    scale: float
    ids: list[int]
    step: int
    part: int
    last: bool
    wait_s: float = 0.0


@dataclass(eq=False)
class _MicroBatches:
    feeds: Mapping[str, Feed]
    plan: Plan
    split: Split
    first_step: Callable[[], int]
    options: dict[str, Any]

    def __len__(self) -> int:
        """The full length, also after a resume: Lightning would stop early on a count of batches left."""
        return len(self.plan) * self.split.micro_batches

    def __iter__(self) -> Iterator[MicroBatch]:
        # This body runs at the first next(), by when Lightning has restored the step.
        asked = time.perf_counter()
        for step in map_in_workers(self._load, range(self.first_step(), len(self.plan)), **self.options):
            for batch in step:
                yield batch._replace(wait_s=time.perf_counter() - asked)
                asked = time.perf_counter()

    def _load(self, step: int) -> list[MicroBatch]:
        draw = self.plan[step]
        batch = self.feeds[draw.task].load(draw)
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


class MixedLoader(CombinedLoader):
    """A `CombinedLoader` with `mode="random"`: each step is one task's batch, the same task on every rank.

    It yields `(MicroBatch, batch_idx, 0)`. Under Lightning set `accumulate_grad_batches=loader.micro_batches`.

    Args:
        datasets: Each task's map-style data set, or its `Feed`.
        mode: Only "random".
        batch_size: Examples per optimizer step over all ranks: one number, or one per task.
        probs: The share of the steps that some or all tasks get.
        policy: Divides the remaining steps among the other tasks. The default is `Temperature()`.
        seed: Decides the order of tasks and examples.
        steps: The number of optimizer steps. The default is one epoch.
        micro_batch_size: The most examples on one device at once.
        rank: This process's rank. The default is the process group's.
        ranks: The number of ranks. The default is the process group's.
        collate_fn: Makes a micro-batch's `data` from a list of examples.
        first_step: Returns the step to start at. To resume, pass `lambda: trainer.global_step`.
        options: Further arguments of the one `DataLoader` that serves all tasks, such as `num_workers`.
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
        self._batches = _MicroBatches(feeds, self.plan, split, first_step, options)
        super().__init__(self._batches, mode="min_size")

    @property
    def mode(self) -> str:
        return "random"

    def __len__(self) -> int:
        return int(min([len(self._batches), *(self.limits or [])]))
