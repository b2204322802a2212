"""This process among its peers: its device, its share of the CPUs, and talk between ranks on the host."""

import os
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lockstep.distributed.layout import Layout, under_srun
from lockstep.errors import LockstepError

T = TypeVar("T")

JOIN_S = 900
PATIENCE = timedelta(days=1)  # for a peer that downloads or tokenises; in training the watchdog rules


class Ranks:
    """`Ranks()` is a process on its own. Joining is needed for more, and for DeepSpeed."""

    def __init__(self, layout: Layout | None = None) -> None:
        self.layout = layout or Layout(cuda=False, devices=1)
        self.rank, self.world_size = self.layout.rank, self.layout.world_size
        gpus = self.layout.gpus
        self.device = torch.device("cuda", gpus[self.layout.local_rank or 0]) if gpus else torch.device("cpu")
        self._group: Any = None
        self.cpus = self._cpu_share()
        if gpus:
            torch.cuda.set_device(self.device)

    def join(self, timeout_s: float) -> None:
        os.environ.update(self.layout.environment())
        backend = "nccl" if self.layout.cuda else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=max(JOIN_S, timeout_s)))
        self._group = dist.new_group(backend="gloo", timeout=PATIENCE)
        self.cpus = self._cpu_share()

    def disband(self) -> None:
        """Leave together, so that no rank takes another's exit for a fault."""
        if self._group is not None:
            self.all_reduce_max(0)
            dist.destroy_process_group()

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.rank == 0 else []
        dist.gather_object(value, values or None, group=self._group)
        return values

    def all_reduce_max(self, number: int) -> int:
        if self.world_size == 1:
            return number
        tensor = torch.tensor(number)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return int(tensor)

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
        if failure := next(filter(None, self.all_gather(failure)), None):
            failure.on_all_ranks = True
            raise failure
        return result

    def _cpu_share(self) -> int:
        """The CPUs that this rank has to itself, after affinity, a container's quota and its neighbours."""
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        host = socket.gethostname()
        everyone = [(host, mine)] if self._group is None else self.all_gather((host, mine))
        neighbours = [cpus for name, cpus in everyone if name == host]
        users = Counter(cpu for cpus in neighbours for cpu in cpus)
        share = sum(1 / users[cpu] for cpu in mine)
        with suppress(OSError, ValueError):
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            share = min(share, int(quota) / int(period) / len(neighbours))
        if under_srun():
            share = min(share, int(os.environ.get("SLURM_CPUS_PER_TASK", len(mine))))
        return max(1, int(share + 1e-6))
