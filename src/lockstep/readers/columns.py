"""Which column of a table holds each field, and which row is the header."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from lockstep.errors import InputError, suggest
from lockstep.readers.limits import HEAD_ROWS
from lockstep.readers.lines import fault
from lockstep.readers.options import ReadOptions
from lockstep.readers.rows import Field, OwnShape, Shape

Cells = tuple[int, Sequence[Any]]  # a line number, and what the file holds there

_ID_ENDINGS = (" id", "id", " #", "#", " idx", " no", " num", "")
_SENTENCE_IDS = [noun + ending for noun in ("sentence", "sent") for ending in _ID_ENDINGS]
# The columns that a field takes if the task names none, in order of preference. "" stands for the field's own key.
# A tagging file often has both `text` and `tokens`, and its tags go with the tokens.
_USUAL_NAMES = {
    Shape.WORDS: ("tokens", "words", "", "token", "word"),
    Shape.TAGS: ("tags", "ner_tags", "labels", "", "ner_tag", "tag", "entities", "ents", "spans"),
    Shape.LABEL: ("", "cats", "accept"),
    Shape.LABELS: ("", "labels", "tags", "cats", "accept"),
    Shape.RELEVANCE: ("", "labels", "relevance"),
    Shape.SCORES: ("", "score", "relevance", "labels"),
    Shape.ANSWERS: ("", "answers", "answer"),
    Shape.START: ("", "answer_starts", "answers.answer_start", "answers_start", "start_char", "char_start", "start"),
    Shape.GROUP: (*_SENTENCE_IDS, "sentence number", "sentence index", "sid", "", "doc id", "document id", "id"),
}

_ID_NAME = re.compile(r"(.* )?(ids?|[qpd]ids?|(query|doc|passage)ids?|docno)")


class NoColumn(InputError):
    """A table lacks a column."""

    names: Sequence[str] = ()  # those that it has


def names_an_id(column: Any) -> bool:
    return bool(_ID_NAME.fullmatch(_loosely(column)))


def column_names(read: Callable[[Sequence[Field]], Iterator[Any]]) -> list[str]:
    """The names in a table's header or first record. Every reader lists them when asked for columns that it lacks."""
    try:
        next(read([Field("text", Shape.TEXT, "\0")] * 2), None)
    except NoColumn as error:
        return list(error.names)
    except InputError:
        pass  # it has no names, or a fault that a real reading reports
    return []


def is_lone_input(fields: Sequence[Field]) -> bool:
    """With one input and no label, data that has only one column leaves no doubt."""
    return len(fields) == 1 and fields[0].is_input


def is_blank(cells: Iterable[Any]) -> bool:
    return all(cell is None or cell == "" for cell in cells)


def has_content(cells: Iterable[Any]) -> bool:
    """Whether any cell holds more than white space."""
    return any(cell is not None and str(cell).strip() for cell in cells)


def matching(field: Field, names: Sequence[Any]) -> list[int]:
    """The columns called as the field asks. Case and spacing count only when there is an exact match."""
    usual = field.shape.usual_names if isinstance(field.shape, OwnShape) else _USUAL_NAMES.get(field.shape, ("",))
    defaults = [name or field.key for name in usual]
    for wanted in defaults if field.column is None else (str(field.column),):
        for spell in (str, _loosely):
            if found := [i for i, name in enumerate(names) if name is not None and spell(name) == spell(wanted)]:
                return found
    return []


def position(field: Field, names: Sequence[Any], where: str) -> int:
    if isinstance(field.column, int):
        if not 0 <= field.column < len(names):
            raise InputError(
                f"{where}: `{field.key}` is column {field.column}, but the columns are 0 to {len(names) - 1}."
            )
        return field.column
    found = matching(field, names)
    if not found:
        raise no_column(field, names, where)
    if len(found) > 1:
        raise InputError(f"{where}: {len(found)} columns are called {names[found[0]]!r}. Rename all but one.")
    return found[0]


