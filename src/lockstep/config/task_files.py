"""Refuse what Hydra and YAML would silently misread in the tasks."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lockstep.config.arguments import GROUPS, key_of
from lockstep.errors import InputError, suggest
from lockstep.settings import Settings

log = logging.getLogger(__name__)

NAMING_KEYS = ("labels", "skip_labels", "text", "label", "group", "weight", "split_by", "slices", "joins")


def check_task_files(config: DictConfig, hydra: DictConfig) -> None:
    """Check the tasks in `config` against the files and the overrides that Hydra has composed it from."""
    for group in set(GROUPS) & config.keys() - Settings.model_fields.keys():
        raise InputError(f"{group}: a file in this group needs `# @package _global_` as its first line.")
    if not isinstance(config.tasks, DictConfig):
        return
    tasks: Any = OmegaConf.to_container(config.tasks)
    typed: Any = OmegaConf.to_container(hydra.overrides)
    words = typed["hydra"] + typed["task"]
    files = list(_files(hydra, words))
    texts = {file: file.read_text(encoding="utf-8-sig") for _, file in files}
    homes: dict[Any, Path] = {}
    for file in (file for name, file in files if name.startswith("task/")):
        for name, task in ((yaml.safe_load(texts[file]) or {}).get("tasks") or {}).items():
            if isinstance(task, dict) and "kind" in task:  # without it, a mix only adjusts the task
                if name in homes:
                    raise InputError(f"The task {name!r} is defined twice: in {homes[name]} and in {file}.")
                homes[name] = file
    known = [name for name, task in tasks.items() if isinstance(task, dict) and "kind" in task]
    for key in map(key_of, words):
        if (found := re.match(r"tasks\.([^.]+)\.", key)) and found[1] in tasks.keys() - known:
            raise InputError(f"{key}: there is no task {found[1]!r}. {suggest(found[1], known)}")
    _check_names(tasks, [*texts.values()], words)


def _files(hydra: DictConfig, overrides: list[str]) -> Iterator[tuple[str, Path]]:
    """Each option of a group that Hydra has composed, and its file."""
    loader, store = GlobalHydra.instance().config_loader(), ConfigStore.instance()
    found = loader.compute_defaults_list(hydra.job.config_name, overrides, RunMode.RUN)
    folders = [Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"]
    for name in (str(default.config_path).removesuffix(".yaml") for default in found.defaults):
        files = [folder / f"{name}.yaml" for folder in folders]
        if name.startswith("task/") and store.get_type(f"{name}.yaml") == ObjectType.CONFIG:  # given by its path
            files.append(Path(str(store.load(f"{name}.yaml").provider)))
        files = [file for file in files if file.is_file()]
        if len({file.read_bytes() for file in files}) > 1:
            log.info(f"Using {files[0]} in place of the shipped {name}.yaml.")
        if files:
            yield name, files[0]


def _check_names(tasks: Mapping[Any, Any], texts: Sequence[str], words: Sequence[str]) -> None:
    """Without quotes, the label `no` is False, `010` is 8 and `1e3` is 1000.0. A plain `7` does no harm."""
    names = [(key, name) for key, name in _names(tasks) if not isinstance(name, str)]
    spellings = _odd_spellings(texts, words) if names else {}
    for key, name in names:
        if isinstance(name, bool) or name is None:
            words_like = "null" if name is None else "yes, on or true" if name else "no, off or false"
            raise InputError(f"{key}: a bare {words_like} is read as {name}, and not as a name. Put it in quotes.")
        if spelling := spellings.get(repr(name)):
            raise InputError(f"{key}: a bare {spelling} is read as {name}, and not as a name. Put it in quotes.")


def _names(tasks: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Each name of a task, a label or a column, with the key that gives it."""
    for name, task in tasks.items():
        yield "tasks", name
        if not isinstance(task, dict):
            continue
        options = task.get("options") if isinstance(task.get("options"), dict) else {}
        given = {key: task[key] for key in NAMING_KEYS if task.get(key) is not None}
        by_label = {"class_weights": task.get("class_weights"), "options.threshold": (options or {}).get("threshold")}
        given |= {key: list(value) for key, value in by_label.items() if isinstance(value, dict)}
        for key, value in given.items():
            yield from ((f"tasks.{name}.{key}", each) for each in (value if isinstance(value, list) else [value]))


def _odd_spellings(texts: Sequence[str], words: Sequence[str]) -> dict[str, str]:
    """The bare numbers in the files and the overrides that Python writes differently, as in `{"8": "010"}`."""
    tokens = [token for text in texts for token in yaml.scan(text) if isinstance(token, yaml.ScalarToken)]
    bare = {token.value for token in tokens if token.plain}
    bare |= {part for word in words if key_of(word).startswith("tasks") for part in re.split(r"[=,:\[\]{} ]", word)}
    numbers = [word for word in bare if re.fullmatch(r"[-+.]*\d([-+.:\w]*\w|\.)?|[-+]?\.(?i:inf|nan)", word)]
    values = OmegaConf.create(f"[{', '.join(numbers)}]")
    return {repr(value): word for word, value in zip(numbers, values, strict=True) if str(value) != word}
