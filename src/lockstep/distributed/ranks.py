"""Collectives that never wait for a GPU. Those on Python values run on the host."""

import atexit
import os
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lockstep.errors import LockstepError

T = TypeVar("T")

HOST_TIMEOUT = timedelta(days=1)  # a peer may be downloading or tokenising; in training the watchdog ends a stall

_host_groups: dict[Any, Any] = {}  # for the default group, if it has needed one


def _host_group() -> Any:
    if dist.group.WORLD not in _host_groups:
        _host_groups.clear()
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    return _host_groups[dist.group.WORLD]


@atexit.register
def _close_host_group() -> None:
    """Wait for the group's threads, which dropping the last reference to it does.

    One of them frees a collective's tensors after the call has returned. If Python is shutting down by then, the
    process aborts, and a job that has done all its work fails.
    """
    if _host_groups and dist.group.WORLD in _host_groups:
        dist.destroy_process_group(_host_groups[dist.group.WORLD])
    _host_groups.clear()


@dataclass(frozen=True)
class Ranks:
    """This process and its peers. `Ranks()` is a process on its own. All ranks must call each method."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def of(cls, trainer: Any) -> "Ranks":
        """The ranks of a Lightning `Trainer`."""
        return cls(trainer.global_rank, trainer.world_size) if dist.is_initialized() else cls()

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=_host_group())
        return values

    def all_gather_rows(self, rows: torch.Tensor, most: int) -> torch.Tensor:
        """Every rank's `rows`, end to end, each padded to `most`. They stay on their device, as with NCCL on GPUs."""
        if self.world_size == 1:
            return rows
        everyones = rows.new_empty(self.world_size, most, *rows.shape[1:])
        dist.all_gather(list(everyones), torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])]))
        return everyones.flatten(0, 1)

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.rank == 0 else []
        dist.gather_object(value, values or None, group=_host_group())
        return values

    def all_reduce_max(self, number: int) -> int:
        """The highest of the ranks' numbers."""
        if self.world_size == 1:
            return number
        tensor = torch.tensor(number)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group())
        return int(tensor)

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add the other ranks' tensors to this one, which is on the CPU. Returns it."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=_host_group())
        return tensor

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work`, and all ranks get its result or its error."""
        return self.all_gather(self.on_every_rank(work if self.rank == 0 else lambda: None))[0]

    def rank_zero_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work` and fills the caches, and then the others do."""
        first = self.on_every_rank(work if self.rank == 0 else lambda: None)
        later = self.on_every_rank(work if self.rank else lambda: None)
        return later if self.rank else first

    def on_every_rank(self, work: Callable[[], Any]) -> Any:
        """Every rank does `work` and keeps its own result. An error on one is raised on all."""
        result, failure = None, None
        try:
            result = work()
        except LockstepError as error:
            failure = error if self.rank == 0 else type(error)(f"On rank {self.rank}: {error}")
        for each in self.all_gather(failure):
            if each is not None:
                each.on_all_ranks = True
                raise each
        return result

    def cpu_share(self) -> int:
        """The CPUs that this rank has to itself, after affinity, a container's quota and its neighbours."""
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        host = socket.gethostname()
        neighbours = [cpus for name, cpus in self.all_gather((host, mine)) if name == host]
        users = Counter(cpu for cpus in neighbours for cpu in cpus)
        share = sum(1 / users[cpu] for cpu in mine)
        with suppress(OSError, ValueError):
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            share = min(share, int(quota) / int(period) / len(neighbours))
        return max(1, int(share + 1e-6))
