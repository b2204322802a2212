"""Data that a caller holds in memory. It is written to the cache, so that every rank and a resumed run can read it."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from lockstep.data.cache import TABLES
from lockstep.errors import InputError
from lockstep.files import replacing
from lockstep.readers.hub import class_names
from lockstep.schema import declared
from lockstep.tasks.spec import TaskSpec

SOURCES = [key for key, field in TaskSpec.model_fields.items() if declared(field, "affects") == "content"]


def with_files(tasks: Mapping[str, Any], cache_dir: Path) -> dict[str, Any]:
    """`tasks`, with each DataFrame, `datasets.Dataset` and list of dicts replaced by the path of a file."""
    changed = {}
    for name, task in tasks.items():
        if not isinstance(task, Mapping):
            raise InputError(f"tasks.{name} must be a mapping of keys such as `kind` and `train`.")
        files = {key: as_file(task[key], f"tasks.{name}.{key}", cache_dir) for key in SOURCES if key in task}
        changed[name] = {**task, **files}
    return changed


def as_file(source: Any, key: str, cache_dir: Path) -> Any:
    """A table becomes a JSON-lines file that is named by its content, with row *n* on line *n*.

    Paths become text, and lists and named sets are converted item by item. `key` names the source in errors.
    """
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    if source is None or isinstance(source, str | int | float):
        return source
    if isinstance(source, Mapping):
        return {name: as_file(each, f"{key}.{name}", cache_dir) for name, each in source.items()}
    if isinstance(source, list | tuple) and not any(isinstance(each, Mapping) for each in source):
        return [as_file(each, key, cache_dir) for each in source]
    digest = hashlib.sha256()
    for line in _lines(source, key):
        digest.update(line.encode())
    path = cache_dir / TABLES / f"{digest.hexdigest()[:32]}.jsonl"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not _matches_its_name(path):
                with replacing(path) as partial, partial.open("wb") as file:
                    file.writelines(line.encode() for line in _lines(source, key))
    except OSError as error:
        raise InputError(f"data.cache_dir: cannot use {cache_dir}: {error.strerror}.") from None
    return str(path)


def records(table: Any, key: str) -> Iterator[Any]:
    """The rows of a DataFrame, a `datasets.Dataset` or a list, as dicts."""
    if hasattr(table, "notna"):  # pandas marks an empty cell in several ways
        if table.columns.has_duplicates:
            raise InputError(f"{key}: two columns are named {table.columns[table.columns.duplicated()][0]!r}.")
        return iter(table.astype(object).where(table.notna(), None).to_dict("records"))
    if hasattr(table, "features") and hasattr(table, "__len__"):
        rows = table.with_format(None)
        return ({column: class_names(cell, table.features[column]) for column, cell in row.items()} for row in rows)
    if isinstance(table, list | tuple):
        return iter(table)
    raise InputError(f"{key} is a {type(table).__name__}. Give a path, a DataFrame, a Dataset or a list of dicts.")


def _matches_its_name(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(path.stem)


def _lines(table: Any, key: str) -> Iterator[str]:
    for number, record in enumerate(records(table, key), 1):
        if not isinstance(record, Mapping):
            raise InputError(f"{key}: row {number} is {record!r:.60}, and every row must be a dict.")
        yield json.dumps({str(column): cell for column, cell in record.items()}, default=_plain) + "\n"


def _plain(cell: Any) -> Any:
    """NumPy's arrays and numbers, sets, and values such as dates, as JSON can hold them."""
    return cell.tolist() if hasattr(cell, "tolist") else sorted(cell) if isinstance(cell, set) else str(cell)
