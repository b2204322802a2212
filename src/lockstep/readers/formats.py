"""Which parser a file gets: by the `format` key, by its name, or by its first lines. Also the one for plain text."""

import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from lockstep import registry
from lockstep.errors import InputError
from lockstep.readers.columns import (
    ALL_COLUMNS,
    GROUP_NAMES,
    HEAD_ROWS,
    SAMPLE_ROWS,
    Column,
    Request,
    Row,
    cells_by_name,
    has_content,
    matching,
    names_found,
)
from lockstep.readers.conll import is_word_per_line, read_conll
from lockstep.readers.delimited import DELIMITERS, read_delimited, split_head
from lockstep.readers.hub import read_hub
from lockstep.readers.json_records import is_json, read_json, read_jsonl
from lockstep.readers.lines import read_lines, read_start
from lockstep.readers.sources import ReadOptions, Source, format_by_name
from lockstep.readers.suggestions import without_suggestions

TABLES = ("csv", "tsv", "excel", "parquet")
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_FIRST_JSON_KEY = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')
_FIRST_CONLLU_WORD = re.compile(r"1(\t[^\t]+){9}$")


def read_files(source: Source, request: Request) -> Iterator[tuple[str, Iterator[Row]]]:
    """The name and the rows of each of the source's files. A data set counts as one file."""
    at = next((at for at, column in enumerate(request.columns) if column.name == ALL_COLUMNS), None)
    if at is not None:  # no parser looks for it, so it changes nothing in how a file is read
        request = replace(request, columns=request.columns[:at] + request.columns[at + 1 :], whole_rows=True)
    for file, rows in _files(source, request):
        if request.column("label"):
            rows = without_suggestions(rows, request, file)
        yield file, rows if at is None else _with_whole_rows(rows, request, at)


def _with_whole_rows(rows: Iterator[Row], request: Request, at: int) -> Iterator[Row]:
    for row in rows:
        cells = {name: None if cell != cell else cell for name, cell in cells_by_name(row, request).items()}  # NaN
        row.cells.insert(at, cells if has_content(cells.values()) else None)
        yield row


def _files(source: Source, request: Request) -> Iterator[tuple[str, Iterator[Row]]]:
    options = source.options
    if source.dataset:
        version = source.fingerprint() if source.files and not source.dataset.streaming else ""
        yield str(source), read_hub(source.dataset, request, str(source), version, options.keep_blank_rows)
        return
    for path, label in zip(source.files, source.classes, strict=True):
        if label is None:
            parser = _parser(options.format or _format(path, request, options), path)
            yield str(path), _rows(partial(parser, path, options=options), request)
        else:
            yield str(path), _parser("folder", path)(path, request, options, label)


def _rows(parse: Callable[[Request], Iterator[Row]], request: Request) -> Iterator[Row]:
    """A column may show that a text's annotation lies in several rows. An add-on then reads the file again.

    Add-ons list such columns in their table `row_mergers`, each with a function that makes one row of those rows.
    """
    mergers = registry.entries("row_mergers") if request.annotation else {}
    names: Sequence[Any] = ()
    for number, row in enumerate(parse(request)):
        for column, merger in mergers.items() if row.names != names else ():
            if matching(Column(column), row.names):
                yield from islice(pkgutil.resolve_name(merger)(parse, request), number, None)
                return
        names = row.names
        yield row


def has_table(source: Source, request: Request) -> bool:
    """Whether any of the source's files is in a format that has a header and rows."""
    options = source.options
    if source.dataset or options.header is False:
        return False
    files = (path for path, label in zip(source.files, source.classes, strict=True) if label is None)
    return any((options.format or _format(path, request, options)) in TABLES for path in files)


def read_text(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    if not request.is_lone_input:
        raise InputError(
            f"{path} reads as plain text, one column, but the task needs {len(request.columns)}. "
            "Set `delimiter` for a table, or `format: folder` if each file's folder is its label."
        )
    lines, defaults = enumerate(read_lines(path, options.encoding), 1), request.defaults
    if options.header:
        next((line for _, line in lines if line.strip()), None)
    for number, line in lines:
        if line.strip() or options.keep_blank_rows:
            yield Row(number, [line.removesuffix("\n"), *defaults])


PARSERS: dict[str, Callable[..., Iterator[Row]]] = {
    "csv": read_delimited,
    "tsv": read_delimited,
    "jsonl": read_jsonl,
    "json": read_json,
    "conll": read_conll,
    "text": read_text,
}


def _parser(name: str, path: Path) -> Callable[..., Iterator[Row]]:
    """Add-ons list further parsers in their table `formats`."""
    if name in PARSERS:
        return PARSERS[name]
    if target := registry.entries("formats").get(name):
        return pkgutil.resolve_name(target)
    raise InputError(
        f"{path} has the format {name}, whose add-on is missing. Put that back, or save the data as CSV or JSON lines."
    )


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
