"""Text out of a file, gzipped or not, never more of it at once than the limits allow."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lockstep.errors import InputError
from lockstep.readers.limits import MAX_ROW_CHARS

TOO_LONG = f"longer than the limit of {MAX_ROW_CHARS:,} characters"


def fault(file: Path | str, line: int, problem: object) -> InputError:
    return InputError(f"{file}, line {line}: {problem}")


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
                yield line
                number += 1
                line = file.readline(MAX_ROW_CHARS + 1)
        except UnicodeDecodeError as error:
            # Decoding runs a block ahead of the lines handed out.
            raise fault(path, number + error.object.count(b"\n", 0, error.start), _not_text(encoding)) from None


def read_start(path: Path, encoding: str | None, characters: int) -> str:
    with _opened(path, encoding) as file:
        return file.read(characters + 1).removeprefix("\ufeff")[:characters]


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    try:
        with path.open("rb") as raw:
            zipped = raw.read(2) == b"\x1f\x8b" or path.suffix.lower() == ".gz"
        with (gzip.open if zipped else open)(path, "rt", encoding=encoding or "utf-8") as file:
            yield file
    except UnicodeError as error:
        before = error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        raise fault(path, before + 1, _not_text(encoding)) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _not_text(encoding: str | None) -> str:
    return (
        f"this is not {encoding or 'UTF-8'} text. "
        "Save the file as UTF-8, or set the task's `encoding` (such as cp1252 or utf-16)."
    )