def no_column(field: Field, names: Iterable[Any], where: str) -> InputError:
    known = [str(name) for name in names if name not in (None, "")]
    if field.column is None:
        error = NoColumn(f"{where}: set `{field.key}` to a column. {suggest('', known)}")
    else:
        error = NoColumn(f"{where}: no column {field.column!r} for `{field.key}`. {suggest(field.column, known)}")
    error.names = known
    return error


def names_found(fields: Sequence[Field], cells: Sequence[Any]) -> int:
    return sum(1 for field in fields if not field.is_numbered and matching(field, cells))


def pick(rows: Iterator[Cells], fields: Sequence[Field], options: ReadOptions, path: Path) -> Iterator[Cells]:
    """The fields' cells from each row of a table."""
    start, head = _start(rows)
    if not head:
        return
    header = _has_header(head[0], fields, path) if options.header is None else options.header
    first_line, names = head[_header_row(head, fields) if header else 0]
    if header:
        start = [(line, cells) for line, cells in start if line > first_line]
    positions = _positions(fields, names, header, path, first_line)
    width = len(names)
    for line, cells in _data_rows(chain(start, rows), width, options.keep_blank_rows):
        if len(cells) != width:
            expected = "1 column" if width == 1 else f"{width} columns"
            remedy = "Mend the row, or check `delimiter` and `quoting`."
            raise fault(path, line, f"expected {expected} as on line {first_line}, found {len(cells)}. {remedy}")
        repeats_header = header and width > 1 and cells == names  # as in files joined with `cat`
        if not repeats_header:
            yield line, [cells[i] for i in positions]


def _start(rows: Iterator[Cells]) -> tuple[list[Cells], list[Cells]]:
    """Take the first rows. Returns them all, and those that are not blank."""
    start, filled = [], []
    for row in rows:
        start.append(row)
        if has_content(row[1]):
            filled.append(row)
        if len(filled) == HEAD_ROWS:
            break
    return start, filled


def _data_rows(rows: Iterable[Cells], width: int, keep_blank_rows: bool) -> Iterator[Cells]:
    """In a table of several columns even a blank row has delimiters, so an empty line is no row there."""
    for line, cells in rows:
        if has_content(cells):
            yield line, cells
        elif keep_blank_rows and (width == 1 or len(cells) > 1):
            yield line, [""] * width


def _has_header(first_row: Cells, fields: Sequence[Field], path: Path) -> bool:
    """Columns that are chosen by name need a header, and those chosen by number usually have none."""
    line, cells = first_row
    if not all(field.is_numbered for field in fields):
        return True
    if len(fields) == 1:
        return is_lone_input(fields) and list(cells) == [fields[0].key]
    if all(field.column in matching(Field(field.key, field.shape), cells) for field in fields):
        raise fault(path, line, "this looks like a header. Set `header` to true, or to false.")
    return False


def _positions(fields: Sequence[Field], names: Sequence[Any], header: bool, path: Path, line: int) -> list[int]:
    numbered = all(field.is_numbered for field in fields)
    if len(names) == 1 and is_lone_input(fields) and (numbered or not header):
        return [0]
    if not header and not numbered:
        raise InputError(f"{path}: with `header: false`, give each column by its number from 0.")
    return [position(field, names, f"{path}, line {line}") for field in fields]


def _header_row(head: list[Cells], fields: Sequence[Field]) -> int:
    """The first row that has the most of the names. Failing that, the first that is wider than a title."""
    found = [names_found(fields, cells) for _, cells in head]
    if max(found):
        return found.index(max(found))
    for index, (_, cells) in enumerate(head):
        if sum(cell not in (None, "") for cell in cells) > 1:
            return index
    return 0


def _loosely(name: Any) -> str:
    return re.sub(r"[\s_\-\ufeff]+", " ", str(name)).strip().casefold()
