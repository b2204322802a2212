"""Write results as JSON lines, CSV, TSV or Parquet, by the file's name. Memory does not grow with the rows."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from lockstep.addons.tables.writing import Record, SpooledTable, as_json, write_delimited, write_parquet
from lockstep.errors import InputError
from lockstep.files import replacing
from lockstep.readers.sources import COMPRESSIONS, format_by_name
from lockstep.tasks.regression import ByColumn


def output_format(path: Path | None) -> str:
    """`csv`, `tsv` or `parquet` if the name says so, and otherwise `jsonl`."""
    name = format_by_name(path) if path else None
    if path and (name == "excel" or path.suffix.lower() in COMPRESSIONS):
        raise InputError(f"output: {path.suffix} files cannot be written. Use .csv, .tsv, .parquet or .jsonl.")
    return name if name in ("csv", "tsv", "parquet") else "jsonl"


def write_results(results: Iterable[tuple[Record, Record]], path: Path | None, several_tasks: bool) -> None:
    """Write to `path`, which is replaced only when all went well, or else to the terminal.

    `results` has each input's line and kept cells, and its result for each task. With `several_tasks`, the tasks are
    named: under `tasks` in JSON, and as in `intent.score` in a table.
    """
    if path is None:
        return _write_lines(results, sys.stdout, several_tasks)
    with replacing(path) as partial:
        if (kind := output_format(path)) == "jsonl":
            with partial.open("w", encoding="utf-8") as file:
                return _write_lines(results, file, several_tasks)
        with SpooledTable() as table:
            table.extend(_flat(*result, several_tasks) for result in results)
            if kind == "parquet":
                return write_parquet(table, partial)
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                write_delimited(table, file, "," if kind == "csv" else "\t")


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
            if isinstance(value, ByColumn):
                row |= {f"{column}.{part}": cell for part, cell in value.items()}
            else:
                row[column] = value.tolist() if hasattr(value, "tolist") else value
    return row
