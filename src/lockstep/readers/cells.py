"""From what a file holds to the value that a field's shape promises. A bad cell raises ValueError."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from lockstep.readers.columns import Cells
from lockstep.readers.limits import MAX_ROW_CHARS
from lockstep.readers.lines import TOO_LONG, fault
from lockstep.readers.rows import Field, Row, Shape

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?+""")
_PRINTED_LIST = re.compile(rf"[\[({{]\s*+(?:(?:{_ITEM.pattern})[,\s]*+)*+[\])}}]")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_show = reprlib.repr


def shaped(rows: Iterable[Cells], fields: Sequence[Field], file: str) -> Iterator[Row]:
    converters = [_CONVERTERS[field.shape] for field in fields]
    # Tags go with the words before them, and answers with the context before them.
    paired = [(i, _PAIRED[field.shape]) for i, field in enumerate(fields) if i and field.shape in _PAIRED]
    for line, cells in rows:
        values: list[Any] = []
        try:
            for convert, cell in zip(converters, cells, strict=True):
                values.append(convert(cell))
        except ValueError as error:
            raise fault(file, line, f"in `{fields[len(values)].key}`, {error}") from None
        try:
            for i, check in paired:
                if values[i]:
                    values[i] = check(values[i], values[i - 1])
        except ValueError as error:
            raise fault(file, line, error) from None
        yield Row(tuple(values), file, line)


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        if len(cell) > MAX_ROW_CHARS:
            raise ValueError(f"the text is {TOO_LONG}.")
        if not cell.isascii():
            cell.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        return cell
    if isinstance(cell, bytes):
        return _text(cell.decode())
    if isinstance(cell, list | tuple | dict):
        raise ValueError(f"expected one value, but found {_show(cell)}.")
    if cell is None or cell != cell:  # NaN is how pandas leaves a cell empty
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _label(cell: Any) -> str | None:
    label = _text(cell).strip()
    # pandas writes the labels 0 and 1 as 0.0 and 1.0 once any label in the column is empty.
    return label[:-2] if label.endswith(".0") and label[:-2].lstrip("-").isdecimal() else label or None


def _number(cell: Any) -> float | None:
    text = "" if cell is None else str(cell).strip()
    if not text:
        return None
    if _THOUSANDS.fullmatch(text):
        raise ValueError(f"{text!r} is ambiguous. Write {text.replace(',', '.')} or {text.replace(',', '')}.")
    try:
        number = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if "_" in text or not math.isfinite(number):
        raise ValueError(f"{_show(cell)} is not a finite number.")
    return number


def _listed(cell: Any) -> Sequence[Any] | None:
    """A list, also one printed into a cell by JSON, Python or NumPy (which leaves out the commas)."""
    if isinstance(cell, list | tuple):
        return cell
    text = _text(cell).strip()
    if not _PRINTED_LIST.fullmatch(text):
        return None
    with suppress(ValueError):
        return list(json.loads(text))
    with suppress(ValueError, SyntaxError):
        return [ast.literal_eval(item) for item in _ITEM.findall(text)]
    return None


def _labels(cell: Any) -> list[str]:
    if (items := _listed(cell)) is None:
        text = _text(cell).strip()
        items = re.split("[,;|]", text[1:-1] if text[:1] + text[-1:] == "[]" else text)
    return list(dict.fromkeys(filter(None, map(_label, items))))


def _words(cell: Any) -> list[str]:
    if isinstance(cell, str) and not cell.lstrip().startswith(("['", '["', "[]")):
        return _text(cell).split()  # "( 1 )" is a sentence, not a list
    items = _listed(cell)
    words = _text(cell).split() if items is None else [_text(item) for item in items]
    if sum(map(len, words)) > MAX_ROW_CHARS:
        raise ValueError(f"the text is {TOO_LONG}.")
    return words


def _tags(cell: Any) -> list[str] | None:
    items = _listed(cell)
    tags = _text(cell).split() if items is None else [_text(item).strip() for item in items]
    if any(tags) and not all(tags):
        raise ValueError(f"word {tags.index('') + 1} has no tag.")
    return tags if any(tags) else None


def _answers(cell: Any) -> list[tuple[str, int | None]] | None:
    if isinstance(cell, str) and (cell.strip() == "[]" or "answer_start" in cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell)
                break
    if not isinstance(cell, list | dict):
        return [(text, None)] if (text := _label(cell)) else None
    try:
        if isinstance(cell, dict) and isinstance(cell["text"], list):
            pairs = list(zip(cell["text"], cell.get("answer_start", [None] * len(cell["text"])), strict=True))
        else:
            items = [cell] if isinstance(cell, dict) else cell
            pairs = [(a["text"], a.get("answer_start")) if isinstance(a, dict) else (a, None) for a in items]
        return [(_text(text), None if start is None else int(start)) for text, start in pairs if _label(text)]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(f"expected answers with `text` and `answer_start`, not {_show(cell)}.") from None


def _one_per_word(tags: list[str], words: list[str]) -> list[str]:
    if len(tags) != len(words):
        raise ValueError(f"{len(words)} words, but {len(tags)} tags.")
    return tags


def _in_context(answers: list[tuple[str, int | None]], context: str) -> list[tuple[str, int]]:
    for text, start in answers:
        if text not in context:
            raise ValueError(f"the answer {_show(text)} is not in the context.")
        if start is not None and (start < 0 or not context.startswith(text, start)):
            raise ValueError(f"`answer_start` is {start}, but the context has {_show(text)} at {context.find(text)}.")
    return [(text, context.find(text) if start is None else start) for text, start in answers]


_CONVERTERS: dict[Shape, Callable[[Any], Any]] = {
    Shape.TEXT: _text,
    Shape.LABEL: _label,
    Shape.NUMBER: _number,
    Shape.LABELS: _labels,
    Shape.WORDS: _words,
    Shape.TAGS: _tags,
    Shape.ANSWERS: _answers,
}
_PAIRED: dict[Shape, Callable[[Any, Any], Any]] = {Shape.TAGS: _one_per_word, Shape.ANSWERS: _in_context}
