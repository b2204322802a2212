"""Run a function once on every rank, whoever starts the ranks."""

import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

from lockstep.distributed import elastic, signals
from lockstep.distributed.allocator import explaining_out_of_memory, reuse_freed_memory
from lockstep.distributed.layout import Layout, env_number, launched_size, restartable, under_srun
from lockstep.distributed.placement import find_layout
from lockstep.distributed.ports import published_port, reserved_port
from lockstep.distributed.processes import supervise
from lockstep.distributed.stall_timer import SLOW_START
from lockstep.errors import InputError
from lockstep.settings import Settings
from lockstep.terminal import QUIET, log, quiet_libraries, set_up_messages

JOIN_S = 900  # the least that the ranks wait for each other to start


def layout_of(settings: Settings) -> Layout:
    elastic.check_torchrun()
    from lockstep.distributed.gpus import usable_gpus

    # Asking starts CUDA's driver, which a run on the CPU must not, since it forks its ranks.
    return find_layout(settings, 0 if settings.trainer.accelerator in ("cpu", "mps") else usable_gpus())


def _forks(settings: Settings, layout: Layout) -> bool:
    """Forked ranks share this process's imports, which saves seconds. CUDA does not survive a fork."""
    return sys.platform == "linux" and layout.accelerator == "cpu" and settings.strategy.name != "ddp_spawn"


def launch(work: str, settings: Settings) -> int:
    """`work` is the import path of a function of `(settings, layout)`. Returns the exit code."""
    layout = layout_of(settings)
    if layout.local_rank is not None or layout.world_size == 1:
        return _rank(work, settings, layout)
    fork = _forks(settings, layout)
    if fork:
        pkgutil.resolve_name(work)  # import it once, for all ranks
    with nullcontext(layout.port) if layout.port else reserved_port() as port:
        layouts = [replace(layout, local_rank=local, port=port) for local in range(layout.devices)]
        return supervise([partial(_rank, work, settings, each) for each in layouts], fork, layout.rank)


def launch_apart(work: str, settings: Settings, quiet: bool = False) -> int:
    """Launch from a new process, so that this one can go on to launch more. `quiet` hides all messages but faults."""
    if launched_size() > 1:
        raise InputError(
            "This command starts several runs, each with its own ranks. Run it without srun or torchrun, "
            "or use slurm/array.sbatch."
        )
    fork = _forks(settings, layout_of(settings))
    if fork:
        pkgutil.resolve_name(work)
    return supervise([partial(_apart, work, settings, quiet)], fork)


def _apart(work: str, settings: Settings, quiet: bool) -> int:
    if quiet:
        os.environ[QUIET] = "1"
    set_up_messages(0)
    return launch(work, settings)


def _rank(work: str, settings: Settings, layout: Layout) -> int:
    set_up_messages(layout.rank)
    function = pkgutil.resolve_name(work)
    quiet_libraries()
    import torch

    signals.shield_workers()
    if not layout.cuda:
        reuse_freed_memory()
    with joined(settings, layout) as layout:
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(layout.cpus, torch.get_num_threads()))
        code = function(settings, layout)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return code or 0


@contextmanager
def joined(settings: Settings, layout: Layout) -> Iterator[Layout]:
    """Meet the other ranks in a process group. Yields `layout` with its `cpus` and its `card` filled in."""
    import torch
    import torch.distributed as dist

    from lockstep.distributed.gpus import card_of, weakest
    from lockstep.distributed.ranks import Ranks

    if layout.cuda:
        with explaining_out_of_memory():
            torch.cuda.set_device(layout.device)
        if settings.trainer.tf32:
            torch.set_float32_matmul_precision("high")
    if restartable() and settings.exact and settings.exact < layout.world_size:
        log.warning(f"exact={settings.exact} has work for only {settings.exact} of the {layout.world_size} ranks.")
    ranks = Ranks(layout.rank, layout.world_size)
    with ExitStack() as meeting:
        if (layout.world_size > 1 or settings.strategy.name == "deepspeed") and not dist.is_initialized():
            timeout_s = max(JOIN_S, settings.timeout_s * (SLOW_START if settings.model.compile else 2))
            if not layout.port:
                layout = replace(layout, port=meeting.enter_context(_free_port(settings, layout, timeout_s)))
            _start_process_group(settings, layout, timedelta(seconds=timeout_s))
        cpus = ranks.cpu_share()  # a collective, so all ranks have the port afterwards
    if under_srun():
        cpus = min(cpus, env_number("SLURM_CPUS_PER_TASK", default=cpus))
    card = weakest(ranks.all_gather(card_of(layout.device))) if layout.cuda else None
    with explaining_out_of_memory():
        yield replace(layout, cpus=cpus, card=card)
    ranks.all_reduce_max(0)  # leave together, so that no rank takes another's exit for a fault


def _start_process_group(settings: Settings, layout: Layout, timeout: timedelta) -> None:
    import torch.distributed as dist

    from lockstep.internals import set_default_nccl_timeout

    os.environ.update(layout.environment())
    set_default_nccl_timeout(timeout)
    backend = "nccl" if layout.cuda else "gloo"
    if restartable():
        store = elastic.meet(layout, settings.timeout_s)
        dist.init_process_group(backend, timeout=timeout, store=store, rank=layout.rank, world_size=layout.world_size)
    else:
        dist.init_process_group(backend, timeout=timeout)


def _free_port(settings: Settings, layout: Layout, timeout_s: float) -> AbstractContextManager[int]:
    """For a process on its own, or for the ranks that srun started."""
    if layout.world_size == 1:
        return reserved_port()
    if settings.run_dir and layout.rank == 0:
        with suppress(OSError):  # claiming the folder reports this later
            settings.run_dir.mkdir(parents=True, exist_ok=True)
    folders = [folder for folder in (settings.run_dir, Path.cwd(), settings.data.cache_dir) if folder]
    return published_port(layout.rank, folders, timeout_s)
