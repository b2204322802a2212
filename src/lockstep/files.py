"""Write files so that a kill or a full disk leaves the old one whole."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lockstep.errors import InputError, LockstepError

RUN_RECORD = "provenance.json"  # marks a run's folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a sibling to write to, then put it in `path`'s place. One writer at a time per path."""
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
        yield path
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise LockstepError(f"Cannot write {path}: {error.strerror or error}.") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, *keys: str) -> Any:
    """The content of a JSON file, which must have `keys` at its top."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} is damaged: it is cut short, or is not JSON.") from None
    for key in keys:
        if not (isinstance(content, dict) and key in content):
            raise InputError(f"{path} is damaged, or not written by Lockstep: it has no {key!r}.")
    return content
