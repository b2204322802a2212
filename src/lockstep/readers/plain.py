"""Plain text: a row per line, with or without fastText's labels, or a row per file with its folder as the label."""

import re
from collections.abc import Iterator
from pathlib import Path

from lockstep.errors import InputError
from lockstep.readers.columns import Request, Row
from lockstep.readers.limits import MAX_ROW_CHARS
from lockstep.readers.lines import read_lines, read_start
from lockstep.readers.options import ReadOptions

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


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


def read_fasttext(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    keys, defaults = [column.key for column in request.columns], request.defaults
    if keys not in (["text"], ["text", "label"]):
        raise InputError(f"{path} is in fastText's format, which gives only one text and its labels for each line.")
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if not (line.strip() or options.keep_blank_rows):
            continue
        text, labels = FASTTEXT_LABEL.sub("", line).strip(), FASTTEXT_LABEL.findall(line)
        label = labels[0] if len(labels) == 1 and request.annotation != "labels" else labels or None
        yield Row(number, [text, label][: len(keys)] + defaults)


def read_document(path: Path, label: str, request: Request, options: ReadOptions) -> Iterator[Row]:
    keys = [column.key for column in request.columns]
    needs_more = {"text", "weight", "split_by"}.intersection(keys[1:])
    if keys[:1] != ["text"] or needs_more or request.annotation in ("tags", "answers", "links"):
        raise InputError(f"{path}: a folder per class gives only one text and one label for each file.")
    text = read_start(path, options.encoding, MAX_ROW_CHARS + 1)
    if text.strip() or options.keep_blank_rows:
        yield Row(1, [text, *(label for _ in keys[1:]), *request.defaults])
