"""Tables that are not saved as text: Parquet files and Excel workbooks."""

import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.errors import InputError
from lockstep.readers.columns import (
    HEAD_ROWS,
    Request,
    Row,
    has_content,
    is_blank,
    names_found,
    peek,
    pick_by_column,
    positions,
)
from lockstep.readers.delimited import SURVEY_ROWS, Cells, advice_on_first_row, pick, rows_to_skip
from lockstep.readers.sources import ReadOptions


def read_parquet(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    """Reads a batch of the wanted columns at a time."""
    try:
        # Without a buffer size, a whole row group is read at once, and some files have only one.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            wanted = [None if at is None else names[at] for at in positions(request, names, str(path))]
            present, line = [name for name in dict.fromkeys(wanted) if name is not None], 1
            for batch in file.iter_batches(1024, columns=None if request.whole_rows else present, use_threads=False):
                cells = [None if name is None else batch[name].to_pylist() for name in wanted]
                lines = range(line, line + len(batch))
                whole = [column.to_pylist() for column in batch.columns if request.whole_rows]
                rows = pick_by_column(cells, request, names, lines, options.keep_blank_rows, whole)
                if line == 1:  # pandas keeps a survey's further headers as rows
                    head = [(at, list(row.values())) for at, row in enumerate(batch[:SURVEY_ROWS].to_pylist(), 1)]
                    first = rows_to_skip(head, request, options, path) + 1
                for row in rows:
                    if row.line >= first:
                        yield row._replace(advice=advice_on_first_row(options)) if row.line == first else row
                line += len(batch)
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0][:200]}") from None


def read_excel(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    import openpyxl

    try:
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            if sheet := _choose_sheet(workbook.worksheets, request, path):
                yield from pick(_rectangle(_rows(sheet, options.keep_blank_rows)), request, options, path)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever zipfile, zlib and the XML parser raise
        raise InputError(f"{path} cannot be read as an .xlsx workbook: {str(error)[:200]}") from None


def _choose_sheet(sheets: list[Any], request: Request, path: Path) -> Any:
    """The one sheet that has the columns. Reading several could mix test rows into training."""
    found = {}
    for sheet in sheets:
        if sheet.sheet_state == "visible" and (head := list(islice(_rows(sheet), HEAD_ROWS))):
            found[sheet] = max(names_found(request.columns, cells) for _, cells in head)
    best = [sheet for sheet, count in found.items() if count == max(found.values())]
    if len(best) > 1 and (found[best[0]] or request.is_numbered):
        titles = ", ".join(repr(sheet.title) for sheet in best)
        raise InputError(f"{path}: the data could be in any of the sheets {titles}. Save each in its own file.")
    return best[0] if best else None


def _rows(sheet: Any, keep_spaces: bool = False) -> Iterator[Cells]:
    """The rows that hold something. A sheet often ends in thousands that have only a format."""
    sheet.reset_dimensions()  # some programs record too small a size, which would cut off rows
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if has_content(cells) or (keep_spaces and not is_blank(cells)):
            yield number, cells


def _rectangle(rows: Iterator[Cells]) -> Iterator[Cells]:
    """Rows end at their last filled cell, but a cell's column is never in doubt. Gaps become blank rows."""
    head, rows = peek(rows, HEAD_ROWS)
    width = max(len(cells) for _, cells in head)
    previous = 0
    for number, cells in rows:
        yield from ((skipped, [None] * width) for skipped in range(previous + 1, number))
        yield number, [cells[i] if i < len(cells) else None for i in range(width)]
        previous = number
