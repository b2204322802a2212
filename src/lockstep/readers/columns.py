"""What is asked of a file, which column of a table holds each part of that, and which row is the header."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lockstep.errors import InputError, suggest
from lockstep.readers.limits import HEAD_ROWS
from lockstep.readers.lines import fault, peek
from lockstep.readers.options import ReadOptions

Cells = tuple[int, Sequence[Any]]  # a line number, and all that a table holds there
# What a file's label column says of a row.
Annotation = Literal["label", "labels", "values", "tags", "answers", "links", "grades"]

_ID_NAME = re.compile(r"(.* )?(ids?|[qpd]ids?|(query|doc|passage)ids?|docno)")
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
    default: Any = None  # the cell of an optional column, where a file lacks the column

    @property
    def is_numbered(self) -> bool:
        return isinstance(self.name, int)


@dataclass(frozen=True)
class Request:
    """What to read from a file. It also helps to tell the file's format, delimiter and header."""

    columns: tuple[Column, ...]  # those that the file must have, starting with the texts
    optional: tuple[Column, ...] = ()
    annotation: Annotation | None = None  # decides where an annotation tool keeps the label; None if none is read
    words: bool = False  # whether the text may come cut into words
    labels: tuple[str, ...] = ()  # the task key `labels`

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


def names_an_id(column: Any) -> bool:
    return bool(_ID_NAME.fullmatch(_loosely(column)))


def is_blank(cells: Iterable[Any]) -> bool:
    return all(cell is None or cell == "" for cell in cells)


def has_content(cells: Iterable[Any]) -> bool:
    """Whether any cell holds more than white space."""
    return any(cell is not None and str(cell).strip() for cell in cells)


def matching(column: Column, names: Sequence[Any]) -> list[int]:
    """The places of those `names` that fit `column`. Case and spacing count only when there is an exact match."""
    for wanted in (column.usual_names or (column.key,)) if column.name is None else (str(column.name),):
        for spell in (str, _loosely):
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
        return InputError(f"{where}: set `{column.key}` to a column. {suggest('', known)}")
    return InputError(f"{where}: no column {column.name!r} for `{column.key}`. {suggest(column.name, known)}")


def names_found(columns: Sequence[Column], cells: Sequence[Any]) -> int:
    return sum(1 for column in columns if not column.is_numbered and matching(column, cells))


def pick(rows: Iterator[Cells], request: Request, options: ReadOptions, path: Path) -> Iterator[Row]:
    """The requested cells from each row of a table."""
    head, rows = peek(rows, HEAD_ROWS, only=lambda row: has_content(row[1]))
    if not head:
        return
    header = _has_header(head, request, path) if options.header is None else options.header
    first_line, names = head[_header_row(head, request.columns) if header else 0]
    places = _positions(request, names, header, path, first_line)
    width, sources = len(names), list(zip(places, request.all_columns, strict=True))
    for line, cells in rows:
        if header and line <= first_line:
            continue
        if not has_content(cells):
            # In a table of several columns even a blank row has delimiters, so an empty line is no row there.
            if not (options.keep_blank_rows and (width == 1 or len(cells) > 1)):
                continue
            cells = [""] * width
        if len(cells) != width:
            expected = "1 column" if width == 1 else f"{width} columns"
            remedy = "Mend the row, or check `delimiter` and `quoting`."
            raise fault(path, line, f"expected {expected} as on line {first_line}, found {len(cells)}. {remedy}")
        repeats_header = header and width > 1 and cells == names  # as in files joined with `cat`
        if not repeats_header:
            yield Row(line, [column.default if at is None else cells[at] for at, column in sources], names)


def pick_from_row(cells: Sequence[Any], request: Request, names: Sequence[Any], where: str) -> list[Any]:
    """The requested cells from a row that has `names` of its own."""
    places = zip(positions(request, names, where), request.all_columns, strict=True)
    return [column.default if at is None else cells[at] for at, column in places]


def pick_by_column(
    cells: Sequence[Sequence[Any] | None], request: Request, names: Sequence[Any], lines: range, keep_blank_rows: bool
) -> Iterator[Row]:
    """The rows of a table that is stored by column. `cells` has each requested column, or None if it is absent."""
    absent = [(at, column.default) for at, column in enumerate(request.all_columns) if cells[at] is None]
    # A row's number must not depend on whether `slices` or `split_by` is read.
    needed = [column.key not in ("slices", "split_by") for column in request.columns or request.optional]
    for line, *row in zip(lines, *(column or [None] * len(lines) for column in cells), strict=True):
        if keep_blank_rows or not is_blank(compress(row, needed)):
            for at, default in absent:
                row[at] = default
            yield Row(line, row, names)


def _has_header(head: list[Cells], request: Request, path: Path) -> bool:
    """Columns that are chosen by name need a header, and those chosen by number usually have none."""
    (line, cells), columns = head[0], request.columns
    if not request.is_numbered or any(_is_named_in_first_row(column, head, request) for column in request.optional):
        return True
    if len(columns) == 1:
        return request.is_lone_input and list(cells) == [columns[0].key]
    if all(column.name in matching(replace(column, name=None), cells) for column in columns):
        raise fault(path, line, "this looks like a header. Set `header` to true, or to false.")
    return False


def _is_named_in_first_row(optional: Column, head: list[Cells], request: Request) -> bool:
    """Whether the first row names an `optional` column, beside the numbered ones. The ids of a `group` must repeat."""
    at = None if optional.is_numbered else optional_position(optional, head[0][1])
    if at is None or any(column.name == at for column in request.columns):
        return False
    below = [cells[at] for _, cells in head[1:] if at < len(cells)]
    return optional.key != "group" or len(set(below)) < len(below)


def _positions(request: Request, names: Sequence[Any], header: bool, path: Path, line: int) -> list[int | None]:
    if len(names) == 1 and request.is_lone_input and (request.is_numbered or not header):
        return [0, *(None for _ in request.optional)]
    if not header and not request.is_numbered:
        raise InputError(f"{path}: with `header: false`, give each column by its number from 0.")
    return positions(request, names if header else [None] * len(names), f"{path}, line {line}")


def _header_row(head: list[Cells], columns: Sequence[Column]) -> int:
    """The first row that has the most of the names. Failing that, the first that is wider than a title."""
    found = [names_found(columns, cells) for _, cells in head]
    if max(found):
        return found.index(max(found))
    for index, (_, cells) in enumerate(head):
        if sum(cell not in (None, "") for cell in cells) > 1:
            return index
    return 0


def _loosely(name: Any) -> str:
    return re.sub(r"[\s_\-\ufeff]+", " ", str(name)).strip().casefold()
