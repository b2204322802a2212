"""Hydra's own keys, under `hydra.`: which of them take effect, and what is said about the others."""

import logging
import os
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lockstep.config.arguments import REMOVE, Arguments
from lockstep.config.hydra_internals import is_basic
from lockstep.config.verbatim import escaped
from lockstep.errors import InputError, suggest

log = logging.getLogger(__name__)

PARAMS = "hydra.sweeper.params."
DEFAULT_FOLDERS = ("outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}")

# Keys by how they start, with dots for slashes.
FOR_SWEEPS = ("hydra.launcher", "hydra.sweep", "hydra.callbacks", "hydra.job.env_set", "hydra.job.config")
LOGGING = ("hydra.job_logging", "hydra.hydra_logging")
OFF_ONLY = {
    "hydra.job.chdir": "relative paths always start from the folder of the command.",
    "hydra.verbose": "Lockstep sets up its own messages and train.log.",
}
FOR_ALL = ("hydra.mode", "hydra.searchpath", "hydra.run.dir", "hydra.job.name", "hydra.output_subdir", *OFF_ONLY)


def is_sweep(config: DictConfig, arguments: Arguments) -> bool:
    return arguments.multirun or config.hydra.mode == RunMode.MULTIRUN


def apply(config: DictConfig, key: str, value: Any) -> None:
    """Set or remove one typed key. An entry of `hydra.sweeper.params` is itself a dotted key."""
    if key.startswith(PARAMS):
        parent, leaf = PARAMS[:-1], key.removeprefix(PARAMS)
        config.hydra.sweeper.params = config.hydra.sweeper.get("params") or {}
    else:
        parent, _, leaf = key.rpartition(".")
    node = OmegaConf.select(config, parent)
    if not isinstance(node, DictConfig):
        if not key.startswith(("hydra.callbacks.", *LOGGING)):
            raise InputError(f"{key} is not a setting. {_plugin_hint(key)}")
    elif leaf not in node.keys() and (value is REMOVE or OmegaConf.get_type(node) is not dict):  # noqa: SIM118
        raise InputError(f"{key} is not a setting. {_plugin_hint(key) if is_basic(node) else suggest(leaf, node)}")
    if value is REMOVE:
        node.pop(leaf)
    elif key.startswith(PARAMS):
        node[leaf] = value
    else:
        OmegaConf.update(config, key, value, force_add=True)


def check(config: DictConfig, arguments: Arguments) -> None:
    """Refuse the keys that would have no effect, and take `run_dir` from Hydra's folders if a file sets them."""
    sweep = is_sweep(config, arguments)
    if sweep and arguments.command not in ("train", "doctor"):
        for key in ("cluster", "hparams_search", "hydra.mode"):
            if arguments.value(key):
                raise InputError(f"{key}: only the command `train` runs sweeps and submits jobs.")
        log.warning("hydra.mode has no effect: only the command `train` runs sweeps and submits jobs.")
        sweep = False
    for key, reason in OFF_ONLY.items():
        if OmegaConf.select(config, key):
            raise InputError(f"{key} is not available: {reason}")
    if config.hydra.output_subdir not in (None, ".hydra") or arguments.value("hydra.output_subdir"):
        raise InputError("hydra.output_subdir is not available: the settings go to config.yaml in the run's folder.")
    for key, value in arguments.changes():
        _check_typed(key, value, sweep)
    if not sweep and arguments.command == "train":
        _warn_of_sweep_keys(config.hydra)
    _adopt_folder(config, "sweep" if sweep else "run")


def _check_typed(typed: str, value: Any, sweep: bool) -> None:
    key = typed.replace("/", ".")
    if not key.startswith("hydra.") or key.startswith(FOR_ALL):
        return
    if key.startswith(LOGGING):
        log.warning(f"{typed} has no effect: Lockstep sets up its own messages and train.log.")
    elif not key.startswith(FOR_SWEEPS):
        raise InputError(f"{typed} is not available: it would have no effect here.")
    elif not sweep and value != "basic":
        raise InputError(f"{typed} takes effect only in a sweep. Add -m to the command `train`.")


def _warn_of_sweep_keys(hydra: DictConfig) -> None:
    """A config file may serve both sweeps and single runs, so its keys are not refused."""
    keys = {
        "launcher": not is_basic(hydra.launcher),
        "sweeper": not is_basic(hydra.sweeper) or hydra.sweeper.params,
        "callbacks": hydra.callbacks,
        "job.env_set": hydra.job.env_set,
    }
    for key, is_set in keys.items():
        if is_set:
            log.warning(f"hydra.{key} takes effect only in a sweep, with -m.")


def _adopt_folder(config: DictConfig, section: str) -> None:
    written: Any = OmegaConf.to_container(config.hydra[section])
    if config.get("run_dir") is not None or written["dir"] in DEFAULT_FOLDERS:
        return
    if "${now:" in written["dir"] and section == "run" and "SLURM_JOB_ID" in os.environ:
        log.warning("hydra.run.dir is not used: a folder named by the time would differ by rank and on a requeue.")
    else:
        config.run_dir = escaped(config.hydra[section].dir)


def _plugin_hint(key: str) -> str:
    if key.startswith("hydra.launcher"):
        return "Choose its launcher first, as with hydra/launcher=submitit_slurm."
    if key.startswith("hydra.sweeper"):
        return "Choose its sweeper first, as with hydra/sweeper=optuna."
    return "The manual's page on sweeps lists the keys under hydra."
