"""Cells that hold a passage or a list of them. A passage is a text, or a mapping such as {title, text}."""

from contextlib import suppress
from typing import Any

from lockstep.readers.cells import as_text, parsed
from lockstep.readers.rows import Field

TEXT_KEYS = ("text", "contents", "content", "passage", "passage_text", "body", "document", "query", "question")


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


def title_field(field: Field) -> Field:
    """The column that goes before `field`, if the table has it."""
    return Field(field.key, field.shape, "title", default="")


def _text_key(mapping: dict[Any, Any]) -> str | None:
    return next((key for key in TEXT_KEYS if key in mapping), None)
