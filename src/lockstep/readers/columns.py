"""What a reader asks of a file, which column holds each part of that, and the rows that a parser gives back."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lockstep.errors import InputError, suggest

T = TypeVar("T")
HEAD_ROWS = 50  # how far to look for a header or a delimiter
SAMPLE_ROWS = 200  # the rows of each file from which its layout is worked out
ALL_COLUMNS = "<all columns>"  # the name of a kept column whose cell is the whole row, as a dict

_ID_ENDINGS = (" id", "id", " #", "#", " idx", " no", " num", "")
GROUP_NAMES = tuple(noun + ending for noun in ("sentence", "sent") for ending in _ID_ENDINGS)
GROUP_NAMES += ("sentence number", "sentence index", "sid", "group", "doc id", "document id", "id")


@dataclass(frozen=True)
class Column:
    """A column to read."""

    key: str  # the task key that chooses it, such as "text" or "label"
    name: str | int | None = None  # that key's value: a name, or a number from 0
    usual_names: tuple[str, ...] = ()  # to look for if `name` is None, in order of preference; the default is `key`
    is_input: bool = False  # whether every row must have it, as it must have its text
    is_number: bool = False  # whether a comma in it may be a decimal mark
    is_incidental: bool = False  # whether it is read only at times, so that a row's number must not depend on it
    default: Any = None  # the cell of an optional column, where a file lacks the column
    if_absent: str = ""  # what it means if a file has none of the `usual_names`

    @property
    def is_numbered(self) -> bool:
        return isinstance(self.name, int)


@dataclass(frozen=True)
class Request:
    """What to read from a file. It also helps to tell the file's format, delimiter and header."""

    columns: tuple[Column, ...]  # those that the file must have, starting with the texts
    optional: tuple[Column, ...] = ()
    annotation: str | None = None  # `DocReader.annotation`, or None if no label is read
    words: bool = False  # whether the text may come cut into words
    labels: tuple[str, ...] = ()  # the task key `labels`
    whole_rows: bool = False  # whether `Row.whole` is wanted

    @property
    def all_columns(self) -> tuple[Column, ...]:
        return self.columns + self.optional

    @property
    def defaults(self) -> list[Any]:
        """The cells of the optional columns, in a format that cannot have them."""
        return [column.default for column in self.optional]

    @property
    def is_numbered(self) -> bool:
        return bool(self.columns) and all(column.is_numbered for column in self.columns)

    @property
    def is_lone_input(self) -> bool:
        """With one input and no label, data that has only one column leaves no doubt."""
        return len(self.columns) == 1 and self.columns[0].is_input

    def column(self, key: str) -> Column | None:
        return next((column for column in self.all_columns if column.key == key), None)


class Row(NamedTuple):
    """What the reader of a format yields."""

    line: int
    cells: list[Any]  # one for each of `Request.all_columns`
    names: Sequence[Any] = ()  # of all columns in the file
    remarks: tuple[str, ...] = ()  # for `Meta.remarks`
    advice: str = ""  # for the end of any error about this row
    whole: Sequence[Any] = ()  # one cell for each of `names`, if the request has `whole_rows`


def fault(file: Path | str, line: int, problem: object) -> InputError:
    return InputError(f"{file}, line {line}: {problem}")


def peek(
    rows: Iterator[T], count: int = SAMPLE_ROWS, only: Callable[[T], bool] = lambda row: True
) -> tuple[list[T], Iterator[T]]:
    """The first `count` rows that pass `only`, from which a file's layout is worked out, and then all rows."""
    taken, head = [], []
    for row in rows:
        taken.append(row)
        if only(row):
            head.append(row)
        if len(head) == count:
            break
    return head, chain(taken, rows)


def is_blank(cells: Iterable[Any]) -> bool:
    return all(cell is None or cell == "" for cell in cells)


def has_content(cells: Iterable[Any]) -> bool:
    """Whether any cell holds more than white space."""
    return any(cell is not None and str(cell).strip() for cell in cells)


