"""Sweeps under Hydra's submitit launcher: in the process that submits, and in each job.

Every private name of submitit that Lockstep uses is in this file.
"""

import logging
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from omegaconf import DictConfig

from lockstep.addons.sweeps.job import TRAIN, Outcome, job_settings
from lockstep.config.folders import PACKAGE
from lockstep.distributed import signals
from lockstep.distributed.launch import launch
from lockstep.distributed.layout import launched_rank, slurm_job
from lockstep.distributed.processes import leave, supervise
from lockstep.errors import Exit, InputError, LockstepError
from lockstep.settings import Settings
from lockstep.terminal import set_up_messages

log = logging.getLogger(__name__)


def fitted(settings: Settings, launcher: DictConfig) -> Settings:
    """`settings` with one rank per task. A layout that contradicts the launcher is refused before jobs queue."""
    trainer, tasks = settings.trainer, launcher.tasks_per_node
    devices = len(trainer.devices) if isinstance(trainer.devices, list) else trainer.devices
    if _is_local(launcher):
        if launcher.nodes != 1:
            raise InputError("hydra.launcher.nodes: submitit_local has one node. Use submitit_slurm.")
        if tasks == 1:  # that task starts the ranks, as on any one machine
            return settings
    elif settings.strategy.name == "ddp_spawn":
        raise InputError("strategy=ddp_spawn starts its own ranks, and SLURM does that here. Use strategy=ddp.")
    for key, wanted, given in (("devices", devices, "tasks_per_node"), ("num_nodes", trainer.num_nodes, "nodes")):
        if wanted not in ("auto", launcher[given]):
            raise InputError(
                f"trainer.{key} is {wanted}, but hydra.launcher.{given} is {launcher[given]}. "
                f"Leave trainer.{key} out, and set hydra.launcher.{given}={wanted}."
            )
    return settings.changed(trainer={"devices": tasks}) if devices == "auto" else settings


@contextmanager
def submitting(launcher: DictConfig) -> Iterator[None]:
    """Prepare the jobs' environment, and turn submitit's errors into short ones."""
    from submitit.core.utils import UncompletedJobError

    # A checkout need not be installed, and the jobs have to import it.
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(PACKAGE.parent)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(path for path in paths if path))
    logs = launcher.submitit_folder.removesuffix("/%j")
    if _is_local(launcher):
        for key in ("cpus_per_task", "mem_gb"):
            if launcher.get(key):
                log.warning(f"hydra.launcher.{key} has no effect: submitit_local does not limit its jobs.")
        log.info(f"Starting the jobs at once. Their logs are in {logs}")
    elif not shutil.which("srun"):
        raise InputError("hydra/launcher=submitit_slurm needs SLURM, and there is no srun here. Try cluster=local.")
    else:
        if launcher.cpus_per_task:  # srun does not inherit this from sbatch in every release of SLURM
            os.environ["SRUN_CPUS_PER_TASK"] = str(launcher.cpus_per_task)
        log.info(f"Submitting the jobs. Their logs are in {logs}\nIf you stop this command, they go on until scancel.")
    logging.getLogger("submitit").setLevel(logging.ERROR)
    try:
        with signals.forwarded(_local_jobs, signal.SIGTERM) if _is_local(launcher) else nullcontext():
            yield
    except UncompletedJobError as error:
        if not signals.received():
            # Its message is what sbatch said, or a sentence that is followed by a traceback or by a whole log.
            reason = re.split(r"-{20}|(?:No e|E)rror stream", str(error))[0].removesuffix(" with trace:\n")
            raise LockstepError(f"submitit: {' '.join(reason.split())[:600]}\nAny logs are in {logs}") from None
    if signals.received():
        log.info("The jobs have stopped. Repeat the command to continue the sweep.")
        raise Exit(128 + signals.received())


def _is_local(launcher: DictConfig) -> bool:
    return launcher._target_.endswith("LocalLauncher")


def _local_jobs() -> list[int]:
    """The process ids of the jobs that are running. submitit uses them as the jobs' ids."""
    from submitit import LocalJob

    running = []
    for pid in map(int, LocalJob.watcher._registered):
        with suppress(ChildProcessError):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                running.append(pid)
    return running


def run_job(config: DictConfig) -> Outcome:
    """Hydra's task function, in a task of submitit.

    It trains in a child process, so that this one can report a crash, and requeue the job once the child has saved.
    submitit's handler for its time-out signal requeues at once, so it is put off until the child has ended.
    """
    import submitit

    settings = job_settings(config)
    job = submitit.JobEnvironment()
    if job.cluster == "local" and job.global_rank:
        return Outcome(0)  # local tasks know nothing of each other, so the first one starts all ranks
    time_out = job._usr_sig()
    timed_out = False

    def stop(*_: Any) -> None:
        nonlocal timed_out
        timed_out = True
        signal.raise_signal(signal.SIGTERM)  # which `supervise` passes on to the child

    set_up_messages(launched_rank())
    requeue: Any = signal.signal(time_out, stop)
    code = supervise([partial(_train, settings, time_out)], fork=True, first_rank=launched_rank())
    log = job.paths.stderr if job.paths.stderr.exists() else job.paths.stdout
    if code and job.cluster == "slurm" and _was_requeued():
        leave(code)  # with no result, so that the sweep goes on waiting for this job
    if code and timed_out:
        try:
            with signals.blocking_sigterm():
                requeue(time_out, None)  # it exits if it does requeue
        except submitit.core.utils.UncompletedJobError:
            return Outcome(code, log, "reached hydra.launcher.timeout_min, with no requeue left (max_num_timeout)")
    return Outcome(code, log)


def _train(settings: Settings, time_out: int) -> int:
    if time_out not in signals.STOPS:
        signal.signal(time_out, signal.SIG_IGN)  # SLURM sends it to every process, loader workers included
    return launch(TRAIN, settings)


def _was_requeued() -> bool:
    """SIGTERM is the same for a job that was cancelled and one that was requeued. Only SLURM knows which."""
    job = subprocess.run(["scontrol", "show", "job", str(slurm_job())], capture_output=True, text=True).stdout
    found = re.search(r"Restarts=(\d+)", job)
    return bool(found and int(found[1]) > int(os.environ.get("SLURM_RESTART_COUNT", 0)))
