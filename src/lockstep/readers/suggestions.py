"""A model's suggestion is never read as a label, unless a person has confirmed it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lockstep.readers.columns import Request, Row, fault, optional_position

SUGGESTED_BY = "suggested_by"  # a column of the import file for doccano, which its export gives back
APPROVED = ".approved"
APPROVING = (
    "Mark each row as checked there, tick 'Export only approved documents', "
    f"and put {APPROVED} before the ending of that file's name, as in round2{APPROVED}.jsonl."
)


def is_approved(file: str) -> bool:
    return APPROVED in Path(file).suffixes


def without_suggestions(rows: Iterator[Row], request: Request, file: str) -> Iterator[Row]:
    """Pass `rows` on, and refuse a file whose columns show that its labels may be a model's."""
    checked: Sequence[Any] | None = None
    for row in rows:
        if row.names != checked:
            checked = row.names
            # Where the columns are given by number, a header is read as the first row.
            if problem := _problem(row.names or list(map(str, row.whole)), request, file):
                raise fault(file, row.line, problem)
        yield row


def _problem(names: Sequence[Any], request: Request, file: str) -> str | None:
    for column in request.columns if "prediction" in names else ():
        if column.key != "label" or (at := optional_position(column, names)) is None:
            continue
        if names[at] in ("entities", "relations"):
            return (
                f"`{names[at]}` stands beside `prediction`, so it holds a model's suggestions. Set `label` to the "
                "column that you have filled in. If you have checked every row of this one, remove `prediction`."
            )
        if names[at] == "prediction" and column.is_numbered and ("score" in names or "truncated" in names):
            return (
                f"column {at} is `prediction`, so it holds a model's suggestions. This file has a header: give `text` "
                "and `label` by name."
            )
    if SUGGESTED_BY not in names:
        return None
    if "Comments" not in names:  # which every export has
        return f"this file has a model's suggestions for doccano, and no labels. Import it into doccano. {APPROVING}"
    if not is_approved(file):  # a key would still be set when the next round's file comes
        return f"doccano's export does not tell a model's suggestions from labels that were confirmed. {APPROVING}"
    return None
