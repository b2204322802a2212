"""Write files so that a kill or a full disk leaves the old one whole, and keep long sequences out of memory."""

import json
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, Generic, Self, TypeVar

from lockstep.errors import InputError, LockstepError

T = TypeVar("T")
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


class Spool(Generic[T]):
    """Items that wait in a temporary file, `chunk_size` at a time, to be read again in order."""

    def __init__(self, chunk_size: int = 256) -> None:
        self._file: IO[bytes] = BytesIO()  # until the first chunk, so that only a rank that writes can fail
        self._chunk_size, self._chunks = chunk_size, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # closing repeats a write that has failed
            self._file.close()

    def recording(self, items: Iterable[T]) -> Iterator[T]:
        """Yield `items`, and add them to the file."""
        remaining = iter(items)
        while chunk := list(islice(remaining, self._chunk_size)):
            self._write(chunk)
            yield from chunk

    def _write(self, chunk: list[T]) -> None:
        try:
            if not self._chunks:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`__exit__` closes it)
            pickle.dump(chunk, self._file)
            self._file.flush()
        except OSError as error:
            self.__exit__()
            raise LockstepError(
                f"Cannot write a temporary file in {tempfile.tempdir or 'any folder'}: {error.strerror or error}. "
                "Free some space there, or set TMPDIR to another folder, and repeat the command."
            ) from None
        self._chunks += 1

    def chunks(self) -> Iterator[list[T]]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._chunks))

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self.chunks())
