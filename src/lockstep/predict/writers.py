"""Write results as JSON lines, CSV, TSV or Parquet, by the file's name. Memory does not grow with the rows."""

import csv
import json
import logging
import pickle
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.errors import InputError
from lockstep.files import replacing
from lockstep.readers.options import COMPRESSIONS, format_by_name
from lockstep.tasks.base import Columns

log = logging.getLogger(__name__)

Record = dict[str, Any]
Chunks = Callable[[], Iterator[list[Record]]]

ROWS_AT_ONCE = 4096
# A spreadsheet runs a cell that starts like this, unless it is a plain number or has nothing but signs.
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
HARMLESS = re.compile(r"[+-]?\d+(\.\d+)?|[+-]+|\+/-")
PROBABILITIES = pa.map_(pa.string(), pa.float64())


def output_format(path: Path | None) -> str:
    """`csv`, `tsv` or `parquet` if the name says so, and otherwise `jsonl`."""
    name = format_by_name(path) if path else None
    if path and (name == "excel" or path.suffix.lower() in COMPRESSIONS):
        raise InputError(f"output: {path.suffix} files cannot be written. Use .csv, .tsv, .parquet or .jsonl.")
    return name if name in ("csv", "tsv", "parquet") else "jsonl"


def as_json(value: Any, ensure_ascii: bool = True) -> str:
    """A kind of one's own may give arrays, and a kept column may hold dates."""
    return json.dumps(
        value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x), ensure_ascii=ensure_ascii
    )


def write_results(results: Iterable[tuple[Record, Record]], path: Path | None, several_tasks: bool) -> None:
    """Write to `path`, which is replaced only when all went well, or else to the terminal.

    Args:
        results: For each input, its line and kept cells, and its result for each task.
        path: Its name decides the format.
        several_tasks: Whether to name the tasks: under `tasks` in JSON, and as in `intent.score` in a table.
    """
    if path is None:
        return _write_lines(results, sys.stdout, several_tasks)
    with replacing(path) as partial:
        if (kind := output_format(path)) == "jsonl":
            with partial.open("w", encoding="utf-8") as file:
                return _write_lines(results, file, several_tasks)
        # A table's columns and their types are known only at the end, so its rows wait in a temporary file.
        with tempfile.TemporaryFile() as spool:
            columns, chunks = _spooled((_flat(*result, several_tasks) for result in results), spool)
            if kind == "parquet":
                return _write_parquet(columns, chunks, partial)
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                _write_delimited(columns, chunks, file, "," if kind == "csv" else "\t")


def _write_lines(results: Iterable[tuple[Record, Record]], stream: TextIO, several_tasks: bool) -> None:
    for cells, by_task in results:
        record = cells | {"tasks": by_task} if several_tasks else next(iter(by_task.values())) | cells
        stream.write(as_json(record) + "\n")


def _flat(cells: Record, by_task: Record, several_tasks: bool) -> Record:
    row = dict(cells)
    for name, result in by_task.items():
        flags = {flag: flag in result for flag in ("truncated", "empty")}
        answers = {"prediction": result.get("prediction")} if flags["empty"] else result
        columns: Record = {"prediction": None} | answers | flags
        for key, value in columns.items():
            column = f"{name}.{key}" if several_tasks else key
            if isinstance(value, Columns):
                row |= {f"{column}.{part}": cell for part, cell in value.items()}
            else:
                row[column] = value.tolist() if hasattr(value, "tolist") else value
    return row


def _spooled(rows: Iterator[Record], spool: Any) -> tuple[list[str], Chunks]:
    """The columns of `rows`, and a function that reads the rows back from `spool` in chunks."""
    columns: dict[str, None] = {}
    widest: Record = {}  # it orders the columns, since the row of an empty input lacks most of them
    count = 0
    while chunk := list(islice(rows, ROWS_AT_ONCE)):
        columns |= {name: None for row in chunk for name in row}
        widest = max(widest, *chunk, key=len)
        pickle.dump(chunk, spool)
        count += 1

    def chunks() -> Iterator[list[Record]]:
        spool.seek(0)
        return (pickle.load(spool) for _ in range(count))

    return list(dict.fromkeys(widest) | columns), chunks


def _text(value: Any) -> str | None:
    if isinstance(value, list | tuple | dict):
        return as_json(value, ensure_ascii=False)
    return None if value is None else str(value)


def _write_delimited(columns: list[str], chunks: Chunks, file: TextIO, delimiter: str) -> None:
    """Lists and mappings become JSON. An apostrophe goes before a text that a spreadsheet would run as a formula."""
    changed: Counter[str] = Counter()

    def cell(column: str, value: Any) -> str | None:
        if isinstance(value, str) and FORMULA.match(value) and not HARMLESS.fullmatch(value):
            changed[column] += 1
            return f"'{value}"
        return _text(value)

    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(cell(name, name) for name in columns)
    writer.writerows([cell(name, row.get(name)) for name in columns] for chunk in chunks() for row in chunk)
    if changed:
        by_column = ", ".join(f"{count:,} in `{name}`" for name, count in changed.items())
        log.warning(
            f"a spreadsheet would run {changed.total():,} of the cells as formulas ({by_column}), so each now starts "
            "with an apostrophe. A .jsonl or .parquet output keeps every text as it is."
        )


def _write_parquet(columns: list[str], chunks: Chunks, path: Path) -> None:
    types: dict[str, Any] = dict.fromkeys(columns, pa.null())
    for chunk in chunks():
        types = {name: _widened(kind, [row.get(name) for row in chunk]) for name, kind in types.items()}
    with pq.ParquetWriter(path, pa.schema({name: kind or pa.string() for name, kind in types.items()})) as writer:
        for chunk in chunks():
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
