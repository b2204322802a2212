"""Errors that are shown as one short message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class LockstepError(Exception):
    """A failure whose message says all that the user needs."""

    on_all_ranks = False  # then rank 0 alone reports it


class InputError(LockstepError, ValueError):
    """A setting or a file is wrong. The message names the key, or the file and line."""


class OutOfMemory(LockstepError, RuntimeError):
    """A GPU has no memory left. The message says what to lower."""

    inputs = 0  # how many the pass had, if fewer would take less memory


class Exit(SystemExit):
    """End with this exit code. The reason has been given already."""

    code: int


def suggest(wrong: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or lists the names."""
    names = [str(name) for name in known]
    if close := get_close_matches(str(wrong), names, n=1):
        return f"Did you mean {close[0]!r}?"
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return f"Choose from: {', '.join(name[:40] for name in names[:12])}{more}."
