"""JSON lines and JSON arrays.

Add-ons bring other layouts in their table `reading`: `json_document` makes a list of records of a whole file's value,
and `json_records` flattens each record.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lockstep import registry
from lockstep.errors import InputError
from lockstep.readers.cells import MAX_ROW_CHARS, UNLABELLED
from lockstep.readers.columns import (
    Column,
    Request,
    Row,
    fault,
    is_blank,
    matching,
    no_column,
    optional_position,
    pick_from_row,
    position,
)
from lockstep.readers.lines import read_lines, read_start
from lockstep.readers.sources import ReadOptions

MAX_JSON_DEPTH = 32  # lists and objects inside one another
MAX_JSON_CHARS = 200_000_000  # of a JSON array, which is loaded whole
_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels."


class Flat(NamedTuple):
    """A record whose keys are its columns."""

    record: Any
    labelled: bool = True
    remarks: tuple[str, ...] = ()  # for `Meta.remarks`


def read_jsonl(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    def records() -> Iterator[tuple[int, Any]]:
        lines = enumerate(read_lines(path, options.encoding), 1)
        return ((number, _parse(line.rstrip(), path, number)) for number, line in lines if line.strip())

    return _pick(records, request, path, options)


def read_json(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    first, _, rest = read_start(path, options.encoding, 2 * MAX_ROW_CHARS).strip().partition("\n")
    if not first or (rest and is_json(first)):  # JSON lines often go by the name `.json`
        return read_jsonl(path, request, options)
    text = read_start(path, options.encoding, MAX_JSON_CHARS + 1)
    if len(text) > MAX_JSON_CHARS:
        raise InputError(f"{path} is over the limit of {MAX_JSON_CHARS:,} characters. Save it as JSON lines.")
    document = _parse(text, path, 1)
    if isinstance(document, dict) and isinstance(document.get("data"), list):
        document = document["data"]
    for unpack in registry.all_of("reading", "json_document"):
        document = unpack(document, path)
    return _pick(lambda: enumerate(document if isinstance(document, list) else [document], 1), request, path, options)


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


def _pick(
    records: Callable[[], Iterable[tuple[int, Any]]], request: Request, path: Path, options: ReadOptions
) -> Iterator[Row]:
    """The requested values. A record may leave out a label, but some record in the file must have it."""
    objects, is_numbered = _ObjectCells(request, path), request.is_numbered
    tools = registry.all_of("reading", "json_records")
    flattened = tools[0](records, request).flattened if tools else partial(_as_it_is, request.column("label"))
    for line, found in records():
        try:
            record, labelled, remarks = Flat(found) if is_numbered else flattened(found)
        except ValueError as error:
            raise fault(path, line, error) from None
        if record in (None, "", []) or (isinstance(record, dict) and is_blank(record.values())):
            if options.keep_blank_rows:
                yield Row(line, [None] * len(request.all_columns))
        elif isinstance(record, dict):
            yield objects.row(record, line, labelled, remarks)
        else:
            cells = _unnamed_cells(record, request, f"{path}, line {line}")
            yield Row(line, cells, whole=record if isinstance(record, list) and is_numbered else ())
    objects.check_all_found()


def _as_it_is(label: Column | None, record: Any) -> Flat:
    """In Prodigy's records a label counts only if the `answer` accepts it."""
    match record:
        case {"_input_hash": _} | {"text": str(), "answer": "reject" | "ignore"} if label and label.name != "answer":
            raise ValueError("this is a record of Prodigy's, and the add-on for annotation tools is missing.")
    return Flat(record)


def _unnamed_cells(record: Any, request: Request, where: str) -> list[Any]:
    if isinstance(record, list) and request.is_numbered:
        return pick_from_row(record, request, [None] * len(record), where)
    if isinstance(record, str | list) and request.is_lone_input:
        return [record, *request.defaults]
    raise InputError(f"{where}: expected an object with named values, not a {type(record).__name__}.")


class _ObjectCells:
    """Finds the columns in one file's JSON objects, whose keys may differ from one object to the next."""

    MOST_REMEMBERED = 256  # so that memory stays constant if each object has keys of its own

    def __init__(self, request: Request, path: Path) -> None:
        self.request, self.columns, self.path = request, request.all_columns, path
        self.found: set[Column] = set()
        self.known_keys: dict[tuple[str, ...], list[str | None]] = {}  # for an object's keys, that of each column

    def row(self, record: dict[str, Any], line: int, labelled: bool, remarks: tuple[str, ...]) -> Row:
        names = tuple(record)
        keys = self.known_keys.get(names)
        if keys is None:
            keys = [self._key(column, names, f"{self.path}, line {line}") for column in self.columns]
            if len(self.known_keys) == self.MOST_REMEMBERED:
                self.known_keys.popitem()
            self.known_keys[names] = keys
        cells = [column.default if key is None else record[key] for column, key in zip(self.columns, keys, strict=True)]
        if not labelled and (label := self.request.column("label")):
            cells[self.columns.index(label)] = UNLABELLED
        return Row(line, cells, names, remarks, whole=list(record.values()) if self.request.whole_rows else ())

    def _key(self, column: Column, names: tuple[str, ...], where: str) -> str | None:
        # An object's keys have no order to count on, so a number is taken as a name.
        by_name = replace(column, name=None if column.name is None else str(column.name))
        if column not in self.request.columns:
            return None if (at := optional_position(by_name, names)) is None else names[at]
        if matching(column, names):
            key = names[position(by_name, names, where)]
        elif self.request.is_lone_input and column.is_numbered and len(names) == 1:
            key = names[0]
        elif column.is_input:
            raise no_column(column, names, where)
        else:
            return None
        self.found.add(column)
        return key

    def check_all_found(self) -> None:
        names = dict.fromkeys(name for each in self.known_keys for name in each)
        for column in self.request.columns:
            if names and column not in self.found:
                raise no_column(column, names, str(self.path))
