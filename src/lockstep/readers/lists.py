"""Cells that hold any number of texts, and the relevance of a query's candidates."""

from collections.abc import Sequence
from typing import Any

from lockstep.readers.cells import as_list, as_number, as_text


def _texts_in(cell: Any) -> list[str]:
    """A text such as "[1]" is printed like a list, but not like a list of texts."""
    items = as_list(cell)
    is_list = items is not None and (items is cell or all(isinstance(item, str) for item in items))
    return [as_text(item) for item in items or ()] if is_list else [as_text(cell)]


def as_texts(cell: Any) -> list[str] | None:
    """The texts in a cell that are not blank, or None."""
    return [text for text in _texts_in(cell) if text.strip()] or None


def as_candidates(cells: Sequence[Any]) -> list[str]:
    """The texts in the cells of a query's rows."""
    if not (texts := [text for cell in cells for text in _texts_in(cell)]):
        raise ValueError("the query has no candidates.")
    return texts


def as_relevance(cells: Sequence[Any]) -> list[float] | None:
    """The numbers in the cells of a query's rows, with 0 for those below it. None if no candidate is relevant."""
    items = [item for cell in cells for item in ([cell] if as_list(cell) is None else as_list(cell) or ())]
    numbers = [as_number({"true": 1, "false": 0}.get(str(item).strip().lower(), item)) for item in items]
    given = [max(number, 0.0) for number in numbers if number is not None]
    if given and len(given) < len(numbers):
        raise ValueError("some of this query's candidates have a relevance, and some have none.")
    return given if any(given) else None
