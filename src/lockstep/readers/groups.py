"""Tables in which adjacent rows, of one word each, make a sentence."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice, pairwise
from typing import Any

from lockstep.errors import InputError
from lockstep.readers.cells import is_scalar
from lockstep.readers.columns import Cells, has_content, is_lone_input
from lockstep.readers.limits import MAX_ROW_CHARS, SAMPLE_ROWS, TOO_LONG
from lockstep.readers.lines import fault
from lockstep.readers.rows import Field, Shape

CellReader = Callable[[Sequence[Field]], Iterator[Cells]]
Keyed = tuple[Any, int, Sequence[Any]]  # a sentence's id, and one word's line and cells


def grouped(read: CellReader, fields: Sequence[Field], file: str, group: str | int | None) -> Iterator[Cells]:
    """A row per sentence.

    With no `group`, a table of single words is joined by a column with a usual name for a sentence's id, or else
    at its empty rows. A file to predict on need not have the `group` column.
    """
    by_id = [*fields, Field("group", Shape.GROUP, group)]
    if group is not None and not is_lone_input([field for field in fields if field.shape is not Shape.CELL]):
        return _joined(_by_id(read(by_id), file), fields, file)
    rows = _not_blank(read(fields))
    head = list(islice(rows, SAMPLE_ROWS))
    if len(head) > 1 and sum(_is_word(cells[0]) for _, cells in head) >= 0.9 * len(head):
        with suppress(InputError):  # there is no such column
            ids = [key for key, *_ in islice(_by_id(read(by_id), file), SAMPLE_ROWS)]
            if any(before == after for before, after in pairwise(ids)):
                return _joined(_by_id(read(by_id), file), fields, file)
        gaps = sum(after[0] > before[0] + 1 for before, after in pairwise(head))
        if gaps > len(head) / 100:
            # Within a run of adjacent lines, the line number less the row number is constant.
            runs = ((line - number, line, cells) for number, (line, cells) in enumerate(chain(head, rows)))
            return _joined(runs, fields, file)
    return read(fields)


def _not_blank(rows: Iterable[Cells]) -> Iterator[Cells]:
    """Among the rows of one example, a blank one is only a gap."""
    return ((line, cells) for line, cells in rows if has_content(cells))


def _is_word(cell: Any) -> bool:
    return is_scalar(cell) and len(str(cell).split()) < 2 and not str(cell).startswith(("['", '["'))


def _by_id(rows: Iterable[Cells], file: str) -> Iterator[Keyed]:
    """Some tables give the id only beside a sentence's first word."""
    key = None
    for line, (*cells, given) in _not_blank(rows):
        if given is not None and str(given).strip():
            key = given
        if key is None:
            raise fault(file, line, "the first row has no value for `group`.")
        yield key, line, cells


def _joined(rows: Iterable[Keyed], fields: Sequence[Field], file: str) -> Iterator[Cells]:
    for _, members in groupby(rows, key=lambda row: row[0]):
        lines, table, size = [], [], 0
        for _, line, cells in members:
            lines.append(line)
            table.append(cells)
            size += len(str(cells[0])) + 1
            if size > MAX_ROW_CHARS:
                raise fault(file, lines[0], f"the sentence is {TOO_LONG}. Does `group` name the right column?")
        columns = zip(*table, strict=True)
        try:
            example = [_one_cell(column, field) for column, field in zip(columns, fields, strict=True)]
        except ValueError as error:
            raise fault(file, lines[0], error) from None
        yield lines[0], example


def _one_cell(column: Sequence[Any], field: Field) -> Any:
    """What one sentence's rows hold for `field`: a list of their cells, or the value that they share."""
    if field.shape in (Shape.WORDS, Shape.TAGS):
        return [cell.strip(" ") if isinstance(cell, str) else cell for cell in column]
    return shared_cell(column, field, "sentence")


def shared_cell(column: Sequence[Any], field: Field, unit: str) -> Any:
    """The one value in the rows of a `unit`, some of which may leave it out."""
    given = [cell for cell in column if cell not in (None, "")] or [None]
    if any(cell != given[0] for cell in given):
        raise ValueError(f"the rows of this {unit} differ in `{field.key}`.")
    return given[0]
