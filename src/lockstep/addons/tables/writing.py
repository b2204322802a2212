"""Write rows as CSV, TSV or Parquet. Memory does not grow with the rows."""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.errors import InputError
from lockstep.files import Spool
from lockstep.readers.sources import COMPRESSIONS, format_by_name

log = logging.getLogger(__name__)

Record = dict[str, Any]

ROWS_AT_ONCE = 4096
# A spreadsheet runs a cell that starts like this, unless it is a plain number or has nothing but signs.
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
HARMLESS = re.compile(r"[+-]?\d+(\.\d+)?|[+-]+|\+/-")
PROBABILITIES = pa.map_(pa.string(), pa.float64())
_ENCODERS = {
    only_ascii: json.JSONEncoder(
        default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x), ensure_ascii=only_ascii
    )
    for only_ascii in (True, False)
}


class SpooledTable(Spool[Record]):
    """A table's columns and their types are known only at the end, so its rows wait in a temporary file."""

    def __init__(self, columns: Iterable[str] = ()) -> None:
        super().__init__(ROWS_AT_ONCE)
        self._names = dict.fromkeys(columns)
        self._widest: Record = {}  # it orders the columns, since the row of an empty input lacks most of them

    def extend(self, rows: Iterable[Record]) -> None:
        for row in self.recording(rows):
            if row.keys() != self._widest.keys():
                self._names |= dict.fromkeys(row)
                self._widest = max(self._widest, row, key=len)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self._widest) | self._names)


def output_format(path: Path | None, formats: Sequence[str]) -> str:
    """The one of `formats` that the name asks for, or the first if it asks for none. No file belies its name."""
    name = format_by_name(path) if path else None
    if path and (name not in (None, *formats) or path.suffix.lower() in COMPRESSIONS):
        endings = " or ".join(f".{each}" for each in formats)
        raise InputError(f"output: {path.suffix} files cannot be written. Use {endings}.")
    return name or formats[0]


def as_json(value: Any, ensure_ascii: bool = True) -> str:
    """A kind of one's own may give arrays, and a kept column may hold dates."""
    return _ENCODERS[ensure_ascii].encode(value)


def _text(value: Any) -> str | None:
    if isinstance(value, list | tuple | dict):
        return as_json(value, ensure_ascii=False)
    return None if value is None else str(value)


def write_delimited(table: SpooledTable, file: TextIO, delimiter: str) -> None:
    """Lists and mappings become JSON. An apostrophe goes before a text that a spreadsheet would run as a formula."""
    columns = table.columns
    changed: Counter[str] = Counter()

    def cell(column: str, value: Any) -> str | None:
        if isinstance(value, str) and FORMULA.match(value) and not HARMLESS.fullmatch(value):
            changed[column] += 1
            return f"'{value}"
        return _text(value)

    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(cell(name, name) for name in columns)
    writer.writerows([cell(name, row.get(name)) for name in columns] for chunk in table.chunks() for row in chunk)
    if changed:
        by_column = ", ".join(f"{count:,} in `{name}`" for name, count in changed.items())
        log.warning(
            f"a spreadsheet would run {changed.total():,} of the cells as formulas ({by_column}), so each now starts "
            "with an apostrophe. A .jsonl or .parquet output keeps every text as it is."
        )


def write_parquet(table: SpooledTable, path: Path) -> None:
    types: dict[str, Any] = dict.fromkeys(table.columns, pa.null())
    for chunk in table.chunks():
        types = {name: _widened(kind, [row.get(name) for row in chunk]) for name, kind in types.items()}
    with pq.ParquetWriter(path, pa.schema({name: kind or pa.string() for name, kind in types.items()})) as writer:
        for chunk in table.chunks():
            cells = {
                name: [row.get(name) if kind else _text(row.get(name)) for row in chunk] for name, kind in types.items()
            }
            writer.write_table(pa.table(cells, schema=writer.schema))


def _widened(kind: Any, cells: list[Any]) -> Any:
    """The Arrow type that holds both `kind` and `cells`. None stands for cells of mixed types, written as text."""
    if kind is None:
        return None
    mappings = [cell for cell in cells if isinstance(cell, dict)]
    is_map = mappings and all(isinstance(value, float) for cell in mappings for value in cell.values())
    try:
        found = pa.array(cells, PROBABILITIES if is_map else None).type
        schemas = [pa.schema({"cell": each}) for each in (kind, found)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowException, OverflowError):
        return None
