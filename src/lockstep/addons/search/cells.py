"""Cells that hold passages, grades or ids. A passage is a text, or a mapping such as {title, text}."""

import re
from contextlib import suppress
from typing import Any

from lockstep.readers.cells import as_list, as_number, as_text, parsed
from lockstep.readers.columns import loosely

TEXT_KEYS = ("text", "contents", "content", "passage", "passage_text", "body", "document", "query", "question")
_JUDGEMENTS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_ID_NAME = re.compile(r"(.* )?(ids?|[qpd]ids?|(query|doc|passage)ids?|docno)")


def as_texts(cell: Any) -> list[str]:
    """The text in a cell, or the texts in its list."""
    items = as_list(cell)
    # A text such as "[1]" is printed like a list, but not like a list of texts.
    if items is not None and (items is cell or all(isinstance(item, str) for item in items)):
        return [as_text(item) for item in items]
    return [as_text(cell)]


def as_grades(cell: Any) -> list[float] | None:
    """The number in a cell, or the numbers in its list. None if it has none."""
    listed = as_list(cell)
    items = [cell] if listed is None else listed
    numbers = [as_number(_JUDGEMENTS.get(str(item).strip().lower(), item)) for item in items]
    given = [number for number in numbers if number is not None]
    if given and len(given) < len(numbers):
        raise ValueError("some of this query's candidates have a relevance, and some have none.")
    return given or None


def as_plain(cell: Any) -> Any:
    """`cell`, with each mapping that holds a passage as its title, a space and its text."""
    with suppress(ValueError):  # a text may look like a mapping
        found = parsed(cell)
        if isinstance(found, dict) and (key := _text_key(found)):
            if isinstance(found[key], list):  # `datasets` gives a list of mappings as a mapping of lists
                titles = found.get("title") or [None] * len(found[key])
                return [titled(title, text) for title, text in zip(titles, found[key], strict=True)]
            return titled(found.get("title"), found[key])
        if isinstance(found, list | tuple) and any(isinstance(item, dict) and _text_key(item) for item in found):
            return [as_plain(item) for item in found]
    return cell


def titled(title: Any, text: Any) -> str:
    return " ".join(part for part in map(as_text, (title, text)) if part.strip())


def _text_key(mapping: dict[Any, Any]) -> str | None:
    return next((key for key in TEXT_KEYS if key in mapping), None)


def names_an_id(column: Any) -> bool:
    return bool(_ID_NAME.fullmatch(loosely(column)))
