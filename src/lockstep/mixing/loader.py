"""`MixedLoader`: the mixer for any data set and any `LightningModule`. Lockstep's own training uses it too."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader

from lockstep.errors import InputError
from lockstep.mixing.feeds import DatasetFeed, Feed
from lockstep.mixing.plan import Draw, Plan
from lockstep.mixing.policies import Policy
from lockstep.mixing.steps import MicroBatch, Prepare, Split, Step, load_steps

Load = Callable[[Iterable[tuple[int, Draw]]], Iterator[Step]]


class _Steps:
    """Yields up to `length` steps, from the one that `first_step` gives. The workers live on between epochs."""

    def __init__(self, plan: Plan, load: Load, first_step: Callable[[], int], length: int, at_once: int) -> None:
        self.plan, self.load, self.first_step, self.length = plan, load, first_step, length
        self.at_once = at_once
        self.waiting_for = range(0)  # the steps that are being loaded now, for the watchdog's message
        self._loaded: Iterator[Step] = iter(())
        self._next_step: int | None = None

    def __len__(self) -> int:
        """The full length, also after a resume: Lightning would stop early on a count of steps left."""
        return self.length

    def __iter__(self) -> Iterator[Step]:
        # This body runs at the first next(), by when Lightning has restored the step.
        first = self.first_step()
        if first != self._next_step:
            self._loaded = self.load((number, self.plan[number]) for number in range(first, len(self.plan)))
        for number in range(first, min(first + self.length, len(self.plan))):
            asked, self.waiting_for = time.perf_counter(), range(number, min(number + self.at_once, len(self.plan)))
            step = next(self._loaded)
            step.wait_s = time.perf_counter() - asked
            self.waiting_for, self._next_step = range(0), number + 1
            yield step

    def close(self) -> None:
        self._loaded, self._next_step = iter(()), None


class _MicroBatches:
    """Yields the `per_step` micro-batches of each step, each with its `scale`."""

    def __init__(self, steps: _Steps, per_step: int, ranks: int) -> None:
        self.steps, self.per_step, self.ranks = steps, per_step, ranks

    def __len__(self) -> int:
        return len(self.steps) * self.per_step

    def __iter__(self) -> Iterator[MicroBatch]:
        try:
            for step in self.steps:
                weight = step.weights[step.task]
                scale = self.ranks * self.per_step / weight if weight else 0.0
                for part, each in enumerate(step):
                    yield each._replace(scale=each.scale * scale, part=part, wait_s=0.0 if part else step.wait_s)
        finally:
            self.steps.close()


class MixedLoader(CombinedLoader):
    """A `CombinedLoader` with `mode="random"`: each step is one task's batch, the same task on every rank.

    It yields `(MicroBatch, batch_idx, 0)`. Under Lightning set `accumulate_grad_batches=loader.micro_batches`.
    Lockstep's own module uses `whole_steps=True`, and gets a `Step` in place of each `MicroBatch`.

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
        whole_steps: Yield each `Step` with all its micro-batches, an epoch at a time, for a module that accumulates
            by itself. Their number may then differ between steps and ranks, which the next two arguments need.
        micro_batch_cost: The most cost, such as tokens, on one device at once.
        pieces: Deal each batch into this many pieces, whatever the number of ranks.
        prepare: Is given each `Step` in the worker that has loaded it, to compute there what the step will need.
        steps_at_once: How many steps a worker loads and sends together. Each message takes time from training.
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
        whole_steps: bool = False,
        micro_batch_cost: int | None = None,
        pieces: int | None = None,
        prepare: Prepare | None = None,
        steps_at_once: int = 1,
        **options: Any,
    ) -> None:
        if mode != "random":
            raise InputError(f"MixedLoader has only mode='random'; use CombinedLoader for {mode!r}.")
        if (micro_batch_cost or pieces) and not whole_steps:
            raise InputError("MixedLoader: micro_batch_cost and pieces need whole_steps=True.")
        split = Split(*_place(rank, ranks), micro_batch_size, micro_batch_cost, pieces)
        feeds = {
            task: data if isinstance(data, Feed) else DatasetFeed(data, collate_fn) for task, data in datasets.items()
        }
        rows = {task: len(feed) for task, feed in feeds.items()}
        self.plan = Plan(rows, batch_size, probs=probs, policy=policy, seed=seed, steps=steps)
        self.micro_batches = 1 if whole_steps else _micro_batches_needed(self.plan, split)
        load = partial(
            load_steps,
            feeds,
            split=split,
            at_least=self.micro_batches,
            prepare=prepare,
            at_once=steps_at_once,
            **options,
        )
        length = self.plan.epoch_steps if whole_steps else len(self.plan)
        self._steps = _Steps(self.plan, load, first_step, length, steps_at_once)
        self._items = self._steps if whole_steps else _MicroBatches(self._steps, self.micro_batches, split.ranks)
        super().__init__(self._items, mode="min_size")

    @property
    def mode(self) -> str:
        return "random"

    def __len__(self) -> int:
        return int(min([len(self._items), *(self.limits or [])]))

    def close(self) -> None:
        """End the workers."""
        self._steps.close()


def _place(rank: int | None, ranks: int | None) -> tuple[int, int]:
    own_rank, own_ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return own_rank if rank is None else rank, own_ranks if ranks is None else ranks


def _micro_batches_needed(plan: Plan, split: Split) -> int:
    """Per rank, for the largest batch."""
    largest = max(min(plan.batch_size[task], plan.rows[task]) for task in plan.active)
    return math.ceil(largest / (split.ranks * (split.micro_batch_size or largest)))
