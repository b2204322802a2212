"""From the command line and `conf/` to one plain tree of settings."""

import logging
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lockstep.config.arguments import REMOVE, Arguments, escaped
from lockstep.config.isolation import own_hydra
from lockstep.config.resolvers import PACKAGE
from lockstep.errors import InputError, suggest

log = logging.getLogger(__name__)

CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # a wheel, or a checkout
GROUPS = sorted(folder.name for folder in CONF.iterdir() if folder.is_dir())


def compose(arguments: Arguments, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`base`, if given, replaces the chosen tasks and lies between the files and the typed values."""
    changes = arguments.changes()
    choices = {key: None if value is REMOVE else value for key, value in changes if _is_choice(key, value)}
    values = [(key, value) for key, value in changes if not _is_choice(key, value)]
    if "." in str(choices.get("mixing")):  # an import path
        values.append(("mixing.policy", choices.pop("mixing")))
    if "mixing.policy" in dict(values):
        choices.setdefault("mixing", "custom")
    try:
        with tempfile.TemporaryDirectory() as folder, own_hydra(Path(folder)), warnings.catch_warnings(action="ignore"):
            config = _Files(Path(folder), arguments).compose(choices)
            OmegaConf.set_struct(config, False)
            if base is not None:
                config.tasks = {}
                config.merge_with(escaped(base))
            _apply(config, values)
            tree: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        reason = " ".join(re.sub(r'in "[^"]*?([^"/]*/[^"/]*)"', r"in \1", str(error)).split("\n\n")[0].split())
        raise InputError(f"The settings cannot be read: {reason[:400]}") from None
    tasks = tree["tasks"].values() if isinstance(tree["tasks"], dict) else []
    chosen = "mixing" in choices or tree["mixing"]["policy"] != "temperature"
    if chosen and tasks and all(isinstance(task, dict) and task.get("prob") is not None for task in tasks):
        log.warning("every task gives its prob, so the choice of mixing has no effect.")
    return tree


def _is_choice(key: str, value: Any) -> bool:
    return key in GROUPS and not isinstance(value, dict)


def as_yaml(tree: Mapping[str, Any]) -> str:
    return OmegaConf.to_yaml(escaped(tree))


def _apply(config: DictConfig, values: list[tuple[str, Any]]) -> None:
    """No key needs a `+`. Wrong ones are caught afterwards, when the tree is checked."""
    known = list(config.tasks) if isinstance(config.tasks, DictConfig) else []
    defined = dict(values)
    for key, value in values:
        section, name, *rest = [*key.split("."), "", ""]
        if section == "tasks" and rest[0] and name not in known and f"tasks.{name}.kind" not in defined:
            raise InputError(f"{key}: there is no task {name!r}. {suggest(name, known)}")
        if value is REMOVE:
            parent, _, leaf = key.rpartition(".")
            if leaf not in (node := OmegaConf.select(config, parent, default={})):
                raise InputError(f"~{key}: there is no such key to remove.")
            del node[leaf]
        elif section != "hydra":
            OmegaConf.update(config, key, value, merge=section != "tasks" or not rest[0])


class _Files:
    """`conf/`, the user's own folder and any task files given by path, laid over each other in one place."""

    def __init__(self, folder: Path, arguments: Arguments) -> None:
        self.folder, self.name = folder, arguments.config_name.removesuffix(".yaml")
        self.shadowed: dict[str, Path] = {}
        shutil.copytree(CONF, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        if own := arguments.config_dir:
            if not own.is_dir():
                raise InputError(f"--config-dir: {own} is not a folder.")
            for file in [*own.glob("*.yaml"), *(file for group in GROUPS for file in own.glob(f"{group}/**/*.yaml"))]:
                name = file.relative_to(own).with_suffix("").as_posix()
                if (CONF / f"{name}.yaml").exists() and (CONF / f"{name}.yaml").read_bytes() != file.read_bytes():
                    self.shadowed[name] = file
                self._add(file, name)
        if not (folder / f"{self.name}.yaml").is_file():
            raise InputError(f"--config-name: there is no {self.name}.yaml in conf/ or in --config-dir.")

    def _add(self, file: Path, name: str) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / f"{name}.yaml").write_text(file.read_text(encoding="utf-8-sig"), encoding="utf-8")

    def compose(self, choices: dict[str, Any]) -> DictConfig:
        picked = {group: self._option(group, choice) for group, choice in choices.items() if group != "task"}
        if "task" in choices:
            entries = choices["task"] if isinstance(choices["task"], list) else [choices["task"]]
            picked["task"] = f"[{','.join(self._task_files([entry for entry in entries if entry is not None]))}]"
        config = hydra.compose(self.name, [f"{k}={v}" for k, v in picked.items()], return_hydra_config=True)
        used = {f"{group}/{choice}" for group, choice in config.hydra.runtime.choices.items()}
        used |= {f"task/{name}" for name in picked.get("task", "[]")[1:-1].split(",")} | {self.name}
        for name in sorted(used & self.shadowed.keys()):
            log.info(f"Using {self.shadowed[name]} in place of the shipped {name}.yaml.")
        return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])

    def _option(self, group: str, choice: Any) -> str:
        if choice is None:
            return "[]"
        home = self.folder / group
        options = sorted(file.relative_to(home).with_suffix("").as_posix() for file in home.rglob("*.yaml"))
        if (name := str(choice).removesuffix(".yaml")) not in options:
            hint = " For a hub name or a folder, use model.encoder=." if group == "model" else ""
            raise InputError(f"{group}={choice} is unknown. {suggest(choice, options)}{hint}")
        return name

    def _task_files(self, entries: list[Any]) -> list[str]:
        """Compose each alone, to see that it defines tasks and that no two define the same."""
        options: list[str] = []
        homes: dict[Any, Any] = {}
        for entry in entries:
            path = Path(str(entry)).expanduser()
            if path.suffix in (".yaml", ".yml") and path.is_file():
                option = f"_{len(options)}_{re.sub(r'[^A-Za-z0-9]', '_', path.stem)}"
                self._add(path, f"task/{option}")
            elif path.suffix in (".yaml", ".yml") and not (self.folder / "task" / path.name).is_file():
                raise InputError(f"task={entry}: {path.absolute()} does not exist.")
            else:
                option = self._option("task", entry)
            alone = hydra.compose(overrides=[f"+task={option}"])
            if "task" in alone:
                raise InputError(f"task={entry}: the file's first line must be `# @package _global_`.")
            if not isinstance(alone.get("tasks"), DictConfig):
                raise InputError(f"task={entry}: the file needs a `tasks:` mapping of names to tasks.")
            for name, file in self._definitions(option, str(entry)):
                if name in homes:
                    raise InputError(f"The task {name!r} is defined twice: in {homes[name]} and in {file}.")
                homes[name] = file
            options.append(option)
        return options

    def _definitions(self, option: str, shown: str) -> Iterator[tuple[str, str]]:
        """The tasks that a file and its defaults give a `kind`. A mix may adjust a task's other keys."""
        file = self.folder / "task" / f"{option.removesuffix('.yaml')}.yaml"
        content: Any = OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else {}
        for default in content.get("defaults", []):
            if isinstance(default, str) and default != "_self_":
                yield from self._definitions(default.removeprefix("/task/"), default)
        for name, task in (content.get("tasks") or {}).items():
            if isinstance(task, dict) and "kind" in task:
                yield name, shown
