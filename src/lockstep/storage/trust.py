"""Keep a saved model or checkpoint from importing code that came with it, unless `trust_code` is set.

Saved files name kinds, heads, optimizers and schedules by import path. Such a path may lead to a module of the
user's project or of an installed package. It may not lead into the folder that holds the saved files.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from lockstep.errors import InputError
from lockstep.files import RUN_RECORD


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
