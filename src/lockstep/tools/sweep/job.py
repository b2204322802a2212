"""One job of a sweep, in the process that Hydra's launcher gives it: this one, or a task of submitit."""

import os
import re
import signal
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from lockstep.config.arguments import literal
from lockstep.config.composing import as_yaml
from lockstep.distributed import signals
from lockstep.distributed.launch import launch, launch_apart
from lockstep.distributed.layout import launched_rank, slurm_job
from lockstep.distributed.processes import exit_code, leave, supervise
from lockstep.settings import Settings
from lockstep.terminal import set_up_messages

TRAIN = "lockstep.training:train"


@dataclass(frozen=True)
class Outcome:
    """How a job ended: its exit code, the file with its errors if they did not go to the terminal, and a note."""

    code: int
    log: Path | None = None
    note: str = ""

    @property
    def stopped(self) -> bool:
        return self.code - 128 in signals.STOPS

    def description(self) -> str:
        if self.stopped:
            return f"{self.note or 'was stopped by a signal'}. Repeat the command to continue the sweep."
        if not (self.log and self.log.is_file()):
            return f"failed with exit code {self.code}."
        errors = re.findall(r"(?m)^(?:Error|Rank \d+ ).*", self.log.read_text(errors="replace"))
        return f"failed with exit code {self.code}. {errors[-1] if errors else ''}\nIts log is {self.log}"


class JobLoader(ConfigLoaderImpl):
    """Gives the launcher a job's config. The settings travel with the job, so later edits to files do not reach it."""

    @staticmethod
    def overrides_for(settings: Settings) -> list[str]:
        return [as_yaml(settings.model_dump(mode="json"))]

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = OmegaConf.create(sweep_overrides[0])
        assert isinstance(config, DictConfig)
        config.hydra = master_config.hydra
        config.hydra.sweep.subdir = literal(config.run_dir)  # it is absolute, so Hydra does not add it to sweep.dir
        return config


def run_job(config: DictConfig) -> Outcome:
    """Hydra's task function."""
    settings = Settings.model_validate(OmegaConf.to_container(config, resolve=True))
    if "submitit" in HydraConfig.get().launcher._target_:
        return _run_under_submitit(settings)
    return Outcome(exit_code(lambda: launch_apart(TRAIN, settings)))


def _run_under_submitit(settings: Settings) -> Outcome:
    """Train in a child process, so that this one can report a crash, and requeue the job once the child has saved.

    submitit's handler for its time-out signal requeues at once, so it is put off until the child has ended.
    """
    import submitit

    job = submitit.JobEnvironment()
    if job.cluster == "local" and job.global_rank:
        return Outcome(0)  # local tasks know nothing of each other, so the first one starts all ranks
    time_out, timed_out = job._usr_sig(), []

    def stop(*_: Any) -> None:
        timed_out.append(True)
        signal.raise_signal(signal.SIGTERM)  # which `supervise` passes on to the child

    set_up_messages(launched_rank())
    requeue: Any = signal.signal(time_out, stop)
    code = supervise([partial(_train, settings, time_out)], fork=True, first_rank=launched_rank())
    log = job.paths.stderr if job.paths.stderr.exists() else job.paths.stdout
    if code and job.cluster == "slurm" and _was_requeued():
        leave(code)  # with no result, so that the sweep goes on waiting for this job
    if code and timed_out:
        try:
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
