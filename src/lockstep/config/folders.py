"""Find the config files that the command line chooses."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from lockstep.config.arguments import Arguments
from lockstep.config.resolvers import PACKAGE
from lockstep.config.yaml_files import FileConfigSource
from lockstep.errors import InputError, suggest

log = logging.getLogger(__name__)

CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # a wheel, or a checkout
GROUPS = sorted(folder.name for folder in CONF.iterdir() if folder.is_dir() and folder.name != "hydra")


class ConfigFolder:
    """`conf/`, the user's own folder and any task files given by path, linked into one folder for Hydra."""

    def __init__(self, folder: Path, arguments: Arguments) -> None:
        self.folder, self.name = folder, arguments.config_name.removesuffix(".yaml")
        self.shadowed: dict[str, Path] = {}
        self.search_path = [word for word in arguments.overrides if word.startswith("hydra.searchpath=")]
        files = _files_in(CONF)
        if own := arguments.config_dir:
            if not own.is_dir():
                raise InputError(f"--config-dir: {own} is not a folder.")
            for name, file in _files_in(own).items():
                if name in files and files[name].read_bytes() != file.read_bytes():
                    self.shadowed[name] = file
                files[name] = file
        if self.name not in files:
            raise InputError(f"--config-name: there is no {self.name}.yaml in conf/ or in --config-dir.")
        for name, file in files.items():
            self._add(file, name)

    def _add(self, file: Path, name: str) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / f"{name}.yaml").symlink_to(file.absolute())

    def compose(self, choices: dict[str, Any]) -> DictConfig:
        """The files' settings, Hydra's own included, with the option of each group that `choices` gives."""
        picked = {group: self._option(group, choice) for group, choice in choices.items() if group != "task"}
        if "task" in choices:
            entries = choices["task"] if isinstance(choices["task"], list) else [choices["task"]]
            picked["task"] = f"[{','.join(self._task_files([entry for entry in entries if entry is not None]))}]"
        overrides = [*self.search_path, *(f"{group}={option}" for group, option in picked.items())]
        config = hydra.compose(self.name, overrides, return_hydra_config=True)
        used = {f"{group}/{choice}" for group, choice in config.hydra.runtime.choices.items()}
        used |= {f"task/{name}" for name in picked.get("task", "[]")[1:-1].split(",")} | {self.name}
        for name in sorted(used & self.shadowed.keys()):
            log.info(f"Using {self.shadowed[name]} in place of the shipped {name}.yaml.")
        return config

    def _option(self, group: str, choice: Any) -> str:
        if choice is None:
            return "[]"
        home = self.folder / group
        options = sorted(file.relative_to(home).with_suffix("").as_posix() for file in home.rglob("*.yaml"))
        if (name := str(choice).removesuffix(".yaml")) in options:
            return name
        loader = GlobalHydra.instance().config_loader()
        options += loader.get_group_options(group, config_name=self.name, overrides=self.search_path)
        if name not in options:
            refuse_missing_plugin(f"{group}/{name}")
            hint = " For a hub name or a folder, use model.encoder=." if group == "model" else ""
            raise InputError(f"{group}={choice} is unknown. {suggest(choice, dict.fromkeys(options))}{hint}")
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
            alone = hydra.compose(overrides=[*self.search_path, f"+task={option}"])
            if not isinstance(alone.get("tasks"), DictConfig):
                raise InputError(
                    f"task={entry}: the file needs a `tasks:` mapping of names to tasks, each with its `kind`. "
                    "If it has a `# @package` line, that must be `# @package _global_`."
                )
            for name, file in self._definitions(option, str(entry)):
                if name in homes:
                    raise InputError(f"The task {name!r} is defined twice: in {homes[name]} and in {file}.")
                homes[name] = file
            options.append(option)
        return options

    def _definitions(self, option: str, shown: str) -> Iterator[tuple[str, str]]:
        """The tasks that a file and its defaults give a `kind`. A mix may adjust a task's other keys."""
        files, name = FileConfigSource("main", str(self.folder)), f"task/{option}"
        if not files.is_config(name):
            return
        file = files.load_config(name)
        content: Any = OmegaConf.to_container(file.config)
        for default in content.pop("defaults", []):
            if isinstance(default, str) and default != "_self_":
                yield from self._definitions(default.removeprefix("/task/"), default)
        for part in reversed(str(file.header["package"]).split(".")):
            content = content if part == "_global_" else {part: content}
        for name, task in (content.get("tasks") or {}).items():
            if isinstance(task, dict) and "kind" in task:
                yield name, shown


def _files_in(folder: Path) -> dict[str, Path]:
    """The files at the top and in the groups, by Hydra's name for them."""
    patterns = ["*.yaml", *(f"{group}/**/*.yaml" for group in (*GROUPS, "hydra"))]
    files = [file for pattern in patterns for file in folder.glob(pattern)]
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def refuse_missing_plugin(config: str) -> None:
    """If the config that Hydra did not find is that of a plugin, name the extra that installs the plugin."""
    if found := re.fullmatch(r"hydra/launcher/(submitit)_(?:slurm|local)|hydra/sweeper/(optuna)", config):
        extra = found[1] or found[2]
        raise InputError(f"{config} needs a plugin of Hydra. In Lockstep's folder, run: pip install '.[{extra}]'")
