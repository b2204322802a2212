"""Use Hydra inside a program that may be a Hydra app itself."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf.basecontainer import BaseContainer

from lockstep.config.resolvers import register_resolvers
from lockstep.config.yaml_files import FileConfigSource


@contextmanager
def own_hydra(folder: Path) -> Iterator[None]:
    """Initialise Hydra on `folder`, and afterwards put back its global state and OmegaConf's resolvers.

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
        register_resolvers()
        with warnings.catch_warnings(action="ignore"):
            hydra.initialize_config_dir(str(folder), job_name="train", version_base="1.3")
        yield
    finally:
        Singleton._instances, BaseContainer._resolvers = instances, resolvers
