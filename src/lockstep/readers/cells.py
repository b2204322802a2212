"""One cell as a text, a label, a number or a list. A bad cell raises ValueError."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import regex

from lockstep.readers.limits import MAX_ROW_CHARS, TOO_LONG

UNLABELLED = object()  # stands in for the label of a row that an annotator skipped or rejected

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?+(?:e[+-]\d++)?+""")
_PRINTED_LIST = re.compile(rf"[\[({{]\s*+(?:(?:{_ITEM.pattern})[,\s]*+)*+[\])}}]")
_PRINTED_ARRAY = re.compile(r"(?:array|tensor)\((\[.*\])[^\[\]]*\)", re.DOTALL)
_NESTED = re.compile(r"""\s*(?:\[\s*)?\{\s*(?:"[^"]*"|'[^']*'|\w+)\s*:|\s*\[\s*[\[(]\s*[\d"']""")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_JUDGEMENTS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_VISIBLE = regex.compile(r"[^\s\p{Cc}\p{Cf}]")
show = reprlib.repr


def as_text(cell: Any) -> str:
    if isinstance(cell, str):
        if len(cell) > MAX_ROW_CHARS:
            raise ValueError(f"the text is {TOO_LONG}.")
        if not cell.isascii():
            cell.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        return cell
    if isinstance(cell, bytes):
        return as_text(cell.decode())
    if isinstance(cell, list | tuple | dict):
        raise ValueError(f"expected one value, but found {show(cell)}.")
    if cell is None or cell != cell:  # NaN is how pandas leaves a cell empty
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def is_empty_text(value: Any) -> bool:
    """Whether a text, or each text in a list, has only white space and invisible marks such as a zero-width space."""
    if isinstance(value, list | tuple):
        return all(map(is_empty_text, value))
    return value is None or (isinstance(value, str) and not _VISIBLE.search(value))


def as_label(cell: Any) -> str | None:
    label = as_text(cell).strip()
    # pandas writes the labels 0 and 1 as 0.0 and 1.0 once any label in the column is empty.
    if label.endswith(".0") and label[:-2].lstrip("-").isdecimal():
        return label[:-2]
    return label or None


def as_number(cell: Any) -> float | None:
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
        raise ValueError(f"{show(cell)} is not a finite number.")
    return number


def as_targets(cell: Any) -> float | tuple[float | None, ...] | None:
    """A number, or the numbers in a list. None if there is none."""
    items = as_list(cell) if isinstance(cell, list | tuple) or str(cell).lstrip().startswith("[") else None
    if items is None:
        return as_number(cell)
    numbers = tuple(map(as_number, items))
    if all(number is None for number in numbers):
        return None
    return numbers if len(numbers) > 1 else numbers[0]


def is_scalar(cell: Any) -> bool:
    return not isinstance(cell, list | tuple | dict)


def as_list(cell: Any) -> Sequence[Any] | None:
    """A list, also one printed into a cell by JSON, Python or NumPy (which leaves out the commas). Else None."""
    if isinstance(cell, list | tuple):
        return cell
    text = as_text(cell).strip()
    if array := _PRINTED_ARRAY.fullmatch(text):
        text = array[1]
    if not _PRINTED_LIST.fullmatch(text):
        return None
    with suppress(ValueError):
        return list(json.loads(text))
    with suppress(ValueError, SyntaxError):
        return [ast.literal_eval(item) for item in _ITEM.findall(text)]
    return None


def parsed(cell: Any) -> Any:
    """The mapping or nested list that JSON or Python printed into a cell. Any other cell is returned as it is."""
    if not (isinstance(cell, str) and _NESTED.match(cell)):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    raise ValueError(f"{show(cell)} looks like a mapping or a nested list, but is neither JSON nor Python.")


def as_texts(cell: Any) -> list[str] | None:
    """The texts in a cell that are not blank, or None."""
    return [text for text in _texts_in(cell) if text.strip()] or None


def as_candidates(cell: Any) -> list[str]:
    """The texts in a cell. A blank one stays, so that each has its label."""
    texts = _texts_in(cell)
    if not texts:
        raise ValueError("the query has no candidates.")
    return texts


def _texts_in(cell: Any) -> list[str]:
    items = as_list(cell)
    # A text such as "[1]" is printed like a list, but not like a list of texts.
    if items is not None and (items is cell or all(isinstance(item, str) for item in items)):
        return [as_text(item) for item in items]
    return [as_text(cell)]


def as_grades(cell: Any) -> list[float] | None:
    """The number in a cell, or the numbers in its list. None if it has none."""
    listed = as_list(cell)
    items = [cell] if listed is None else listed
    numbers = [as_number(_JUDGEMENTS.get(str(item).strip().lower(), item)) for item in items]
    given = [number for number in numbers if number is not None]
    if given and len(given) < len(numbers):
        raise ValueError("some of this query's candidates have a relevance, and some have none.")
    return given or None
