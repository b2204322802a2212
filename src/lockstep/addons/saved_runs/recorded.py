"""The settings that a saved model and its run recorded, with paths that follow a project that has moved."""

import logging
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from lockstep.errors import InputError
from lockstep.files import RUN_RECORD
from lockstep.readers.sources import files_at
from lockstep.storage.manifest import read_manifest
from lockstep.tasks.spec import SETS

log = logging.getLogger(__name__)
_warn_once = cache(log.warning)  # one command reads a run's settings several times

SOURCES = (*SETS, "queries", "corpus", "out_of_scope")  # the task keys whose files are read again after training


def recorded_settings(model_dir: Path) -> dict[str, Any]:
    """The model's `seed` and `tasks`, and if it is in a run's folder, the run's `data` settings."""
    manifest, run_dir = read_manifest(model_dir), Path(os.path.normpath(model_dir.absolute())).parent
    tasks = {name: saved["spec"] for name, saved in manifest["tasks"].items()}
    config = _config(run_dir)
    data = {key: config["data"][key] for key in ("root", "batch_size", "micro_batch_size") if key in config["data"]}
    if "cache_dir" in config["data"] and Path(str(config["data"]["cache_dir"])).is_dir():
        data["cache_dir"] = config["data"]["cache_dir"]
    if config.get("run_dir") and "root" in data and Path(str(config["run_dir"])) != run_dir:
        data["root"], tasks = _after_a_move(str(data["root"]), tasks, str(config["run_dir"]), run_dir)
    return {"seed": manifest["seed"], "tasks": tasks, "data": data}


def places(tasks: dict[str, Any]) -> list[Any]:
    """Where each set of each task is."""
    return [spec.get(split) for spec in tasks.values() for split in (*SOURCES, "unlabelled")]


def _config(run_dir: Path) -> dict[str, Any]:
    """The run's `config.yaml` as plain YAML. A `${…}` in it stays text, since a resolver could do anything."""
    path = run_dir / "config.yaml"
    if not (path.is_file() and (run_dir / RUN_RECORD).is_file()):
        return {"data": {}}
    try:
        config = {"data": {}} | yaml.safe_load(path.read_bytes())
        config["data"] = dict(config["data"])
    except (yaml.YAMLError, TypeError, ValueError):
        raise InputError(f"{path} is damaged. Restore it, or delete it and give data.root.") from None
    return each_text(config, lambda text: re.sub(r"(\\*)\1\\\$\{", r"\1${", text))  # undoes `literal`


def _after_a_move(root: str, tasks: dict[str, Any], then: str, now: Path) -> tuple[str, dict[str, Any]]:
    """`root` and `tasks` for a run that has moved from `then` to `now`.

    Data that is still in its old place is read there. Other data is looked for where it lay relative to the run.
    """

    def moved(path: str) -> str:
        return os.path.normpath(now / os.path.relpath(path, then))

    def found(place: str) -> str:
        is_gone = Path(place).is_absolute() and not files_at(place, now)
        return moved(place) if is_gone and files_at(moved(place), now) else place

    tasks = {
        name: spec | {split: each_text(spec[split], found) for split in SOURCES if split in spec}
        for name, spec in tasks.items()
    }
    before, after = (len(files_at(places(tasks), Path(each))) for each in (root, moved(root)))
    if after > before or (not Path(root).is_dir() and Path(moved(root)).is_dir()):
        _warn_once(f"the run has moved from {then}, so data.root is now {moved(root)}.")
        return moved(root), tasks
    return root, tasks


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: each_text(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [each_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
