"""Find a saved model and read its list of tasks, without loading torch."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.files import read_json

FORMAT = 1
MANIFEST = "tasks.json"
WEIGHTS = "model.safetensors"


def find_model(path: str | PathLike[str]) -> Path:
    """`path` is a run folder or a `model/` folder."""
    for folder in (Path(path).expanduser() / "model", Path(path).expanduser()):
        if (folder / MANIFEST).is_file() and (folder / WEIGHTS).is_file():
            return folder
    raise InputError(f"{path} holds no saved model. Give a run's folder, or its model/ folder.")


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = read_json(folder / MANIFEST)
    except ValueError as error:
        raise InputError(f"{folder / MANIFEST} is damaged: {error}") from None
    if manifest.get("format") != FORMAT:
        raise InputError(f"{folder} has format {manifest.get('format')}, and this Lockstep reads {FORMAT}. Upgrade it.")
    return manifest


def import_paths(manifest: Mapping[str, Any]) -> dict[str, str]:
    """The kinds and heads that a manifest names, by the key that names each."""
    specs = {name: saved["spec"] for name, saved in manifest["tasks"].items()}
    heads = {
        f"tasks.{name}.head": str(spec["head"].get("_target_")) for name, spec in specs.items() if spec.get("head")
    }
    return {f"tasks.{name}.kind": str(spec["kind"]) for name, spec in specs.items()} | heads
