"""Which reader a file gets: by the `format` key, by its name, or by its first lines."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lockstep.data.readers.columns import HEAD_ROWS, Cells, is_lone_input, names_found
from lockstep.data.readers.conll import COMMENT, read_conll, read_conllu
from lockstep.data.readers.delimited import DELIMITERS, read_delimited, split_head
from lockstep.data.readers.excel import read_excel
from lockstep.data.readers.json_records import is_json, read_json, read_jsonl
from lockstep.data.readers.lines import read_start
from lockstep.data.readers.options import ReadOptions, format_by_name
from lockstep.data.readers.parquet import read_parquet
from lockstep.data.readers.plain import read_text
from lockstep.data.rows import Field, Shape

READERS: dict[str, Callable[[Path, Sequence[Field], ReadOptions], Iterator[Cells]]] = {
    "csv": read_delimited,
    "tsv": read_delimited,
    "jsonl": read_jsonl,
    "json": read_json,
    "parquet": read_parquet,
    "excel": read_excel,
    "conll": read_conll,
    "conllu": read_conllu,
    "text": read_text,
}
_TAG = re.compile(r"[BIESLU]-\S+|[^a-z]+")


def read_file(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    name = options.format or format_by_name(path)
    if name is None or (name == "tsv" and not options.format and fields[0].shape is Shape.WORDS):
        head = read_start(path, options.encoding, 2**17).split("\n")
        guess = _guess(head[: min(len(head) - 1, 4 * HEAD_ROWS) or 1], fields, options)
        name = guess if name is None or guess.startswith("conll") else name
    return READERS[name](path, fields, options)


def _guess(head: list[str], fields: Sequence[Field], options: ReadOptions) -> str:
    filled = [line for line in head if line.strip()]
    if not filled:
        return "text" if is_lone_input(fields) else "csv"
    if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', "".join(filled[:3])) or (
        filled[0].startswith('["') and is_json(filled[0])
    ):
        return "json"
    if any(re.match(r"1(\t[^\t]+){9}$", line) for line in filled) and fields[0].shape is Shape.WORDS:
        return "conllu"
    tables = [split_head(filled[:HEAD_ROWS], delimiter) for delimiter in DELIMITERS]
    if fields[0].shape is Shape.WORDS and _is_word_per_line(head):
        return "conll"
    # In prose a column's name can stand between commas, so a lone input's header must come first.
    depth = 1 if is_lone_input(fields) else HEAD_ROWS
    if any(
        len(row) > 1 and names_found(fields, row) == len(fields) for rows in tables for row in rows[:depth]
    ):
        return "csv"
    if fields[-1].shape is Shape.TAGS:
        return (
            "csv" if all(" " in line.partition("\t")[0] and "\t" in line for line in filled[:3]) else "conll"
        )
    if options.delimiter:
        return "csv"
    if is_lone_input(fields):
        return "tsv" if isinstance(fields[0].column, int) and all("\t" in line for line in filled) else "text"
    return "csv" if any(len(row) > 1 for rows in tables for row in rows) else "text"


def _is_word_per_line(head: list[str]) -> bool:
    """Whether the lines are words, perhaps with tags, and not sentences."""
    lines = [
        line.strip(" \t") for line in head if not COMMENT.match(line) and not line.startswith("-DOCSTART-")
    ]
    rows = [re.split("[ \t]+", line) for line in lines if line]
    if len({len(row) for row in rows}) != 1:
        return False
    has_breaks = "\n\n" in "\n".join(lines).strip()
    if len(rows[0]) == 1:
        return has_breaks
    tabbed = all(" " not in line for line in lines)
    return (tabbed and has_breaks) or all(
        _TAG.fullmatch(row[-1]) and row[-1] not in ".!?" for row in rows[:5]
    )
