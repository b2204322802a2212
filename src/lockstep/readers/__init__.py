"""Rows out of any source. Each format's module finds the cells, and `cells` gives them their shape."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lockstep.errors import InputError
from lockstep.readers.cells import shaped
from lockstep.readers.formats import read_file
from lockstep.readers.hub import read_hub
from lockstep.readers.plain import read_document
from lockstep.readers.rows import Field, Row

if TYPE_CHECKING:
    from lockstep.readers.sources import Source


def read(source: "Source", fields: Sequence[Field]) -> Iterator[Row]:
    """Every row of `source`, lazily and always in the same order."""
    rows = _rows(source, fields)
    if (first := next(rows, None)) is None:
        raise InputError(f"{source} has no rows: it is empty, or holds only a header.")
    yield first
    yield from rows


def _rows(source: "Source", fields: Sequence[Field]) -> Iterator[Row]:
    if source.dataset:
        version = source.fingerprint() if source.files and not source.dataset.streaming else ""
        yield from shaped(read_hub(source.dataset, fields, str(source), version), fields, str(source))
        return
    for path, label in zip(source.files, source.classes, strict=True):
        if label is None:
            yield from shaped(read_file(path, fields, source.options), fields, str(path))
        else:
            yield from shaped(read_document(path, label, fields, source.options), fields, str(path))
