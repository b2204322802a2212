"""Set Hydra up for Lockstep's config files. `@hydra.main` composes them for `train`, and `composed` for all else."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase, getbase
from omegaconf import DictConfig, OmegaConf

from lockstep import registry
from lockstep.config.arguments import Arguments, stored
from lockstep.config.resolvers import CONF, FOLDERS, escaped, register_resolvers
from lockstep.errors import InputError, LockstepError, suggest

FULL_ERRORS = os.environ.get("HYDRA_FULL_ERROR") == "1"  # as the user set it
PLUGINS = {
    "hydra/launcher/submitit_slurm": "hydra-submitit-launcher",
    "hydra/launcher/submitit_local": "hydra-submitit-launcher",
    "hydra/sweeper/optuna": "hydra-optuna-sweeper",
}


class SearchPath(SearchPathPlugin):
    """The folder of `--config-dir`, whose files win over the shipped ones, and the add-ons' folders."""

    arguments: Arguments | None = None  # while Lockstep composes

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.arguments and self.arguments.config_dir:
            search_path.prepend("command-line", f"file://{self.arguments.config_dir.absolute()}")
        for folder in registry.subfolders("conf") if self.arguments else ():
            search_path.append("add-on", f"file://{folder}")


@contextmanager
def hydra_for(arguments: Arguments) -> Iterator[None]:
    """Hydra finds our folders and resolvers in this context, and its errors and its plugins' become short ones."""
    Plugins.instance().register(SearchPath)
    register_resolvers(arguments.words)
    SearchPath.arguments = arguments
    try:
        yield
    except (LockstepError, BrokenPipeError):
        raise
    except Exception as error:
        if FULL_ERRORS:
            raise
        raise InputError(_shortened(error)) from None
    finally:
        SearchPath.arguments = None


def _shortened(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and "/" in str(error.missing_cfg_file):
        if package := PLUGINS.get(str(error.missing_cfg_file)):
            return f"{error.missing_cfg_file} needs a plugin. Run: pip install {package}"
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        shipped = sorted(file.stem for folder in FOLDERS for file in (folder / group).glob("*.yaml"))
        if options := error.options or shipped:
            hint = " For a hub name or a folder, use model.encoder=." if group == "model" else ""
            return f"{group}={option} is unknown. {suggest(option, options)}{hint}{registry.note_on_missing()}"
    parts = [str(each).split("\n\n")[0] for each in (error, error.__cause__) if each]
    return " ".join(" ".join(dict.fromkeys(parts)).split())[:600]


@contextmanager
def composed(arguments: Arguments, base: Mapping[str, Any] | None = None) -> Iterator[DictConfig]:
    """The config, with its `hydra` section. `base` replaces the task files, and lies under the typed values.

    The caller may be a Hydra app itself. Its Hydra and its stored configs are put aside meanwhile.
    """
    with hydra_for(arguments):
        store, outer, version = ConfigStore.instance(), GlobalHydra.instance().hydra, getbase()
        configs = store.repo
        store.repo = {name: node for name, node in configs.items() if name.startswith(("hydra", "_"))}
        GlobalHydra.instance().clear()
        try:
            overrides = arguments.overrides()
            if base is not None:
                overrides = [stored(escaped(base)), *overrides, "task=[]"]
            with hydra.initialize_config_dir(str(CONF), JobRuntime().get("name"), version_base="1.3"):
                yield hydra.compose(arguments.config_name, overrides, return_hydra_config=True)
        finally:
            store.repo, GlobalHydra.instance().hydra = configs, outer
            VersionBase.instance().version_base = version


def as_yaml(tree: Mapping[str, Any]) -> str:
    """The text of a config file that gives `tree` again."""
    return OmegaConf.to_yaml(escaped(tree))
