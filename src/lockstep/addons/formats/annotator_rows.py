"""Label Studio's JSON-MIN and CSV have a row for each annotation. A task's rows become one, as in its JSON export."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from lockstep.addons.formats.annotators import ANSWERS, Results, agreed_results
from lockstep.readers.cells import as_number, parsed
from lockstep.readers.columns import Column, Request, Row, is_blank

_ABOUT = tuple(Column(key) for key in ("id", "annotation_id", "annotator", "updated_at"))
_VOTED_ON = ("label", "labels", "values", "tags", "answers")


def voted_rows(parse: Callable[[Request], Iterator[Row]], request: Request) -> Iterator[Row]:
    width, texts = len(request.all_columns), sum(column.is_input for column in request.columns)
    rows = parse(replace(request, optional=request.optional + _ABOUT))
    for _, group in groupby(rows, key=lambda row: (row.cells[width], row.cells[:texts])):
        task = list(group)
        numbers = {str(row.cells[-3]) for row in task if not is_blank([row.cells[-2]])}
        if len(numbers) == len(task) > 1 and request.annotation in _VOTED_ON:
            with suppress(ValueError):  # a bad cell's own error comes later, with its line
                task = [_as_one_row(task, request)]
        yield from (row._replace(cells=row.cells[:width]) for row in task)


def _as_one_row(rows: list[Row], request: Request) -> Row:
    """Raises a ValueError unless there is one label column, with cells as Label Studio writes them."""
    (at,) = (at for at, column in enumerate(request.columns) if column.key == "label")
    annotations, cells = [], list(rows[0].cells)
    for row in rows:
        number, person, time = row.cells[-3:]
        about = {"id": int(as_number(number) or 0), "completed_by": person, "updated_at": time}
        annotations.append(about | {"result": _results(row.cells[at], request)})
    results, remarks = agreed_results(annotations, Request((), annotation=request.annotation))
    cells[at] = _cell([result["value"] for result in results or ()], request)
    return rows[0]._replace(cells=cells, remarks=remarks)


def _results(cell: Any, request: Request) -> Results:
    """What the JSON export has for a cell."""
    has_marks = request.annotation in ("tags", "answers")
    match parsed(cell):
        case blank if is_blank([blank]) or blank in ([], "[]"):
            return []
        case [{"start": _}, *_] as regions if has_marks:
            return [{"value": region} for region in regions]
        case (dict() as value) | [dict() as value] if not has_marks and value.keys() & set(ANSWERS):
            return [{"value": value}]
        case str() | int() | float() as value if not has_marks:
            return [{"value": {"number": as_number(value)} if request.annotation == "values" else {"choices": [value]}}]
    raise ValueError("not a cell of Label Studio's")


def _cell(values: list[dict[str, Any]], request: Request) -> Any:
    if request.annotation in ("tags", "answers"):
        return values
    return next((value[key] for value in reversed(values) for key in ANSWERS if key in value), None)
