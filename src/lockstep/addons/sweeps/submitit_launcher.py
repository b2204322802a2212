"""Sweeps under Hydra's submitit launcher: in the process that submits, and in each job.

Every private name of submitit that Lockstep uses is in this file.
"""

import logging
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from lockstep.commands.train import JobFailed
from lockstep.config.resolvers import PACKAGE
from lockstep.distributed import signals
from lockstep.distributed.layout import slurm_job
from lockstep.distributed.processes import leave
from lockstep.errors import Exit, InputError
from lockstep.settings import Settings

log = logging.getLogger(__name__)


def prepare(hydra: DictConfig, samples: list[Settings]) -> None:
    """Give each job one rank per task, and its environment. A layout that contradicts the launcher is refused."""
    from submitit.core.logger import get_logger

    launcher = hydra.launcher
    is_local, tasks = launcher._target_.endswith("LocalLauncher"), launcher.tasks_per_node
    if not is_local or tasks > 1:
        for settings in samples:
            _check_layout(settings, launcher, is_local)
        if all(settings.trainer.devices == "auto" for settings in samples):
            hydra.overrides.task.append(f"trainer.devices={tasks}")
    # A checkout need not be installed, and the jobs have to import it.
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(PACKAGE.parent)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(path for path in paths if path))
    logs = launcher.submitit_folder.removesuffix("/%j")
    if is_local:
        _prepare_local(launcher)
        log.info(f"Starting the jobs at once. Their logs are in {logs}")
    elif not shutil.which("srun"):
        raise InputError("hydra/launcher=submitit_slurm needs SLURM, and there is no srun here. Try cluster=local.")
    else:
        if launcher.cpus_per_task:  # srun does not inherit this from sbatch in every release of SLURM
            os.environ["SRUN_CPUS_PER_TASK"] = str(launcher.cpus_per_task)
        log.info(f"Submitting the jobs. Their logs are in {logs}\nIf you stop this command, they go on until scancel.")
    get_logger().setLevel(logging.ERROR)


def _prepare_local(launcher: DictConfig) -> None:
    if launcher.nodes != 1:
        raise InputError("hydra.launcher.nodes: submitit_local has one node. Use submitit_slurm.")
    launcher.tasks_per_node = 1  # local tasks know nothing of each other, so one starts all ranks
    for key in ("cpus_per_task", "mem_gb"):
        if launcher.get(key):
            log.warning(f"hydra.launcher.{key} has no effect: submitit_local does not limit its jobs.")
    for number in signals.STOPS:
        signal.signal(number, _stop_local_jobs)


def _check_layout(settings: Settings, launcher: DictConfig, is_local: bool) -> None:
    if settings.strategy.name == "ddp_spawn" and not is_local:
        raise InputError("strategy=ddp_spawn starts its own ranks, and SLURM does that here. Use strategy=ddp.")
    trainer = settings.trainer
    devices = len(trainer.devices) if isinstance(trainer.devices, list) else trainer.devices
    for key, wanted, given in (("devices", devices, "tasks_per_node"), ("num_nodes", trainer.num_nodes, "nodes")):
        if wanted not in ("auto", launcher[given]):
            raise InputError(
                f"trainer.{key} is {wanted}, but hydra.launcher.{given} is {launcher[given]}. "
                f"Leave trainer.{key} out, and set hydra.launcher.{given}={wanted}."
            )


def _stop_local_jobs(number: int, _: Any) -> None:
    """Pass a signal on to the running jobs, which save, and then end. Their ids are their process ids."""
    from submitit import LocalJob

    running = []
    for pid in map(int, LocalJob.watcher._registered):
        with suppress(ChildProcessError):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                os.kill(pid, signal.SIGTERM)
                running.append(pid)
    for pid in running:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
    log.info("The jobs have stopped. Repeat the command to continue the sweep.")
    leave(128 + number)


class JobStopped(Exit):
    """Ends the sweep, in the process that submitted the job. A search would take any other error for a bad trial."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(code, reason)
        self.code = code
        self.add_note(f"{reason} Repeat the command to continue the sweep.")


class Requeue:
    """In a job. submitit's handler for its time-out signal requeues at once, so it waits until the job has saved."""

    def __init__(self) -> None:
        import submitit

        self.job = submitit.JobEnvironment()
        self.signal, self.timed_out = self.job._usr_sig(), False
        self.requeue: Any = signal.signal(self.signal, self._stop)
        if self.signal not in signals.STOPS:  # SLURM sends it to every process, loader workers included
            os.register_at_fork(after_in_child=lambda: signal.signal(self.signal, signal.SIG_IGN))

    def _stop(self, *_: Any) -> None:
        self.timed_out = True
        signal.raise_signal(signal.SIGTERM)  # which is passed on to the process that trains

    def after(self, job_return: JobReturn, number: int) -> None:
        """Requeue a job that was interrupted, or else tell the process that submitted it why it ended."""
        from submitit.core.utils import UncompletedJobError

        if job_return.status == JobStatus.COMPLETED:
            return
        try:
            job_return.return_value  # noqa: B018 (it raises what the job raised)
        except JobFailed as error:
            failure = error
        if self.job.cluster == "slurm" and _was_requeued():
            leave(failure.code)  # with no result, so that the sweep goes on waiting for this job
        reason = "was stopped by a signal"
        if self.timed_out:
            try:
                with signals.blocking_sigterm():
                    self.requeue(self.signal, None)  # it exits if it does requeue
            except UncompletedJobError:
                reason = "reached hydra.launcher.timeout_min, with no requeue left (max_num_timeout)"
        if failure.code - 128 in signals.STOPS:
            job_return.return_value = JobStopped(failure.code, f"Job {number} {reason}.")
        else:
            file = self.job.paths.stderr if self.job.paths.stderr.exists() else self.job.paths.stdout
            errors = re.findall(r"(?m)^(?:Error(?! executing)|Rank \d+ ).*", file.read_text(errors="replace"))
            failure.args = (f"{failure} {errors[-1].removeprefix('Error: ') if errors else ''}\nIts log is {file}",)


def _was_requeued() -> bool:
    """SIGTERM is the same for a job that was cancelled and one that was requeued. Only SLURM knows which."""
    job = subprocess.run(["scontrol", "show", "job", str(slurm_job())], capture_output=True, text=True).stdout
    found = re.search(r"Restarts=(\d+)", job)
    return bool(found and int(found[1]) > int(os.environ.get("SLURM_RESTART_COUNT", 0)))
