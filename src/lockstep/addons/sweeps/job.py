"""One job of a sweep, in the process that Hydra's launcher gives it: this one, or a task of submitit."""

import re
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from lockstep.config.composing import as_yaml
from lockstep.config.hydra_internals import ConfigLoaderImpl
from lockstep.config.verbatim import literal
from lockstep.distributed import signals
from lockstep.distributed.launch import launch_apart
from lockstep.distributed.processes import exit_code
from lockstep.settings import Settings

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


def job_settings(config: DictConfig) -> Settings:
    return Settings.model_validate(OmegaConf.to_container(config, resolve=True))


def run_job(config: DictConfig) -> Outcome:
    """Hydra's task function, for every launcher but submitit's."""
    settings = job_settings(config)
    return Outcome(exit_code(lambda: launch_apart(TRAIN, settings)))
