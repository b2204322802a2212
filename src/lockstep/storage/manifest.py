"""Find a saved model, read its list of tasks, and check what that would import. None of it loads torch.

Saved files name kinds, heads, optimizers and schedules by import path. Such a path may lead to a module of the
user's project or of an installed package. Unless `trust_code` is set, it may not lead into the saved files' folder.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from lockstep import registry
from lockstep.errors import InputError
from lockstep.files import RUN_RECORD, read_json

FORMAT = 3
MANIFEST = "tasks.json"
WEIGHTS = "model.safetensors"
SEEN = "seen.safetensors"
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


def folders_of(path: Path) -> list[Path]:
    """The folders whose files may have come with `path`: a run's folder, a `model/` folder or a checkpoint."""
    path = path.expanduser()
    folders = [path.parent.resolve(), path.resolve().parent] if path.is_file() else [path.resolve()]
    if (path / "model" / "tasks.json").is_file():
        folders.append((path / "model").resolve())
    parts_of_runs = [part for part in (folders[0], *folders[0].parents) if part.name in ("model", "checkpoints")]
    folders += [part.parent for part in parts_of_runs if (part.parent / RUN_RECORD).is_file()]
    return list(dict.fromkeys(folders))


def allow_imports(path: Path) -> None:
    """Let Python find the modules that came with `path`, after all others."""
    sys.path += [str(folder) for folder in folders_of(path) if str(folder) not in sys.path]


def search_current_folder(opened: Iterable[Path]) -> None:
    """Let Python find the user's own modules in the current folder, unless that came with a saved model.

    There, any module could stand in for an optional one that a library tries to import.

    Args:
        opened: The runs, models and checkpoints that the command opens and does not trust.
    """
    here, marks = Path.cwd(), (RUN_RECORD, "tasks.json", "model/tasks.json")
    saved = [each for path in opened for each in folders_of(path) if any((each / mark).is_file() for mark in marks)]
    if any(here.is_relative_to(folder) for folder in saved):
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
        os.environ["PYTHONSAFEPATH"] = "1"  # for the ranks that start a new interpreter
    else:
        sys.path.append(str(here))


def is_installed(thing: object) -> bool:
    """Whether a function or class belongs to Python or to an installed package, as against the user's project."""
    module = str(getattr(thing, "__module__", None) or "builtins")
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    package = module.partition(".")[0]
    return package in {*sys.stdlib_module_names, "lockstep"} or bool({"site-packages", "dist-packages"} & {*file.parts})


def check_imports(names: Mapping[str, str], path: Path, trust_code: bool) -> None:
    """Refuse an import path that would run code from the folders of `path`. It imports nothing itself.

    Args:
        names: The import paths that the saved files give, by the key that gives each.
        path: The run's folder, `model/` folder or checkpoint.
        trust_code: Refuse nothing, and make those folders importable.
    """
    if trust_code:
        return allow_imports(path)
    folders = folders_of(path)
    for key, name in names.items():
        parts = name.replace(":", ".").split(".")
        for file in _files_to_run(parts, folders) if len(parts) > 1 else ():
            if any(place.is_relative_to(each) for place in (file.parent.resolve(), file.resolve()) for each in folders):
                raise InputError(
                    f"{key}: {name} would run {file}, which came with the saved model. "
                    "If you trust that code, set trust_code=true."
                )
            if parts[0] in sys.stdlib_module_names or file.stem == "__main__":
                raise InputError(f"{key}: {name} would run {file}, which defines no part of a model.")


def _files_to_run(parts: Sequence[str], folders: Sequence[Path]) -> Iterator[Path]:
    """The file of each package and module along a dotted path that has not been imported yet."""
    search: list[str] = []
    for depth, part in enumerate(parts):
        if module := sys.modules.get(".".join(parts[: depth + 1])):
            search = list(getattr(module, "__path__", ()))
            continue
        if not part:
            return
        if depth:
            spec = PathFinder.find_spec(part, search)
        else:
            spec = find_spec(part) or PathFinder.find_spec(part, [str(folder) for folder in folders])
        if spec is None:
            return
        if spec.has_location and spec.origin:
            yield Path(spec.origin)
        search = list(spec.submodule_search_locations or ())
