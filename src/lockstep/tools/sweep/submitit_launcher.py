"""What the submitting process does around Hydra's submitit launcher. With other launchers these do nothing."""

import logging
import os
import re
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from omegaconf import DictConfig

from lockstep.config.resolvers import PACKAGE
from lockstep.distributed import signals
from lockstep.errors import Exit, InputError, LockstepError
from lockstep.settings import Settings

log = logging.getLogger(__name__)


def fitted(settings: Settings, launcher: DictConfig) -> Settings:
    """`settings` with one rank per task. A layout that contradicts the launcher is refused before jobs queue."""
    if "submitit" not in launcher._target_:
        return settings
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
def submitting(hydra: DictConfig) -> Iterator[None]:
    """Prepare the jobs' environment, and turn submitit's errors into short ones."""
    launcher = hydra.launcher
    if "submitit" not in launcher._target_:
        yield
        return
    from submitit.core.utils import UncompletedJobError

    # A checkout need not be installed, and the jobs have to import it.
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(PACKAGE.parent)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    logs = launcher.submitit_folder.removesuffix("/%j")
    if _is_local(launcher):
        for key in filter(launcher.get, ("cpus_per_task", "mem_gb")):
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
