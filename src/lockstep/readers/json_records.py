"""JSON lines, JSON arrays and SQuAD."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.readers.annotation_tools import flattened
from lockstep.readers.cells import UNLABELLED
from lockstep.readers.columns import INPUTS, Cells, is_lone_input, matching, no_column, position
from lockstep.readers.limits import MAX_JSON_CHARS, MAX_JSON_DEPTH, MAX_ROW_CHARS
from lockstep.readers.lines import fault, read_lines, read_start
from lockstep.readers.options import ReadOptions
from lockstep.readers.rows import Field

_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels."


def read_jsonl(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    lines = enumerate(read_lines(path, options.encoding), 1)
    return _pick(((n, _parse(line.rstrip(), path, n)) for n, line in lines if line.strip()), fields, path)


def read_json(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    first, _, rest = read_start(path, options.encoding, 2 * MAX_ROW_CHARS).strip().partition("\n")
    if not first or (rest and is_json(first)):  # JSON lines often go by the name `.json`
        return read_jsonl(path, fields, options)
    text = read_start(path, options.encoding, MAX_JSON_CHARS + 1)
    if len(text) > MAX_JSON_CHARS:
        raise InputError(f"{path} is over the limit of {MAX_JSON_CHARS:,} characters. Save it as JSON lines.")
    return _pick(enumerate(_records(_parse(text, path, 1), path), 1), fields, path)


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
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        level = [value]
        for _ in range(MAX_JSON_DEPTH):
            nested = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
            level = [child for children in nested for child in children if _nests(child)]
        if level:
            raise fault(path, line, _TOO_DEEP)
    return value


def _nests(value: Any) -> bool:
    return isinstance(value, list | dict)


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
            for paragraph in record["paragraphs"]:
                for question in paragraph["qas"]:
                    answers = [] if question.get("is_impossible") else question.get("answers")
                    yield {
                        "title": record.get("title"),
                        **question,
                        "context": paragraph["context"],
                        "answers": answers,
                    }
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"{path}, article {number}: each SQuAD paragraph needs a `context` and a list `qas`."
            ) from None


def _pick(records: Iterable[tuple[int, Any]], fields: Sequence[Field], path: Path) -> Iterator[Cells]:
    """The fields' values. A record may leave out a label, but some record in the file must have it."""
    unseen = set(fields)
    all_keys: dict[str, None] = {}
    line = 0

    @lru_cache(maxsize=256)
    def keys_for(names: tuple[str, ...]) -> list[str | None]:
        where = f"{path}, line {line}"
        if len(all_keys) < 256:
            all_keys.update(dict.fromkeys(names))
        keys: list[str | None] = []
        for field in fields:
            if matching(field, names):
                unseen.discard(field)
                # An object's keys have no order to count on, so a number is taken as a name.
                name = None if field.column is None else str(field.column)
                keys.append(names[position(Field(field.key, field.shape, name), names, where)])
            elif is_lone_input(fields) and isinstance(field.column, int) and len(names) == 1:
                unseen.discard(field)
                keys.append(names[0])
            elif field.shape in INPUTS:
                raise no_column(field, names, where)
            else:
                keys.append(None)
        return keys

    label = next((field for field in fields if field.key == "label"), None)
    numbered = all(isinstance(field.column, int) for field in fields)
    for line, found in records:
        try:
            record, labelled = (found, True) if numbered else flattened(found, label)
        except ValueError as error:
            raise fault(path, line, error) from None
        if isinstance(record, dict):
            if any(value is not None and value != "" for value in record.values()):
                cells = [None if key is None else record[key] for key in keys_for(tuple(record))]
                yield (
                    line,
                    [c if labelled or f is not label else UNLABELLED for f, c in zip(fields, cells, strict=True)],
                )
        elif record is None or record == "" or record == []:
            continue
        elif isinstance(record, list) and numbered:
            yield line, [record[position(field, record, f"{path}, line {line}")] for field in fields]
        elif isinstance(record, str | list) and is_lone_input(fields):
            yield line, [record]
        else:
            raise fault(path, line, f"expected an object with named values, not a {type(record).__name__}.")
    for field in fields:
        if all_keys and field in unseen:
            raise no_column(field, all_keys, str(path))
