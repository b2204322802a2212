"""Text out of a file, compressed or not, never more of it at once than the limits allow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fsspec.compression import compr

from lockstep import registry
from lockstep.errors import InputError
from lockstep.readers.cells import MAX_ROW_CHARS, TOO_LONG
from lockstep.readers.columns import fault
from lockstep.readers.sources import COMPRESSIONS


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each line with its end, which is always a line feed."""
    with _opened(path, encoding) as file:
        number = 1
        try:
            line = file.readline(MAX_ROW_CHARS + 2).removeprefix("\ufeff")
            if line.count("\0") > 1:  # UTF-16 and some binary files happen to decode as UTF-8
                raise fault(path, 1, _not_text(encoding))
            while line:
                if len(line) > MAX_ROW_CHARS and line[MAX_ROW_CHARS] != "\n":
                    raise fault(path, number, f"the line is {TOO_LONG}.")
                if "\0" * 8 in line:
                    raise fault(path, number, "the file is damaged: it holds a run of zero bytes.")
                yield line
                number += 1
                line = file.readline(MAX_ROW_CHARS + 1)
        except UnicodeDecodeError as error:
            # Decoding runs a block ahead of the lines handed out.
            raise fault(path, number + error.object.count(b"\n", 0, error.start), _not_text(encoding, error)) from None


def read_start(path: Path, encoding: str | None, characters: int) -> str:
    with _opened(path, encoding) as file:
        return file.read(characters + 1).removeprefix("\ufeff")[:characters]


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    compression = COMPRESSIONS.get(path.suffix.lower())
    try:
        with path.open("rb") as raw:
            if raw.peek(2).startswith(b"\x1f\x8b"):
                compression = "gzip"
            with io.TextIOWrapper(_unpacked(raw, path, compression), encoding or "utf-8") as file:
                yield file
    except InputError:
        raise
    except UnicodeError as error:
        before = error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        raise fault(path, before + 1, _not_text(encoding, error)) from None
    except Exception as error:  # each compression has its own
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        if compression is None:
            raise
        raise InputError(f"{path} is not a whole {compression} file: {str(error)[:150]}.") from None


def _unpacked(raw: IO[bytes], path: Path, compression: str | None) -> IO[bytes]:
    """An archive may hold several files, so it takes an add-on to open one."""
    if ".tar" not in path.suffixes and path.suffix != ".tgz":
        for open_archive in registry.all_of("reading", str(compression)):
            return open_archive(raw, path)
        if compression in compr and compression != "zip":
            return compr[compression](raw, mode="rb")
    raise InputError(f"{path} cannot be read while it is packed this way. Unpack it.")


def _not_text(encoding: str | None, error: UnicodeError | None = None) -> str:
    if getattr(error, "reason", "") == "unexpected end of data":
        return "the file ends in the middle of a character. It is cut short, or needs the task's `encoding`."
    return (
        f"this is not {encoding or 'UTF-8'} text. "
        "Save the file as UTF-8, or set the task's `encoding` (such as cp1252 or utf-16)."
    )
