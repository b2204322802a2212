"""Hashes of the code that a cached result depends on, so that an edit never leaves a stale one."""

import ast
import hashlib
import secrets
import sys
import time
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from lockstep.readers.base import DocReader
from lockstep.tasks.base import Task

PACKAGE = Path(__file__).parents[1]
# They use cached results and make none, so a fork can work on them without tokenising again.
ONLY_TRAINING = {"training.py", "module.py", "callbacks", "commands", "config", "distributed", "mixing", "step"}
LOADED_AT = time.time()


@cache
def lockstep_code() -> str:
    """It is in the key of every entry."""
    files = (file for file in PACKAGE.rglob("*") if file.suffix in (".py", ".toml"))
    return _hash({file for file in files if file.relative_to(PACKAGE).parts[0] not in ONLY_TRAINING})


def code_of(cls: type) -> str:
    """For a user's kind or reader: the files of its classes, and all that they import from the user's project.

    Where files cannot tell which code is running, the hash is new each time, and so nothing is reused. That is so for a
    class in a notebook, and for a file that was edited after Python had started.
    """
    files: set[Path] = set()
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if package == "lockstep" or package in sys.stdlib_module_names:
            continue
        file = Path(getattr(sys.modules.get(base.__module__), "__file__", None) or "")
        if not file.is_file():
            return secrets.token_hex()
        if issubclass(base, Task | DocReader) or not _is_installed(file):
            _add_with_imports(file, package, files)
    return secrets.token_hex() if any(file.stat().st_mtime > LOADED_AT for file in files) else _hash(files)


def _hash(files: set[Path]) -> str:
    return hashlib.sha256(b"".join(sorted(file.read_bytes() for file in files))).hexdigest()


def _add_with_imports(file: Path, own_package: str, files: set[Path]) -> None:
    """Of the installed packages, only `own_package` is followed."""
    if file in files or not file.is_file():
        return
    files.add(file)
    for level, (top, *rest) in _imports(file.read_bytes()) if file.suffix == ".py" else ():
        for place in [file.parents[level - 1] / top] if level else _places_of(top, own_package):
            for module in (place.joinpath(*rest[:depth]) for depth in range(len(rest) + 1)):
                _add_with_imports(module.with_name(f"{module.name}.py"), own_package, files)
                _add_with_imports(module / "__init__.py", own_package, files)


@cache
def _imports(source: bytes) -> list[tuple[int, list[str]]]:
    """The leading dots and the parts of each name that is imported, in a function too."""

    def names(node: ast.AST) -> Iterator[tuple[int, str]]:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)

    try:
        return [(level, name.split(".")) for node in ast.walk(ast.parse(source)) for level, name in names(node)]
    except SyntaxError:  # it is being edited, or is never imported
        return []


def _places_of(name: str, own_package: str) -> list[Path]:
    """Where a top-level module of the user's is, without `.py`. Nothing is imported."""
    try:
        spec = None if name == "lockstep" or name in sys.stdlib_module_names else find_spec(name)
    except ValueError:  # as for `__main__`
        return []
    places = (spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]) if spec else []
    return [place for place in map(Path, places) if name == own_package or not _is_installed(place)]


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
