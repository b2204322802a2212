"""Which reader a file gets: by the `format` key, by its name, or by its first lines."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lockstep.readers.columns import HEAD_ROWS, Cells, is_lone_input, names_found
from lockstep.readers.conll import COMMENT, read_conll, read_conllu
from lockstep.readers.delimited import DELIMITERS, read_delimited, split_head
from lockstep.readers.excel import read_excel
from lockstep.readers.json_records import is_json, read_json, read_jsonl
from lockstep.readers.lines import read_start
from lockstep.readers.options import ReadOptions, format_by_name
from lockstep.readers.parquet import read_parquet
from lockstep.readers.plain import FASTTEXT_LABEL, read_fasttext, read_text
from lockstep.readers.rows import Field, Shape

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
    "fasttext": read_fasttext,
}


def read_file(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    return READERS[options.format or _format(path, fields, options)](path, fields, options)


def _format(path: Path, fields: Sequence[Field], options: ReadOptions) -> str:
    name = format_by_name(path)
    if name and name not in ("tsv", "conll", "jsonl"):
        return name
    start = read_start(path, options.encoding, 2**17)
    if name == "jsonl":
        return "json" if re.match(r"\s*\[\s*\{", start) else name
    lines = start.split("\n")
    head = lines[: min(len(lines) - 1, 4 * HEAD_ROWS) or 1]  # the last one may be cut short
    # CoNLL is often saved as `.tsv`, and CoNLL-U as `.conll`.
    if name == "tsv" and _is_conll(head, fields):
        name = None
    guess = _guess(head, fields, options)
    return guess if name is None or guess == "conllu" else name


def _guess(head: list[str], fields: Sequence[Field], options: ReadOptions) -> str:
    filled = [line for line in head if line.strip()]
    if not filled:
        return "text" if is_lone_input(fields) else "csv"
    if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', "".join(filled[:3])) or (
        filled[0].startswith('["') and is_json(filled[0])
    ):
        return "json"
    if FASTTEXT_LABEL.search(filled[0]) and not any(isinstance(field.column, int) for field in fields):
        return "fasttext"
    if any(re.match(r"1(\t[^\t]+){9}$", line) for line in filled) and fields[0].shape is Shape.WORDS:
        return "conllu"
    tables = [split_head(filled[:HEAD_ROWS], delimiter) for delimiter in DELIMITERS]
    if _is_conll(head, fields):
        return "conll"
    for rows in tables:
        # In prose a column's name can stand between commas, so a lone input needs a clean table.
        headers = rows if not is_lone_input(fields) else rows[:1] * (len(set(map(len, rows))) == 1)
        if any(len(row) > 1 and names_found(fields, row) == len(fields) for row in headers):
            return "csv"
    if fields[-1].shape is Shape.GROUP and isinstance(fields[-1].column, int):
        return "csv"
    if any(field.shape is Shape.TAGS for field in fields):
        sentences = all("\t" in line and " " in line.partition("\t")[0] for line in filled[:3])
        return "csv" if sentences else "conll"
    if options.delimiter and any(options.delimiter in line for line in filled):
        return "csv"
    if is_lone_input(fields):
        return "tsv" if isinstance(fields[0].column, int) and all("\t" in line for line in filled) else "text"
    return "csv" if any(len(row) > 1 for rows in tables for row in rows) else "text"


def _is_conll(head: list[str], fields: Sequence[Field]) -> bool:
    """Whether there is a word per line, and no column that says which sentence it belongs to."""
    if fields[0].shape is not Shape.WORDS or fields[-1].shape is Shape.GROUP:
        return False
    has_ids = "\t" in head[0] and names_found([Field("group", Shape.GROUP)], head[0].split("\t")) and all(head)
    return not has_ids and _is_word_per_line(head)


def _is_word_per_line(head: list[str]) -> bool:
    """Whether the lines are words, perhaps with tags, and not sentences."""
    lines = [line.strip(" \t") for line in head if not COMMENT.match(line) and not line.startswith("-DOCSTART-")]
    # A tag may hold a space, and a line that starts with `#` may be a comment.
    filled = [line for line in lines if line and not line.startswith("#")] or list(filter(None, lines))
    rows = [re.split("[ \t]+", re.sub(r"^(\S+\t(?:.*\t)?[BIESLU]-\S+) [^\t]+$", r"\1", line)) for line in filled]
    if len({len(row) for row in rows}) != 1:
        return False
    has_breaks = "\n\n" in "\n".join(lines).strip()
    if len(rows[0]) == 1:
        return has_breaks
    tags = [row[-1] for row in rows]
    if all(re.fullmatch(r"O|[BIESLU]-\S+", tag) for tag in tags[1:] or tags):
        return True
    capitals = "".join(tags).isascii() and "".join(tags).isupper()
    return has_breaks and (capitals or all(" " not in line for line in lines))
