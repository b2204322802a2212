"""Write results as JSON lines, JSON, CSV, TSV or Parquet, by the file's name. Memory does not grow with the rows."""

import json
import logging
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TextIO

from lockstep.addons.predict.import_files import Answered, Doccano, LabelStudio, Tool, make_room
from lockstep.addons.predict.results import result_keys
from lockstep.addons.tables.writing import Record, SpooledTable, as_json, output_format, write_delimited, write_parquet
from lockstep.files import replacing
from lockstep.tasks.base import Task
from lockstep.tasks.regression import ByColumn

log = logging.getLogger(__name__)

# The types of file for each `format`. Label Studio takes no JSON lines, and doccano takes spans in nothing else.
FORMATS = {None: ("jsonl", "json", "csv", "tsv", "parquet"), "doccano": ("jsonl",), "label_studio": ("json",)}


def check_format(tool: Tool | None, path: Path | None, tasks: Mapping[str, Task]) -> None:
    """Refuse what `write_output` would, before any work is done."""
    output_format(path, FORMATS[tool])
    if tool:
        (Doccano if tool == "doccano" else LabelStudio)(tasks)


def write_output(
    rows: Iterable[Answered],
    path: Path | None,
    tasks: Mapping[str, Task],
    tool: Tool | None = None,
    several_tasks: bool = False,
) -> None:
    """Write each row's kept cells and its results, plainly or as the import file of an annotation `tool`."""
    if tool is None:
        taken = {"tasks"} if several_tasks else {key for task in tasks.values() for key in result_keys(task)}
        plain = ((make_room(line.kept, taken if results else ()), results) for line, results in rows)
        return write_results(plain, path, several_tasks)
    if tool == "doccano":
        return _write_json(Doccano(tasks).records(rows), path, as_list=False)
    file = LabelStudio(tasks)
    _write_json(file.records(rows), path, as_list=True)
    if path and all(task.labels for task in tasks.values()):
        with replacing(config := path.with_suffix(".config.xml")) as partial:
            partial.write_text(file.labelling_config(), encoding="utf-8")
        log.info(f"Paste {config} into the project's Labeling Interface, under Code.")
    elif path:
        log.info('Give the project any Labeling Interface that has <Text name="text" value="$text"/>, and your labels.')


def write_results(results: Iterable[tuple[Record, Record]], path: Path | None, several_tasks: bool) -> None:
    """Write to `path`, which is replaced only when all went well, or else to the terminal.

    `results` has each input's line and kept cells, and its result for each task. With `several_tasks`, the tasks are
    named: under `tasks` in JSON, and as in `intent.score` in a table.
    """
    if (kind := output_format(path, FORMATS[None])) in ("jsonl", "json") or path is None:
        records = (
            cells | {"tasks": by_task} if several_tasks and by_task else next(iter(by_task.values()), {}) | cells
            for cells, by_task in results
        )
        return _write_json(records, path, as_list=kind == "json")
    with replacing(path) as partial, SpooledTable() as table:
        table.extend(_flat(*result, several_tasks) for result in results)
        if kind == "parquet":
            return write_parquet(table, partial)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            write_delimited(table, file, "," if kind == "csv" else "\t")


def _write_json(records: Iterable[Record], path: Path | None, as_list: bool) -> None:
    write = _write_list if as_list else _write_lines
    if path is None:
        return write(map(_as_json, records), sys.stdout)
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        write(map(_as_json, records), file)


def _as_json(record: Record) -> str:
    """JSON has no NaN and no infinity, which a kept column may hold, so they become null."""
    text = as_json(record)
    is_doubtful = "NaN" in text or "Infinity" in text
    return json.dumps(json.loads(text, parse_constant=lambda _: None)) if is_doubtful else text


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
