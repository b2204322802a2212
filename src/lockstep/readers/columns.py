"""Which column of a table holds each field, and which row is the header."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lockstep.errors import InputError, suggest
from lockstep.readers.lines import fault
from lockstep.readers.rows import Field, Shape

Cells = tuple[int, Sequence[Any]]  # a line number, and what the file holds there
INPUTS = (Shape.TEXT, Shape.WORDS, Shape.CANDIDATES)
HEAD_ROWS = 50  # how far to look for a header or a delimiter

# The columns that a field takes if the task names none, in order of preference. "" stands for the field's own key.
# A tagging file often has both `text` and `tokens`, and its tags go with the tokens.
_USUAL_NAMES = {
    Shape.WORDS: ("tokens", "words", "", "token", "word"),
    Shape.TAGS: ("tags", "ner_tags", "labels", "", "ner_tag", "tag", "entities", "ents", "spans"),
    Shape.LABEL: ("", "cats", "accept"),
    Shape.LABELS: ("", "labels", "tags", "cats", "accept"),
    Shape.RELEVANCE: ("", "labels", "relevance"),
    Shape.ANSWERS: ("", "answers", "answer"),
    Shape.GROUP: (
        *(
            f"{unit}{end}"
            for unit in ("sentence", "sent")
            for end in (" id", "id", " #", "#", " idx", " no", " num", "")
        ),
        *("sentence number", "sentence index", "sid", "", "doc id", "document id", "id"),
    ),
}


def is_lone_input(fields: Sequence[Field]) -> bool:
    """With one input and no label, data that has only one column leaves no doubt."""
    return len(fields) == 1 and fields[0].shape in INPUTS


def matching(field: Field, names: Sequence[Any]) -> list[int]:
    """The columns called as the field asks. Case and spacing count only when there is an exact match."""
    defaults = [name or field.key for name in _USUAL_NAMES.get(field.shape, ("",))]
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
        return InputError(f"{where}: set `{field.key}` to a column. {suggest('', known)}")
    return InputError(f"{where}: no column {field.column!r} for `{field.key}`. {suggest(field.column, known)}")


def names_found(fields: Sequence[Field], cells: Sequence[Any]) -> int:
    return sum(bool(matching(field, cells)) for field in fields if not isinstance(field.column, int))


def pick(rows: Iterator[Cells], fields: Sequence[Field], header: bool | None, path: Path | str) -> Iterator[Cells]:
    """The fields' cells from each row of a table. `rows` has no empty ones."""
    head = list(islice(rows, HEAD_ROWS))
    if not head:
        return
    numbered = all(isinstance(field.column, int) for field in fields)
    if header is None:
        header = not numbered or (is_lone_input(fields) and list(head[0][1]) == [fields[0].key])
        if not header and len(fields) > 1 and _looks_like_header(head[0][1], fields):
            raise fault(path, head[0][0], "this looks like a header. Set `header` to true, or to false.")
    start = _header_row(head, fields) if header else 0
    first_line, names = head[start]
    width = len(names)
    if width == 1 and is_lone_input(fields) and (numbered or not header):
        positions = [0]
    elif not header and not numbered:
        raise InputError(f"{path}: with `header: false`, give each column by its number from 0.")
    else:
        positions = [position(field, names, f"{path}, line {first_line}") for field in fields]
    repeated = names if header and width > 1 else None  # as in files joined with `cat`
    for line, cells in chain(head[start + header :], rows):
        if len(cells) != width:
            raise fault(
                path,
                line,
                f"expected {width} column{'s' * (width > 1)} as on line {first_line}, found {len(cells)}. "
                "Mend the row, or check `delimiter` and `quoting`.",
            )
        if cells != repeated:
            yield line, [cells[i] for i in positions]


def _header_row(head: list[Cells], fields: Sequence[Field]) -> int:
    """The first row that has the most of the names. Failing that, the first that is wider than a title."""
    found = [names_found(fields, cells) for _, cells in head]
    if max(found):
        return found.index(max(found))
    return next((i for i, (_, cells) in enumerate(head) if sum(c not in (None, "") for c in cells) > 1), 0)


def _looks_like_header(cells: Sequence[Any], fields: Sequence[Field]) -> bool:
    return all(field.column in matching(Field(field.key, field.shape), cells) for field in fields)


def _loosely(name: Any) -> str:
    return re.sub(r"[\s_\-\ufeff]+", " ", str(name)).strip().casefold()
