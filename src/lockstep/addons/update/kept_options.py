"""A task that an update lists again keeps what decides how it answers, unless the user sets that anew."""

import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lockstep.addons.saved_runs.recorded import recorded_settings
from lockstep.addons.update.earlier_data import with_absolute_paths
from lockstep.addons.update.settings import UpdateKeys
from lockstep.data.prepare import Preparer
from lockstep.datamodule import earlier_model
from lockstep.errors import InputError
from lockstep.model.pretrained import Pretrained
from lockstep.readers.sources import files_at
from lockstep.settings import Settings
from lockstep.storage.manifest import read_manifest
from lockstep.tasks.base import Task
from lockstep.tasks.kinds import BuildsOnJoinedTask, kind_of
from lockstep.tasks.long_inputs import ReadsInWindows
from lockstep.tasks.spec import TaskSpec

log = logging.getLogger(__name__)

OF_THE_FILE = ("entities", "triplets")  # options that say how the earlier file was laid out
MAX_SHOWN = 60  # characters of a value


def with_kept_options(settings: Settings, preparer: Preparer) -> tuple[Settings, Preparer]:
    """`settings`, in which each task has the keys that it keeps of the earlier task of its name and kind."""
    if not UpdateKeys.of(settings).protection.keep_options or (folder := earlier_model(settings)) is None:
        return settings, preparer
    recorded, saved = recorded_settings(folder), read_manifest(folder)["tasks"]
    root, tasks = Path(recorded["data"].get("root", preparer.root)), dict(settings.tasks)
    for name, spec in settings.tasks.items():
        if (old := recorded["tasks"].get(name)) is None or old["kind"] != spec.kind:
            continue
        if issubclass(kind_of(name, spec), BuildsOnJoinedTask) and (old.get("joins") or spec.joins):
            keys = _joins(name, old, settings)  # its lengths are those of the task that it joins
        else:
            keys = _lengths(name, old, saved[name]["decided"], settings, folder)
        keys |= _head_and_out_of_scope(name, spec, old, root)
        options = _options(spec, old.get("options", {}), kind_of(name, spec), saved[name]["labels"])
        tasks[name] = spec.model_copy(update=keys | {"options": spec.options | options})
        _report(name, keys | {f"options.{key}": value for key, value in options.items()})
    return settings.model_copy(update={"tasks": tasks}), preparer


def keep_positive_class(old: Task, spec: TaskSpec, labels: Collection[str]) -> None:
    """Give `spec` the option `positive`, which holds only while the `labels` stay as they are."""
    if "positive" in old.spec.options.keys() - spec.options.keys() and set(labels) == set(old.labels):
        spec.options["positive"] = old.spec.options["positive"]
        _report(old.name, {"options.positive": spec.options["positive"]})


def _options(spec: TaskSpec, old: Mapping[str, Any], kind: type[Task], old_labels: list[str]) -> dict[str, Any]:
    """Those of the `old` options that `spec` does not set. One with a value per label is kept label by label."""
    dropped = set(old_labels) - set(spec.labels or old_labels)
    kept = {}
    for key in old.keys() & kind.Options.model_fields.keys() - {*OF_THE_FILE, "positive"}:
        value, given = old[key], spec.options.get(key, {})
        if isinstance(value, dict) and isinstance(given, dict):
            replaced = dropped | set(map(str, given))
            if others := {label: each for label, each in value.items() if label not in replaced}:
                kept[key] = others | given
        elif key not in spec.options and value is not None:
            kept[key] = value
    return dict(sorted(kept.items()))


def _lengths(
    name: str, old: Mapping[str, Any], decided: Mapping[str, Any], settings: Settings, folder: Path
) -> dict[str, Any]:
    """`max_length` and `truncate`, which the earlier task may have had from its run's `data.max_length`."""
    spec, keys = settings.tasks[name], dict[str, Any]()
    kind, truncate = kind_of(name, spec), old.get("truncate")
    if not (spec.max_length or settings.data.max_length):
        if decided["max_length"] != Pretrained(str(folder), weights=False).default_length(kind.head == "vector"):
            keys["max_length"] = decided["max_length"]
        if keys or decided["truncate"]:
            truncate = decided["truncate"]
    is_given = any(settings.tasks[each].truncate is not None for each in (name, spec.joins or name))
    if truncate is not None and not is_given and issubclass(kind, ReadsInWindows):
        keys["truncate"] = truncate
    return keys


def _joins(name: str, old: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """For a kind whose answers build on those of the task that it joins."""
    if settings.tasks[name].joins:
        return {}
    if (joined := old["joins"]) not in settings.tasks or settings.tasks[joined].joins:
        raise InputError(
            f"tasks.{name}.joins: in init_from, it builds on the answers of {joined}. List {joined} too, and let "
            f"{name} join it. To do without those answers, set protection.keep_options=false."
        )
    return {"joins": joined}


def _head_and_out_of_scope(name: str, spec: TaskSpec, old: Mapping[str, Any], root: Path) -> dict[str, Any]:
    keys = {key: old[key] for key in ("head", "out_of_scope") if old.get(key) and getattr(spec, key, ()) is None}
    if texts := keys.pop("out_of_scope", None):
        if isinstance(texts, dict) or files_at(texts, root):  # a mapping names a data set on the hub
            keys["out_of_scope"] = with_absolute_paths(texts, root)
        else:
            log.warning(f"{name} does not keep its out_of_scope texts, since {texts} is gone.")
    return keys


def _report(name: str, kept: Mapping[str, Any]) -> None:
    if kept:
        values = {key: json.dumps(value, ensure_ascii=False) for key, value in kept.items()}
        listed = ", ".join(f"{key}={value}" if len(value) <= MAX_SHOWN else key for key, value in values.items())
        log.info(f"{name} keeps {listed} from init_from. Set a key to replace it, or protection.keep_options=false.")
