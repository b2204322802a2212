"""Excel workbooks."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.readers.columns import HEAD_ROWS, Cells, names_found, pick
from lockstep.readers.options import ReadOptions
from lockstep.readers.rows import Field


def read_excel(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    import openpyxl

    try:
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            if sheet := _choose_sheet(workbook.worksheets, fields, path):
                yield from pick(_rectangle(_rows(sheet)), fields, options.header, path)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever zipfile, zlib and the XML parser raise
        raise InputError(f"{path} cannot be read as an .xlsx workbook: {str(error)[:200]}") from None


def _choose_sheet(sheets: list[Any], fields: Sequence[Field], path: Path) -> Any:
    """The one sheet that has the columns. Reading several could mix test rows into training."""
    found = {}
    for sheet in sheets:
        if sheet.sheet_state == "visible" and (head := list(islice(_rows(sheet), HEAD_ROWS))):
            found[sheet] = max(names_found(fields, cells) for _, cells in head)
    best = [sheet for sheet, count in found.items() if count == max(found.values())]
    named = not all(isinstance(field.column, int) for field in fields)
    if len(best) > 1 and (found[best[0]] or not named):
        titles = ", ".join(repr(sheet.title) for sheet in best)
        raise InputError(f"{path}: the data could be in any of the sheets {titles}. Save each in its own file.")
    return best[0] if best else None


def _rows(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs record too small a size, which would cut off rows
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if any(cell is not None and str(cell).strip() for cell in cells):
            yield number, cells


def _rectangle(rows: Iterator[Cells]) -> Iterator[Cells]:
    """Rows end at their last filled cell, but a cell's column is never in doubt."""
    head = list(islice(rows, HEAD_ROWS))
    width = max(len(cells) for _, cells in head)
    for number, cells in chain(head, rows):
        yield number, [*cells, *[None] * width][:width]
