"""Find a saved model and read its list of tasks, without loading torch."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from lockstep import registry
from lockstep.errors import InputError
from lockstep.files import RUN_RECORD, read_json

FORMAT = 3
MANIFEST = "tasks.json"
WEIGHTS = "model.safetensors"
TASK_KEYS = {"spec", "labels", "metric", "higher_is_better", "survey", "max_length"}


def runs_in(folder: Path) -> list[Path]:
    """The runs that are directly inside `folder`, as those of a sweep are."""
    return sorted(record.parent for record in folder.glob(f"*/{RUN_RECORD}"))


def find_model(path: str | PathLike[str]) -> Path:
    """`path` is a run folder or a `model/` folder."""
    for folder in (Path(path).expanduser() / "model", Path(path).expanduser()):
        if (folder / MANIFEST).is_file() and (folder / WEIGHTS).is_file():
            return folder
    if (runs := runs_in(folder)) and not (folder / "model").exists():
        raise InputError(f"{path} holds several runs, each with its model. Give one, as in {Path(path, runs[0].name)}.")
    if (folder / MANIFEST).is_file() and any(folder.glob("*.onnx")):
        raise InputError(f"{path} is an ONNX export, which can only predict. Give the run that it came from.")
    raise InputError(f"{path} holds no saved model. Give a run's folder, or its model/ folder.")


def read_manifest(folder: Path) -> dict[str, Any]:
    """The content of `tasks.json` in `folder`."""
    path = folder / MANIFEST
    if (found := read_json(path, "format")["format"]) not in range(1, FORMAT + 1):
        raise InputError(f"{folder} has format {found}, and this Lockstep reads up to {FORMAT}. Upgrade it.")
    manifest = read_json(path, "encoder", "seed", "tasks")
    if not (isinstance(manifest["tasks"], dict) and all(map(_is_saved_task, manifest["tasks"].values()))):
        raise InputError(f"{path} is damaged: a task lacks some of its keys.")
    try:
        if found < FORMAT:
            config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
            manifest = registry.migrate("model", manifest, config)
        if all("decided" in task for task in manifest["tasks"].values()):
            return manifest
    except (KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{path} is damaged: a task lacks some of its keys.")


def description_at(folder: Path) -> dict[str, bytes]:
    """The files of a `model/` folder by name, without the weights. Empty if it describes no model."""
    files = folder.iterdir() if (folder / MANIFEST).is_file() else ()
    return {file.name: file.read_bytes() for file in files if file.is_file() and WEIGHTS not in file.name}


def _is_saved_task(task: Any) -> bool:
    if not (isinstance(task, dict) and task.keys() >= TASK_KEYS and isinstance(spec := task["spec"], dict)):
        return False
    return "kind" in spec and isinstance(spec.get("head") or {}, dict)


def import_paths(manifest: Mapping[str, Any]) -> dict[str, str]:
    """The kinds and heads that a manifest names, by the key that names each."""
    specs = {name: saved["spec"] for name, saved in manifest["tasks"].items()}
    heads = {
        f"tasks.{name}.head": str(spec["head"].get("_target_")) for name, spec in specs.items() if spec.get("head")
    }
    return {f"tasks.{name}.kind": str(spec["kind"]) for name, spec in specs.items()} | heads
