"""Which parser a file gets: by the `format` key, by its name, or by its first lines."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from lockstep.addons.formats.binary_tables import read_excel, read_parquet
from lockstep.errors import InputError
from lockstep.readers.columns import GROUP_NAMES, Column, Request, Row, names_found
from lockstep.readers.conll import is_word_per_line, read_conll, read_conllu
from lockstep.readers.delimited import DELIMITERS, read_delimited, split_head
from lockstep.readers.hub import read_hub
from lockstep.readers.json_records import is_json, read_json, read_jsonl
from lockstep.readers.limits import HEAD_ROWS, SAMPLE_ROWS
from lockstep.readers.lines import read_start
from lockstep.readers.options import ReadOptions, format_by_name
from lockstep.readers.plain import FASTTEXT_LABEL, read_document, read_fasttext, read_text
from lockstep.readers.sources import Source

READERS: dict[str, Callable[[Path, Request, ReadOptions], Iterator[Row]]] = {
    "csv": read_delimited,
    "tsv": read_delimited,
    "jsonl": read_jsonl,
    "json": read_json,
    "parquet": read_parquet,
    "excel": read_excel,
    "conll": read_conll,
    "conllu": read_conllu,
    "text": read_text,
    "fasttext": read_fasttext,
}
_FIRST_JSON_KEY = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')
_FIRST_CONLLU_WORD = re.compile(r"1(\t[^\t]+){9}$")


def read_files(source: Source, request: Request) -> Iterator[tuple[str, Iterator[Row]]]:
    """The name and the rows of each of the source's files. A data set counts as one file."""
    options = source.options
    if source.dataset:
        version = source.fingerprint() if source.files and not source.dataset.streaming else ""
        yield str(source), read_hub(source.dataset, request, str(source), version, options.keep_blank_rows)
        return
    for path, label in zip(source.files, source.classes, strict=True):
        if label is None:
            yield str(path), READERS[options.format or _format(path, request, options)](path, request, options)
        else:
            yield str(path), read_document(path, label, request, options)


def column_names(source: Source) -> list[str]:
    """The names in a table's header or first record."""
    with suppress(InputError):  # it has no names, or a fault that a real reading reports
        for _, rows in read_files(source, Request((), optional=(Column("text", 0),))):
            for row in rows:
                return [str(name) for name in row.names if name not in (None, "")]
    return []


def _format(path: Path, request: Request, options: ReadOptions) -> str:
    by_name = format_by_name(path)
    # Three names often mislead: a JSON array is saved as `.jsonl`, CoNLL as `.tsv`, and CoNLL-U as `.conll`.
    if by_name and by_name not in ("jsonl", "tsv", "conll"):
        return by_name
    start = read_start(path, options.encoding, 2**17)
    if by_name == "jsonl":
        return "json" if re.match(r"\s*\[\s*\{", start) else "jsonl"
    *whole_lines, last_line = start.split("\n")  # the last one may be cut short
    head = whole_lines[:SAMPLE_ROWS] or [last_line]
    filled = [line for line in head if line.strip()]
    if filled:
        guess = _by_content(head, request) or _by_task(filled, request, options.delimiter)
    else:
        guess = "text" if request.is_lone_input else "csv"
    if by_name is None or guess == "conllu" or (by_name == "tsv" and _is_conll(head, request)):
        return guess
    return by_name


def _by_content(head: list[str], request: Request) -> str | None:
    """The format whose own marks the first lines show, if there is one."""
    filled = [line for line in head if line.strip()]
    if _starts_as_json(filled):
        return "json"
    if FASTTEXT_LABEL.search(filled[0]) and not any(column.is_numbered for column in request.columns):
        return "fasttext"
    if request.words and any(map(_FIRST_CONLLU_WORD.match, filled)):
        return "conllu"
    if _is_conll(head, request):
        return "conll"
    if any(_has_header(split_head(filled[:HEAD_ROWS], delimiter), request) for delimiter in DELIMITERS):
        return "csv"
    return None


def _by_task(filled: list[str], request: Request, delimiter: str | None) -> str:
    """For lines with no such marks: the format that could hold the requested columns."""
    if any(column.key == "group" and column.is_numbered for column in request.columns):
        return "csv"
    if request.annotation == "tags":
        return "csv" if all(map(_starts_with_a_sentence, filled[:3])) else "conll"
    if delimiter and any(delimiter in line for line in filled):
        return "csv"
    if request.is_lone_input:
        return "tsv" if request.is_numbered and all("\t" in line for line in filled) else "text"
    return "csv" if _has_columns(filled) else "text"


def _starts_as_json(lines: list[str]) -> bool:
    if _FIRST_JSON_KEY.match("".join(lines[:3])):
        return True
    return lines[0].startswith('["') and is_json(lines[0])


def _starts_with_a_sentence(line: str) -> bool:
    first_cell, tab, _ = line.partition("\t")
    return bool(tab) and " " in first_cell


def _has_columns(lines: list[str]) -> bool:
    return any(len(row) > 1 for delimiter in DELIMITERS for row in split_head(lines[:HEAD_ROWS], delimiter))


def _has_header(rows: list[list[str]], request: Request) -> bool:
    if request.is_lone_input:
        # In prose a column's name can stand between commas, so it must be in the first row of a regular table.
        if len({len(row) for row in rows}) != 1:
            return False
        rows = rows[:1]
    return any(len(row) > 1 and names_found(request.columns, row) == len(request.columns) for row in rows)


def _is_conll(head: list[str], request: Request) -> bool:
    """Whether there is a word per line, and no column that says which sentence it belongs to."""
    if not request.words or any(column.key == "group" for column in request.columns):
        return False
    has_ids = "\t" in head[0] and names_found([Column("group", None, GROUP_NAMES)], head[0].split("\t")) and all(head)
    return not has_ids and is_word_per_line(head)
