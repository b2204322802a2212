"""The config files: where they are, which of them the command line chooses, and the `${…}` functions in them."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from lockstep.config.arguments import Arguments
from lockstep.config.verbatim import read_config
from lockstep.errors import InputError, suggest

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # a wheel, or a checkout
GROUPS = sorted(folder.name for folder in CONF.iterdir() if folder.is_dir() and folder.name != "hydra")
LIST_GROUPS = ("task", "callbacks", "logger")  # these take several options, as in `callbacks=[ema,lr_monitor]`

GLUE_PLACES = (".", "glue_data", "glue")  # below data.root
GLUE_FOLDERS = ("CoLA", "SST-2", "MRPC", "QQP", "STS-B", "MNLI", "QNLI", "RTE", "WNLI")


class ConfigFiles:
    """The user's own folder, `conf/`, and any task files given by path."""

    def __init__(self, arguments: Arguments) -> None:
        own = arguments.config_dir
        if own and not own.is_dir():
            raise InputError(f"--config-dir: {own} is not a folder.")
        self.folders = [own.absolute(), CONF] if own else [CONF]
        self.search_path = [word for word in arguments.overrides if word.startswith("hydra.searchpath=")]
        self.name = arguments.config_name.removesuffix(".yaml")
        if not self._files(self.name):
            raise InputError(f"--config-name: there is no {self.name}.yaml in conf/ or in --config-dir.")

    def _files(self, name: str) -> list[Path]:
        """The files that Hydra knows by this name. The first wins."""
        return [folder / f"{name}.yaml" for folder in self.folders if (folder / f"{name}.yaml").is_file()]

    def compose(self, choices: dict[str, Any]) -> DictConfig:
        """The files' settings, Hydra's own included, with the option of each group that `choices` gives."""
        overrides, used = list(self.search_path), {self.name}
        for group, choice in choices.items():
            entries = choice if group in LIST_GROUPS and isinstance(choice, list) else [choice]
            entries = [entry for entry in entries if entry is not None]
            options = self._task_files(entries) if group == "task" else [self._option(group, each) for each in entries]
            used |= {f"{group}/{option}" for option in options}
            if group in LIST_GROUPS or not options:
                overrides.append(f"{group}=[{','.join(options)}]")
            else:
                overrides.append(f"{group}={options[0]}")
        config = hydra.compose(self.name, overrides, return_hydra_config=True)
        used |= {f"{group}/{choice}" for group, choice in config.hydra.runtime.choices.items()}
        for name in sorted(used):
            if len({file.read_bytes() for file in self._files(name)}) > 1:
                log.info(f"Using {self._files(name)[0]} in place of the shipped {name}.yaml.")
        return config

    def _option(self, group: str, choice: Any) -> str:
        name = str(choice).removesuffix(".yaml")
        if self._files(f"{group}/{name}"):
            return name
        loader = GlobalHydra.instance().config_loader()  # it also knows the options of plugins and `hydra.searchpath`
        options = loader.get_group_options(group, config_name=self.name, overrides=self.search_path)
        if name not in options:
            refuse_missing_plugin(f"{group}/{name}")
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
                config, package = read_config(path, "task")
                ConfigStore.instance().store(option, config, "task", package)
                files = [path]
            elif path.suffix in (".yaml", ".yml") and not self._files(f"task/{path.stem}"):
                raise InputError(f"task={entry}: {path.absolute()} does not exist.")
            else:
                option = self._option("task", entry)
                files = self._files(f"task/{option}")
            alone = hydra.compose(overrides=[*self.search_path, f"+task={option}"])
            if not (isinstance(alone.get("tasks"), DictConfig) and alone.tasks):
                raise InputError(
                    f"task={entry}: the file needs a `tasks:` mapping of names to tasks, each with its `kind`. "
                    "If it has a `# @package` line, that must be `# @package _global_`."
                )
            for name, file in self._definitions(files, str(entry)):
                if name in homes:
                    raise InputError(f"The task {name!r} is defined twice: in {homes[name]} and in {file}.")
                homes[name] = file
            options.append(option)
        return options

    def _definitions(self, files: list[Path], shown: str) -> Iterator[tuple[str, str]]:
        """The tasks that a file and its defaults give a `kind`. A mix may adjust a task's other keys."""
        if not files:  # it is in `hydra.searchpath`
            return
        config, package = read_config(files[0], "task")
        content: Any = OmegaConf.to_container(config)
        for default in content.pop("defaults", []):
            if isinstance(default, str) and default != "_self_":
                yield from self._definitions(self._files(f"task/{default.removeprefix('/task/')}"), default)
        for part in reversed(str(package).split(".")):
            if part != "_global_":
                content = {part: content}
        for name, task in (content.get("tasks") or {}).items():
            if isinstance(task, dict) and "kind" in task:
                yield name, shown


def refuse_missing_plugin(config: str) -> None:
    """If the config that Hydra did not find is that of a plugin, say how to install the plugin."""
    if config in ("hydra/launcher/submitit_slurm", "hydra/launcher/submitit_local"):
        raise InputError(f"{config} needs the extra `submitit`. Run: pip install hydra-submitit-launcher")
    if config == "hydra/sweeper/optuna":
        raise InputError(f"{config} needs the extra `optuna`. Run: pip install hydra-optuna-sweeper")


def example(name: str) -> str:
    """A shipped data file, wherever Lockstep is installed."""
    return str(PACKAGE / "examples" / name)


def _glue_folder(config: DictConfig) -> str | None:
    if config.glue.dir is not None:
        return str(config.glue.dir)
    root = Path(str(config.data.root)).expanduser()
    return next((place for place in GLUE_PLACES if any((root / place / name).is_dir() for name in GLUE_FOLDERS)), None)


def glue(name: str, split: str, file: str, *, _root_: DictConfig) -> Any:
    """The file in a glue_data folder if there is one, or else the hub's split."""
    folder = _glue_folder(_root_)
    return {"hub": _root_.glue.hub, "name": name, "split": split} if folder is None else str(Path(folder, file))


def glue_column(on_hub: Any, in_file: Any, *, _root_: DictConfig) -> Any:
    """The two distributions name some columns differently."""
    return on_hub if _glue_folder(_root_) is None else in_file


def register_resolvers() -> None:
    for resolver in (example, glue, glue_column):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)
