"""Write results as JSON lines, JSON, CSV, TSV or Parquet, by the file's name. Memory does not grow with the rows."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from lockstep.addons.tables.writing import Record, SpooledTable, as_json, output_format, write_delimited, write_parquet
from lockstep.files import replacing
from lockstep.tasks.regression import ByColumn

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet")


def write_results(results: Iterable[tuple[Record, Record]], path: Path | None, several_tasks: bool) -> None:
    """Write to `path`, which is replaced only when all went well, or else to the terminal.

    `results` has each input's line and kept cells, and its result for each task. With `several_tasks`, the tasks are
    named: under `tasks` in JSON, and as in `intent.score` in a table.
    """
    if path is None:
        return _write_lines(_as_json(results, several_tasks), sys.stdout)
    with replacing(path) as partial:
        if (kind := output_format(path, FORMATS)) in ("jsonl", "json"):
            with partial.open("w", encoding="utf-8") as file:
                return (_write_list if kind == "json" else _write_lines)(_as_json(results, several_tasks), file)
        with SpooledTable() as table:
            table.extend(_flat(*result, several_tasks) for result in results)
            if kind == "parquet":
                return write_parquet(table, partial)
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                write_delimited(table, file, "," if kind == "csv" else "\t")


def _as_json(results: Iterable[tuple[Record, Record]], several_tasks: bool) -> Iterator[str]:
    """JSON has no NaN and no infinity, which a kept column may hold, so they become null."""
    for cells, by_task in results:
        text = as_json(cells | {"tasks": by_task} if several_tasks else next(iter(by_task.values())) | cells)
        is_doubtful = "NaN" in text or "Infinity" in text
        yield json.dumps(json.loads(text, parse_constant=lambda _: None)) if is_doubtful else text


def _write_lines(records: Iterable[str], stream: TextIO) -> None:
    for record in records:
        stream.write(f"{record}\n")


def _write_list(records: Iterable[str], stream: TextIO) -> None:
    stream.write("[")
    for number, record in enumerate(records):
        stream.write(f"{',' if number else ''}\n  {record}")
    stream.write("\n]\n")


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
