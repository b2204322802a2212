"""From the command line and `conf/` to one plain tree of settings."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lockstep.config import hydra_keys
from lockstep.config.arguments import REMOVE, Arguments
from lockstep.config.folders import GROUPS, ConfigFiles, refuse_missing_plugin, register_resolvers
from lockstep.config.hydra_internals import own_hydra
from lockstep.config.verbatim import escaped, split_key
from lockstep.errors import InputError, suggest

log = logging.getLogger(__name__)


def compose(arguments: Arguments, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`base`, if given, replaces the chosen tasks and lies between the files and the typed values."""
    with composed(arguments, base) as config:
        return tree_of(config, arguments)


@contextmanager
def composed(arguments: Arguments, base: Mapping[str, Any] | None = None) -> Iterator[DictConfig]:
    """The files and the typed values as one config, with its `hydra` section. `${…}` resolves only in this context."""
    choices: dict[str, Any] = {}  # a group's option, as in `model=tiny`
    values = []  # as in `model.packed=false`
    for key, value in arguments.changes():
        if (key in GROUPS or key.startswith("hydra/")) and not isinstance(value, dict):
            choices[key] = None if value is REMOVE else value
        else:
            values.append((key, value))
    if "." in str(choices.get("mixing")):  # an import path
        values.append(("mixing.policy", choices.pop("mixing")))
    if "mixing.policy" in dict(values):
        choices.setdefault("mixing", "custom")
    files = ConfigFiles(arguments)
    try:
        with own_hydra(files.folders):
            register_resolvers()
            with warnings.catch_warnings(action="ignore"):
                config = files.compose(choices)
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


def _apply(config: DictConfig, values: list[tuple[str, Any]]) -> None:
    """No key needs a `+`. Wrong ones are caught afterwards, when the tree is checked."""
    known = list(config.tasks) if isinstance(config.tasks, DictConfig) else []
    defined = dict(values)
    for key, value in values:
        match split_key(key):
            case ("tasks", name, _, *_) if name not in known and f"tasks.{name}.kind" not in defined:
                raise InputError(f"{key}: there is no task {name!r}. {suggest(name, known)}")
            case ("hydra", *_):
                hydra_keys.apply(config, key, value)
            case _ if value is REMOVE:
                parent, _, leaf = key.rpartition(".")
                node = OmegaConf.select(config, parent, default={})
                if leaf not in node:
                    raise InputError(f"~{key}: there is no such key to remove.")
                del node[leaf]
            case ("tasks", name, "class_weights", label):
                OmegaConf.update(config, f"tasks.{name}.class_weights", {label: value})
            case ("tasks", _, _, *_):
                OmegaConf.update(config, key, value, merge=False)
            case _:
                OmegaConf.update(config, key, value, merge=True)
