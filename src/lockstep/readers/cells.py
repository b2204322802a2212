"""One cell as a text, a label, a number or a list. A bad cell raises ValueError."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import regex

# Larger input is refused, and never cut short.
MAX_ROW_CHARS = 1_000_000  # of a line, a cell or a sentence
TOO_LONG = f"longer than the limit of {MAX_ROW_CHARS:,} characters"

UNLABELLED = object()  # takes the place of the label of a row that an annotator skipped or rejected

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?+(?:e[+-]\d++)?+""")
_PRINTED_LIST = re.compile(rf"[\[({{]\s*+(?:(?:{_ITEM.pattern})[,\s]*+)*+[\])}}]")
_PRINTED_ARRAY = re.compile(r"(?:array|tensor)\((\[.*\])[^\[\]]*\)", re.DOTALL)
_NESTED = re.compile(r"""\s*(?:\[\s*)?\{\s*(?:"[^"]*"|'[^']*'|\w+)\s*:|\s*\[\s*[\[(]\s*[\d"']""")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+|(?:\.[0-9]+)?[eE][+-][0-9]+)")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.+Z-]+")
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


def as_value(cell: Any) -> str:
    """A cell of one of many columns. A number, a truth value or a date is spelt alike, whichever format held it."""
    text = "" if type(cell).__name__ == "NAType" else as_text(cell).strip()  # pandas.NA cannot be compared
    if _DECIMAL.fullmatch(text):
        return as_text(number) if (number := float(text)).is_integer() else f"{number:.7g}"  # all that float32 holds
    if _MOMENT.fullmatch(text):
        with suppress(ValueError):
            return str(datetime.fromisoformat(text)).removesuffix(" 00:00:00")
    return text.lower() if text.lower() in ("true", "false") else text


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


def as_targets(cell: Any) -> list[float | None] | None:
    """The number in a cell, or the numbers in its list. None if there is none."""
    items = as_list(cell) if isinstance(cell, list | tuple) or str(cell).lstrip().startswith("[") else None
    numbers = [as_number(item) for item in ([cell] if items is None else items)]
    return None if all(number is None for number in numbers) else numbers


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


def shared_cell(cells: Sequence[Any], key: str, unit: str) -> Any:
    """The one value that the rows of a `unit`, such as a sentence, have for `key`. Some rows may leave it out."""
    given = [cell for cell in cells if cell not in (None, "")] or [None]
    if any(cell != given[0] for cell in given):
        raise ValueError(f"the rows of this {unit} differ in `{key}`.")
    return given[0]
