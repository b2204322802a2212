"""Every private name of Hydra and OmegaConf that Lockstep uses. Check this file when you upgrade them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.core_plugins import file_config_source
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobRuntime, JobStatus
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from hydra.version import VersionBase, setbase
from omegaconf import DictConfig
from omegaconf.basecontainer import BaseContainer

from lockstep.config.verbatim import read_config

__all__ = ["BasicSweeper", "Callbacks", "ConfigLoaderImpl", "get_overrides_dirname"]  # for sweeps


def is_basic(plugin: DictConfig) -> bool:
    """Whether a launcher or sweeper is Hydra's default one."""
    return str(plugin.get("_target_")).startswith("hydra._internal.core_plugins.")


def finished_job(score: float) -> JobReturn:
    """What a sweeper expects from its launcher."""
    return JobReturn(status=JobStatus.COMPLETED, _return_value=score)


class FileConfigSource(file_config_source.FileConfigSource):
    """Takes the place of Hydra's reader of files. Hydra accepts that only from a class with the same name."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        if not file.is_file():
            raise ConfigLoadError(f"Config not found : {file}")
        config, package = read_config(file, group=config_path.partition("/")[0])
        return ConfigResult(self.provider, f"file://{self.path}", config, {"package": package})


@contextmanager
def own_hydra(folders: list[Path]) -> Iterator[None]:
    """Initialise Hydra on `folders`, the first of which wins. Afterwards put back its state and OmegaConf's resolvers.

    So Lockstep works inside a program that is a Hydra app itself.
    The caller's structured configs are hidden meanwhile, as Hydra would apply one named `train` to our file.
    """
    Plugins.instance()  # plugins store their configs once, on import, so that must happen outside the copy
    instances, resolvers = Singleton._instances, BaseContainer._resolvers
    store = copy.copy(ConfigStore.instance())
    store.repo = {name: node for name, node in store.repo.items() if name.startswith(("hydra", "_dummy"))}
    sources = copy.copy(SourcesRegistry.instance())
    sources.types = sources.types | {"file": FileConfigSource}
    kept = {kind: each for kind, each in instances.items() if kind not in (GlobalHydra, JobRuntime, VersionBase)}
    Singleton._instances = kept | {ConfigStore: store, SourcesRegistry: sources}  # type: ignore[assignment]
    BaseContainer._resolvers = dict(resolvers)
    try:
        setbase("1.3")
        search_path = create_config_search_path(f"file://{folders[0]}")
        for folder in folders[1:]:
            search_path.append("main", f"file://{folder}", anchor=SearchPathQuery(provider="main"))
        Hydra.create_main_hydra2("train", search_path)
        yield
    finally:
        Singleton._instances, BaseContainer._resolvers = instances, resolvers
