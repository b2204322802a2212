"""JSON lines, JSON arrays and SQuAD."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.readers.annotation_tools import BinaryAnswers, flattened
from lockstep.readers.cells import UNLABELLED
from lockstep.readers.columns import Cells, is_blank, is_lone_input, matching, no_column, position
from lockstep.readers.limits import MAX_JSON_CHARS, MAX_JSON_DEPTH, MAX_ROW_CHARS
from lockstep.readers.lines import fault, read_lines, read_start
from lockstep.readers.options import ReadOptions
from lockstep.readers.rows import Field, OwnShape

_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels."


def read_jsonl(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    def records() -> Iterator[tuple[int, Any]]:
        lines = enumerate(read_lines(path, options.encoding), 1)
        return ((number, _parse(line.rstrip(), path, number)) for number, line in lines if line.strip())

    return _pick(records, fields, path, options)


def read_json(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    first, _, rest = read_start(path, options.encoding, 2 * MAX_ROW_CHARS).strip().partition("\n")
    if not first or (rest and is_json(first)):  # JSON lines often go by the name `.json`
        return read_jsonl(path, fields, options)
    text = read_start(path, options.encoding, MAX_JSON_CHARS + 1)
    if len(text) > MAX_JSON_CHARS:
        raise InputError(f"{path} is over the limit of {MAX_JSON_CHARS:,} characters. Save it as JSON lines.")
    document = _parse(text, path, 1)
    return _pick(lambda: enumerate(_records(document, path), 1), fields, path, options)


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise fault(path, line + error.lineno - 1, f"not valid JSON: {error.msg} (column {error.colno}).") from None
    except RecursionError:
        raise fault(path, line, _TOO_DEEP) from None
    except ValueError:
        raise fault(path, line, "a number has too many digits.") from None
    could_be_deep = text.count("[") + text.count("{") > MAX_JSON_DEPTH
    if could_be_deep and _nests_deeper(value, MAX_JSON_DEPTH):
        raise fault(path, line, _TOO_DEEP)
    return value


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children if isinstance(child, list | dict))


def _records(document: Any, path: Path) -> Iterator[Any]:
    if isinstance(document, dict) and isinstance(document.get("data"), list):
        document = document["data"]
    elif isinstance(document, dict) and document.keys() == {"classes", "annotations"}:  # a list of spaCy's tuples
        document = document["annotations"]
    for number, record in enumerate(document if isinstance(document, list) else [document], 1):
        if not (isinstance(record, dict) and isinstance(record.get("paragraphs"), list)):
            yield record
            continue
        try:
            yield from _squad_questions(record)
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"{path}, article {number}: each SQuAD paragraph needs a `context` and a list `qas`."
            ) from None


def _squad_questions(article: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for paragraph in article["paragraphs"]:
        for question in paragraph["qas"]:
            answers = [] if question.get("is_impossible") else question.get("answers")
            yield {"title": article.get("title"), **question, "context": paragraph["context"], "answers": answers}


def _pick(
    records: Callable[[], Iterable[tuple[int, Any]]], fields: Sequence[Field], path: Path, options: ReadOptions
) -> Iterator[Cells]:
    """The fields' values. A record may leave out a label, but some record in the file must have it."""
    objects = _ObjectCells(fields, path)
    label = next((field for field in fields if field.key == "label"), None)
    numbered = all(field.is_numbered for field in fields)
    flatteners = [field.shape.flattened for field in fields if isinstance(field.shape, OwnShape)]
    flatteners += [BinaryAnswers(records, label).flattened, partial(flattened, label=label)]
    for line, found in records():
        try:
            record, labelled = (found, True) if numbered else next(filter(None, (each(found) for each in flatteners)))
        except ValueError as error:
            raise fault(path, line, error) from None
        if record in (None, "", []) or (isinstance(record, dict) and is_blank(record.values())):
            if options.keep_blank_rows:
                yield line, [None] * len(fields)
        elif isinstance(record, dict):
            yield line, objects.cells(record, line, unlabelled=None if labelled else label)
        else:
            yield line, _unnamed_cells(record, fields, f"{path}, line {line}")
    objects.check_all_found()


def _unnamed_cells(record: Any, fields: Sequence[Field], where: str) -> list[Any]:
    if isinstance(record, list) and all(field.is_numbered for field in fields):
        return [record[position(field, record, where)] for field in fields]
    if isinstance(record, str | list) and is_lone_input(fields):
        return [record]
    raise InputError(f"{where}: expected an object with named values, not a {type(record).__name__}.")


class _ObjectCells:
    """Finds the fields in one file's JSON objects, whose keys may differ from one object to the next."""

    MOST_REMEMBERED = 256  # so that memory stays constant if each object has keys of its own

    def __init__(self, fields: Sequence[Field], path: Path) -> None:
        self.fields, self.path = fields, path
        self.found: set[Field] = set()
        self.known_keys: dict[tuple[str, ...], list[str | None]] = {}  # for an object's keys, that of each field

    def cells(self, record: dict[str, Any], line: int, unlabelled: Field | None) -> list[Any]:
        names = tuple(record)
        keys = self.known_keys.get(names)
        if keys is None:
            keys = [self._key(field, names, f"{self.path}, line {line}") for field in self.fields]
            if len(self.known_keys) == self.MOST_REMEMBERED:
                self.known_keys.popitem()
            self.known_keys[names] = keys
        cells = [field.default if key is None else record[key] for field, key in zip(self.fields, keys, strict=True)]
        if unlabelled:
            cells[self.fields.index(unlabelled)] = UNLABELLED
        return cells

    def _key(self, field: Field, names: tuple[str, ...], where: str) -> str | None:
        if matching(field, names):
            # An object's keys have no order to count on, so a number is taken as a name.
            column = None if field.column is None else str(field.column)
            key = names[position(Field(field.key, field.shape, column), names, where)]
        elif is_lone_input(self.fields) and field.is_numbered and len(names) == 1:
            key = names[0]
        elif field.is_input and field.default is None:
            raise no_column(field, names, where)
        else:
            return None
        self.found.add(field)
        return key

    def check_all_found(self) -> None:
        names = dict.fromkeys(name for each in self.known_keys for name in each)
        for field in self.fields:
            if names and field not in self.found and field.default is None:
                raise no_column(field, names, str(self.path))
