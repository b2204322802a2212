"""Run a function once on every rank, whoever starts the ranks."""

import os
import pkgutil
import socket
import sys
from dataclasses import replace
from functools import partial

from lockstep.distributed import signals
from lockstep.distributed.allocator import reuse_freed_memory
from lockstep.distributed.layout import Layout, find_layout, launched_size
from lockstep.distributed.processes import supervise
from lockstep.distributed.watchdog import SLOW_START
from lockstep.errors import InputError
from lockstep.report.terminal import QUIET, quiet_libraries, set_up_messages
from lockstep.settings import Settings


def layout_of(settings: Settings) -> Layout:
    import torch

    return find_layout(settings, torch.cuda.device_count())


def _forks(settings: Settings, layout: Layout) -> bool:
    """Forked ranks share this process's imports, which saves seconds. CUDA does not survive a fork."""
    return sys.platform == "linux" and not layout.cuda and settings.strategy.name != "ddp_spawn"


def launch(work: str, settings: Settings) -> int:
    """`work` is the import path of a function of `(settings, ranks)`. Returns the exit code."""
    layout = layout_of(settings)
    if layout.port is None:
        with socket.socket() as probe:
            probe.bind((layout.address, 0))
            layout = replace(layout, port=probe.getsockname()[1])
    if layout.local_rank is not None or layout.world_size == 1:
        return _rank(work, settings, layout)
    if fork := _forks(settings, layout):
        pkgutil.resolve_name(work)
    ranks = [partial(_rank, work, settings, replace(layout, local_rank=local)) for local in range(layout.devices)]
    return supervise(ranks, fork, layout.rank)


def launch_apart(work: str, settings: Settings, quiet: bool = False) -> int:
    """Launch from a new process, so that this one can go on to launch more. `quiet` hides all messages but faults."""
    if launched_size() > 1:
        raise InputError(
            "This command starts several runs, each with its own ranks. Run it without srun or torchrun, "
            "or use slurm/array.sbatch."
        )
    if fork := _forks(settings, layout_of(settings)):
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

    from lockstep.distributed.ranks import Ranks

    signals.shield_workers()
    ranks = Ranks(layout)
    if ranks.world_size > 1 or settings.strategy.name == "deepspeed":
        ranks.join(settings.timeout_s * (SLOW_START if settings.model.compile else 2))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(ranks.cpus, torch.get_num_threads()))
    if not layout.cuda:
        reuse_freed_memory()
    code = function(settings, ranks)
    ranks.disband()
    return code or 0
