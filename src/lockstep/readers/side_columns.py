"""Columns that a task does not name, and that complete its label where a file has them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from lockstep.errors import InputError
from lockstep.readers.cells import UNLABELLED, as_label, as_list, as_text
from lockstep.readers.columns import Cells, is_blank
from lockstep.readers.groups import CellReader
from lockstep.readers.limits import SAMPLE_ROWS
from lockstep.readers.rows import Field, Shape
from lockstep.readers.spans import span_items

ANNOTATOR = Field("annotator", Shape.CELL)
ANSWER_START = Field("answer_start", Shape.START)


def with_side_columns(read: CellReader, fields: Sequence[Field]) -> CellReader:
    """`read`, with label cells that include what the file's side columns say. Each read starts with `fields`."""
    for at, label in enumerate(fields):
        if label.release == 2 or isinstance(label.column, tuple):
            continue
        if label.shape is Shape.ANSWERS and _filled_rows(read, fields, ANSWER_START):
            read = _completed(read, at, ANSWER_START, _with_start)
        if label.shape in (Shape.LABELS, Shape.TAGS, Shape.ANSWERS):
            annotated = [cells[at] for cells in _filled_rows(read, fields, ANNOTATOR)]
            if _has_spans(annotated) if label.shape is Shape.TAGS else annotated:
                read = _completed(read, at, ANNOTATOR, _by_annotator)
    return read


def _filled_rows(read: CellReader, fields: Sequence[Field], side: Field) -> list[Sequence[Any]]:
    """Those of the first rows that have a value in the column `side`."""
    with suppress(InputError):  # there is no such column
        return [cells for _, cells in islice(read([*fields, side]), SAMPLE_ROWS) if not is_blank(cells[-1:])]
    return []


def _has_spans(cells: list[Any]) -> bool:
    with suppress(ValueError):  # the row's own error comes later, with its line
        return any(map(span_items, cells))
    return False


def _completed(read: CellReader, at: int, side: Field, complete: Callable[[Any, Any, Any], Any]) -> CellReader:
    """`complete` makes the cell at `at` from the text before it, that cell, and the one in the column `side`."""

    def read_completed(fields: Sequence[Field]) -> Iterator[Cells]:
        for line, (*cells, beside) in read([*fields, side]):
            if cells[at] is not UNLABELLED:
                cells[at] = complete(cells[at - 1], cells[at], beside)
            yield line, cells

    return read_completed


def _by_annotator(_text: Any, label: Any, annotator: Any) -> Any:
    """Label Studio's JSON-MIN and CSV have no label where nothing was marked, and where nobody has looked."""
    if not is_blank([label]):
        return label
    return UNLABELLED if is_blank([annotator]) else []


def _with_start(context: Any, answer: Any, start: Any) -> Any:
    """An answer's text and its offset, or a list of each, as the one cell that SQuAD would have."""
    with suppress(ValueError):  # the answer's own error comes later, with its line
        if (starts := as_list(start)) is not None and (texts := as_list(answer)) is not None:
            return {"text": list(texts), "answer_start": list(starts)}
        text, offset = as_label(answer), as_label(start)
        if text is None and offset == "-1":
            return []
        if text and as_text(context).count(text) > 1:  # an answer that occurs once needs no offset
            return {"text": answer, "answer_start": offset}
    return answer
