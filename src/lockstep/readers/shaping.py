"""From the cells that a file holds to rows whose values have the shapes that the fields ask for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from lockstep.errors import InputError
from lockstep.readers.cells import (
    UNLABELLED,
    as_candidates,
    as_grades,
    as_label,
    as_number,
    as_targets,
    as_text,
    as_texts,
    is_scalar,
    show,
)
from lockstep.readers.columns import Cells, has_content, is_blank
from lockstep.readers.groups import CellReader, grouped
from lockstep.readers.labels import LabelCells
from lockstep.readers.limits import MAX_SPANS, SAMPLE_ROWS
from lockstep.readers.lines import fault
from lockstep.readers.offset_units import OffsetUnit
from lockstep.readers.passages import as_plain, title_field
from lockstep.readers.rows import Field, OwnShape, Row, Shape, Words
from lockstep.readers.side_columns import with_side_columns
from lockstep.readers.spans import (
    OVERLAPPING,
    as_answers,
    located_answers,
    marked_span,
    offset_unit,
    span_items,
    tags_from_spans,
)
from lockstep.readers.unannotated import EMPTY, with_empty_stretches_remarked
from lockstep.readers.words import as_tags, as_words

Converter = Callable[[Any], Any]

_CONVERTERS: dict[Shape | OwnShape, Converter] = {
    Shape.TEXT: as_text,
    Shape.NUMBER: as_number,
    Shape.WORDS: as_words,
    Shape.TEXTS: as_texts,
    Shape.CANDIDATES: as_candidates,
    Shape.RELEVANCE: as_grades,
    Shape.SCORES: as_grades,
    Shape.GROUP: as_label,
    Shape.CELL: lambda cell: None if cell != cell else cell,  # only NaN differs from itself
}


def shaped(read: CellReader, fields: Sequence[Field], file: str, group: str | int | None = None) -> Iterator[Row]:
    """One file's rows.

    Args:
        read: Gives the file's cells for any fields.
        fields: The values that each row must have.
        file: The file's name, for messages.
        group: The column that joins rows of one word each into sentences.
    """
    rows = _shaped(with_side_columns(read, fields), fields, file, group)
    lists = [at for at, field in enumerate(fields) if _may_be_a_list(field)]
    return with_empty_stretches_remarked(rows, lists[0]) if lists else rows


def _may_be_a_list(field: Field) -> bool:
    return not field.is_input if isinstance(field.shape, OwnShape) else field.shape in (Shape.LABELS, Shape.TAGS)


def _shaped(read: CellReader, fields: Sequence[Field], file: str, group: str | int | None) -> Iterator[Row]:
    if fields[0].shape is Shape.WORDS:
        rows = grouped(read, fields, file, group)
    else:
        rows = _with_label_columns(partial(_with_titles, partial(_with_defaults, read)), fields)
    sampled = any(f.shape in (Shape.LABEL, Shape.LABELS, Shape.TAGS) or isinstance(f.shape, OwnShape) for f in fields)
    head = list(islice(rows, SAMPLE_ROWS)) if sampled else []
    readers = [_reader(field, [cells[: i + 1] for _, cells in head]) for i, field in enumerate(fields)]
    unit = _offset_unit(head, fields)
    for line, cells in chain(head, rows):
        values: list[Any] = []
        remarks: list[str] = []
        for field, reader, cell in zip(fields, readers, cells, strict=True):
            try:
                values.append(None if _is_skipped(cell, field) else reader(cell, values, remarks))
            except ValueError as error:
                raise fault(file, line, f"in `{field.key}`, {error}") from None
        try:
            remarks += _match_to_texts(values, fields, unit)
        except ValueError as error:
            raise fault(file, line, error) from None
        yield Row(tuple(values), file, line, remarks=tuple(remarks))


def _reader(field: Field, head: list[Sequence[Any]]) -> Callable[[Any, Sequence[Any], list[str]], Any]:
    """As `OwnShape.value`, for any shape."""
    head = [cells for cells in head if not _is_skipped(cells[-1], field)]
    if isinstance(field.shape, OwnShape):
        return field.shape.for_file(head).value
    convert = _converter(field, [cells[-1] for cells in head])
    return lambda cell, before, remarks: convert(cell)


def _offset_unit(head: list[Cells], fields: Sequence[Field]) -> OffsetUnit | None:
    for i, field in enumerate(fields[1:], 1):
        if field.shape is Shape.TAGS and field.release != 2:
            return offset_unit((cells[i - 1], cells[i]) for _, cells in head)
    return None


def _is_skipped(cell: Any, field: Field) -> bool:
    if cell is UNLABELLED:
        return True
    if EMPTY in field.skip and not isinstance(field.column, tuple) and (cell == [] or is_blank([cell])):
        return True
    if field.skip and is_scalar(cell):
        with suppress(ValueError):
            return as_label(cell) in field.skip
    return False


def _with_defaults(read: CellReader, fields: Sequence[Field]) -> Iterator[Cells]:
    """Give a field its `default` in a file that lacks its column."""
    required = [field for field in fields if field.default is None]
    present = [field for field in fields if field.default is None or _can_read(read, [*required, field])]
    if len(present) == len(fields):
        return read(fields)
    return (
        (line, [cells[present.index(field)] if field in present else field.default for field in fields])
        for line, cells in read(present)
    )


def _can_read(read: CellReader, fields: Sequence[Field]) -> bool:
    try:
        next((cells for _, cells in read(fields) if has_content(cells)), None)
    except InputError:
        return False
    return True


def _with_titles(read: CellReader, fields: Sequence[Field]) -> Iterator[Cells]:
    """Read a `titled` field as a passage with its title."""
    for at, field in enumerate(fields):
        if field.titled:
            rows = read([*fields, title_field(field)])
            return ((line, [*c[:at], {"title": c[-1], "text": c[at]}, *c[at + 1 : -1]]) for line, c in rows)
    return read(fields)


def _with_label_columns(read: CellReader, fields: Sequence[Field]) -> Iterator[Cells]:
    """Read a field that has a column per label as one cell, which maps each label to its mark, or lists numbers."""
    for at, field in enumerate(fields):
        if isinstance(field.column, tuple):
            names, stop = list(map(str, field.column)), at + len(field.column)
            if len(field.names) == len(names) and set(field.names) != set(names):
                names = list(field.names)
            rows = read([*fields[:at], *(replace(field, column=each) for each in field.column), *fields[at + 1 :]])
            return ((line, [*c[:at], _marks(names, c[at:stop], field), *c[stop:]]) for line, c in rows)
    return read(fields)


def _marks(names: list[str], cells: Sequence[Any], field: Field) -> Any:
    if field.shape is Shape.NUMBER:
        return [None if _is_skipped(cell, field) else cell for cell in cells]
    return UNLABELLED if any(_is_skipped(cell, field) for cell in cells) else dict(zip(names, cells, strict=True))


class _SpanItems(list[Any]):
    """A tag cell that holds character spans."""


def _converter(field: Field, head: list[Any]) -> Converter:
    if field.shape in (Shape.LABEL, Shape.LABELS):
        cells = LabelCells(field, head)
        return cells.one if field.shape is Shape.LABEL else cells.several
    if field.shape is Shape.NUMBER and field.key == "label":
        return as_targets
    if field.passages or field.titled:
        return lambda cell: _CONVERTERS[field.shape](as_plain(cell))
    if field.shape is Shape.ANSWERS:
        return partial(as_answers, release=field.release)
    if field.shape is not Shape.TAGS:
        return _CONVERTERS[field.shape]
    if field.only_spans:
        return _as_spans
    # An empty list is a text with no entities in a file of spans, and an unlabelled row in a file of tags.
    has_tags = False
    with suppress(ValueError):
        has_tags = any(cell and span_items(cell) is None for cell in head)

    def convert(cell: Any) -> Any:
        items = span_items(cell)
        return as_tags(cell, field.names) if items is None or (has_tags and not items) else _SpanItems(items)

    return convert


def _as_spans(cell: Any) -> _SpanItems | None:
    items = span_items(cell)
    if items is None and as_tags(cell):
        raise ValueError(f"expected spans like [start, end, label], not {show(cell)}. For tags, set `kind: tagging`.")
    if (count := sum(len(marked_span(item).types) for item in items or ())) > MAX_SPANS:
        raise ValueError(f"there are {count:,} spans, and the limit is {MAX_SPANS:,}. Cut the text into rows.")
    return None if items is None else _SpanItems(items)


def _one_each(grades: list[float], candidates: list[str], field: Field) -> list[float]:
    """Only a column that may be left out can speak for a whole list."""
    if field.default is None or len(grades) > 1:
        raise ValueError(f"{len(candidates)} candidates, but {len(grades)} labels. Each candidate needs its relevance.")
    return grades * len(candidates)


def _match_to_texts(values: list[Any], fields: Sequence[Field], unit: OffsetUnit | None) -> list[str]:
    """Fit tags to the words before them, and answers to the context before them, in place. Returns remarks."""
    remarks: list[str] = []
    for i, field in enumerate(fields[1:], 1):
        text, label = values[i - 1 : i + 1]
        if isinstance(label, _SpanItems):
            if isinstance(text, Words):
                values[i - 1], values[i], remarks = tags_from_spans(text.text, label, unit)
                remarks = [remark for remark in remarks if not (field.only_spans and remark == OVERLAPPING)]
            elif label:
                raise ValueError("character spans need raw text, not a list of words. Set `text` to its column.")
            else:
                values[i] = None
        elif field.shape is Shape.TAGS and label and len(label) != len(text):
            raise ValueError(f"{len(text)} words, but {len(label)} tags.")
        elif field.shape in (Shape.RELEVANCE, Shape.SCORES) and label and len(label) != len(text):
            values[i] = _one_each(label, text, field)
        elif field.shape is Shape.ANSWERS and label:
            values[i], remarks = located_answers(label, text, field.release)
    return remarks
