"""From the command line and `conf/` to one plain tree of settings."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lockstep.config import hydra_keys
from lockstep.config.arguments import REMOVE, Arguments, escaped
from lockstep.config.folders import CONF, GROUPS, ConfigFolder, refuse_missing_plugin
from lockstep.config.isolation import own_hydra
from lockstep.config.verbatim import split_key
from lockstep.errors import InputError, suggest

__all__ = ["CONF", "GROUPS", "as_yaml", "compose", "composed", "tree_of"]

log = logging.getLogger(__name__)


def compose(arguments: Arguments, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`base`, if given, replaces the chosen tasks and lies between the files and the typed values."""
    with composed(arguments, base) as config:
        return tree_of(config, arguments)


@contextmanager
def composed(arguments: Arguments, base: Mapping[str, Any] | None = None) -> Iterator[DictConfig]:
    """The files and the typed values as one config, with its `hydra` section. `${…}` resolves only in this context."""
    changes = arguments.changes()
    choices = {key: None if value is REMOVE else value for key, value in changes if _is_choice(key, value)}
    values = [(key, value) for key, value in changes if not _is_choice(key, value)]
    if "." in str(choices.get("mixing")):  # an import path
        values.append(("mixing.policy", choices.pop("mixing")))
    if "mixing.policy" in dict(values):
        choices.setdefault("mixing", "custom")
    try:
        with tempfile.TemporaryDirectory() as folder, own_hydra(Path(folder)):
            with warnings.catch_warnings(action="ignore"):
                config = ConfigFolder(Path(folder), arguments).compose(choices)
            OmegaConf.set_struct(config, False)
            if base is not None:
                config.tasks = {}
                config.merge_with(escaped(base))
            _apply(config, values)
            hydra_keys.check(config, arguments)
            yield config
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        if isinstance(error, MissingConfigException):
            refuse_missing_plugin(str(error.missing_cfg_file))
        reason = " ".join((str(error) or str(error.__cause__)).split("\n\n")[0].split())
        raise InputError(f"The settings cannot be read: {reason[:400]}") from None


def tree_of(config: DictConfig, arguments: Arguments) -> dict[str, Any]:
    """The settings in plain containers, resolved and without the `hydra` section."""
    settings = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    tree: Any = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
    tasks = tree["tasks"].values() if isinstance(tree["tasks"], dict) else []
    chosen = arguments.value("mixing") or tree["mixing"]["policy"] != "temperature"
    if chosen and tasks and all(isinstance(task, dict) and task.get("prob") is not None for task in tasks):
        log.warning("every task gives its prob, so the choice of mixing has no effect.")
    return tree


def as_yaml(tree: Mapping[str, Any]) -> str:
    """The text of a config file that gives `tree` again."""
    return OmegaConf.to_yaml(escaped(tree))


def _is_choice(key: str, value: Any) -> bool:
    return (key in GROUPS or key.startswith("hydra/")) and not isinstance(value, dict)


def _apply(config: DictConfig, values: list[tuple[str, Any]]) -> None:
    """No key needs a `+`. Wrong ones are caught afterwards, when the tree is checked."""
    known = list(config.tasks) if isinstance(config.tasks, DictConfig) else []
    defined = dict(values)
    for key, value in values:
        section, name, *rest = [*split_key(key), "", ""]
        if section == "tasks" and rest[0] and name not in known and f"tasks.{name}.kind" not in defined:
            raise InputError(f"{key}: there is no task {name!r}. {suggest(name, known)}")
        if section == "hydra":
            hydra_keys.apply(config, key, value)
        elif value is REMOVE:
            parent, _, leaf = key.rpartition(".")
            if leaf not in (node := OmegaConf.select(config, parent, default={})):
                raise InputError(f"~{key}: there is no such key to remove.")
            del node[leaf]
        elif section == "tasks" and rest[0] == "class_weights" and rest[1]:
            OmegaConf.update(config, f"tasks.{name}.class_weights", {rest[1]: value})
        else:
            OmegaConf.update(config, key, value, merge=section != "tasks" or not rest[0])
