"""Rows out of any source.

`sources` finds a task's files, and `formats` picks a reader for each. A reader yields the cells that the task's fields
ask for, as the file holds them. `shaping` turns those cells into the values of a `Row`. `queries` joins the rows
of each query, and `lookups` puts texts in place of their ids.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from lockstep.errors import InputError
from lockstep.readers.formats import read_file
from lockstep.readers.hub import class_names, read_hub
from lockstep.readers.lookups import with_texts
from lockstep.readers.plain import read_document
from lockstep.readers.queries import queries
from lockstep.readers.rows import Field, Row, Shape
from lockstep.readers.shaping import shaped
from lockstep.readers.sources import Source


def read(source: Source, fields: Sequence[Field]) -> Iterator[Row]:
    """Every row of `source`, lazily and always in the same order."""
    rows = with_texts(_examples, source, fields) if source.queries or source.corpus else _examples(source, fields)
    if (first := next(rows, None)) is None:
        raise InputError(f"{source} has no rows: it is empty, or holds only a header.")
    yield first
    yield from rows


def _examples(source: Source, fields: Sequence[Field]) -> Iterator[Row]:
    if any(field.shape is Shape.CANDIDATES and field.joining != "never" for field in fields):
        return queries(partial(read_ungrouped, source), fields, source.options.group)
    return read_ungrouped(source, fields)


def read_ungrouped(source: Source, fields: Sequence[Field]) -> Iterator[Row]:
    """As `read`, but a query's rows stay apart, and ids stay ids."""
    options = source.options
    if source.dataset:
        version = source.fingerprint() if source.files and not source.dataset.streaming else ""
        cells = partial(
            read_hub, source.dataset, where=str(source), version=version, keep_blank_rows=options.keep_blank_rows
        )
        yield from shaped(cells, fields, str(source), options.group)
        return
    for path, label in zip(source.files, source.classes, strict=True):
        reader = partial(read_file, path) if label is None else partial(read_document, path, label)
        yield from shaped(partial(reader, options=options), fields, str(path), options.group)


def records(table: Any, key: str) -> Iterator[Any]:
    """The rows of a DataFrame, a `datasets.Dataset` or a list, as dicts."""
    if hasattr(table, "notna"):  # pandas marks an empty cell in several ways
        if table.columns.has_duplicates:
            raise InputError(f"{key}: two columns are named {table.columns[table.columns.duplicated()][0]!r}.")
        return iter(table.astype(object).where(table.notna(), None).to_dict("records"))
    if hasattr(table, "features") and hasattr(table, "__len__"):
        rows = table.with_format(None)
        return ({column: class_names(cell, table.features[column]) for column, cell in row.items()} for row in rows)
    if isinstance(table, list | tuple):
        return iter(table)
    raise InputError(f"{key} is a {type(table).__name__}. Give a path, a DataFrame, a Dataset or a list of dicts.")