def matching(column: Column, names: Sequence[Any]) -> list[int]:
    """The places of those `names` that fit `column`. Case and spacing count only when there is an exact match."""
    for wanted in (column.usual_names or (column.key,)) if column.name is None else (str(column.name),):
        for spell in (str, loosely):
            if found := [i for i, name in enumerate(names) if name is not None and spell(name) == spell(wanted)]:
                return found
    return []


def position(column: Column, names: Sequence[Any], where: str) -> int:
    if isinstance(column.name, int):
        if not 0 <= column.name < len(names):
            raise InputError(
                f"{where}: `{column.key}` is column {column.name}, but the columns are 0 to {len(names) - 1}."
            )
        return column.name
    found = matching(column, names)
    if not found:
        raise no_column(column, names, where)
    if len(found) > 1:
        raise InputError(f"{where}: {len(found)} columns are called {names[found[0]]!r}. Rename all but one.")
    return found[0]


def optional_position(column: Column, names: Sequence[Any]) -> int | None:
    try:
        return position(column, names, "")
    except InputError:
        return None


def positions(request: Request, names: Sequence[Any], where: str) -> list[int | None]:
    """The place among `names` of each of the request's columns. None for an optional one that is not there."""
    required = [position(column, names, where) for column in request.columns]
    return [*required, *(optional_position(column, names) for column in request.optional)]


def no_column(column: Column, names: Iterable[Any], where: str) -> InputError:
    known = [str(name) for name in names if name not in (None, "")]
    if column.name is None:
        opening = f"{column.if_absent} Otherwise, " if column.if_absent else ""
        return InputError(f"{where}: {opening}set `{column.key}` to a column. {suggest('', known)}")
    return InputError(f"{where}: no column {column.name!r} for `{column.key}`. {suggest(column.name, known)}")


def names_found(columns: Sequence[Column], cells: Sequence[Any]) -> int:
    return sum(1 for column in columns if not column.is_numbered and matching(column, cells))


def pick_from_row(cells: Sequence[Any], request: Request, names: Sequence[Any], where: str) -> list[Any]:
    """The requested cells from a row that has `names` of its own."""
    places = zip(positions(request, names, where), request.all_columns, strict=True)
    return [column.default if at is None else cells[at] for at, column in places]


def pick_by_column(
    cells: Sequence[Sequence[Any] | None],
    request: Request,
    names: Sequence[Any],
    lines: range,
    keep_blank_rows: bool,
    whole: Sequence[Sequence[Any]] = (),
) -> Iterator[Row]:
    """The rows of a table that is stored by column.

    `cells` has each requested column, or None if it is absent. `whole` has all columns, for `Row.whole`.
    """
    absent = [(at, column.default) for at, column in enumerate(request.all_columns) if cells[at] is None]
    needed = [not column.is_incidental for column in request.columns or request.optional]
    for line, *row in zip(lines, *(column or [None] * len(lines) for column in cells), strict=True):
        if keep_blank_rows or not is_blank(compress(row, needed)):
            for at, default in absent:
                row[at] = default
            yield Row(line, row, names, whole=[column[line - lines.start] for column in whole])


def cells_by_name(row: Row, request: Request) -> dict[str, Any]:
    """All of a row's cells, in the file's order. A column with no name is `column_N`, unless it holds the only text."""
    names, whole = row.names, row.whole
    if not any(names):
        inputs = [column for column in request.columns if column.is_input]
        if len(whole) <= 1:  # the inputs are all that the row has
            return {input_name(column, len(inputs)): cell for column, cell in zip(inputs, row.cells, strict=False)}
        names = ["text" if [at] == [column.name for column in inputs] else None for at in range(len(whole))]
    cells: dict[str, Any] = {}
    for at, (name, cell) in enumerate(zip(names, whole, strict=True)):
        cells[f"column_{at}" if is_blank([name]) or str(name) in cells else str(name)] = cell
    return cells


def input_name(column: Column, inputs: int) -> str:
    """What to call one of so many `inputs`, where its file has no name for it."""
    return column.name if isinstance(column.name, str) else "text" if inputs == 1 else f"column_{column.name}"


def loosely(name: Any) -> str:
    """What is left of a column's name if case and spacing do not count."""
    return re.sub(r"[\s_\-\ufeff]+", " ", str(name)).strip().casefold()
