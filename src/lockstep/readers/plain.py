"""Plain text: a row per line, with or without fastText's labels, or a row per file with its folder as the label."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lockstep.errors import InputError
from lockstep.readers.columns import Cells, is_lone_input
from lockstep.readers.limits import MAX_ROW_CHARS
from lockstep.readers.lines import read_lines, read_start
from lockstep.readers.options import ReadOptions
from lockstep.readers.rows import Field, Shape

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


def read_text(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    if not is_lone_input(fields):
        raise InputError(
            f"{path} reads as plain text, one column, but the task needs {len(fields)}. "
            "Set `delimiter` for a table, or `format: folder` if each file's folder is its label."
        )
    lines = enumerate(read_lines(path, options.encoding), 1)
    if options.header:
        next((line for _, line in lines if line.strip()), None)
    return ((number, [line.removesuffix("\n")]) for number, line in lines if line.strip() or options.keep_blank_rows)


def read_fasttext(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    if not is_lone_input(fields[:1]) or len(fields) > 2 or any(field.key != "label" for field in fields[1:]):
        raise InputError(f"{path} is in fastText's format, which gives only one text and its labels for each line.")
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if not (line.strip() or options.keep_blank_rows):
            continue
        text, labels = FASTTEXT_LABEL.sub("", line).strip(), FASTTEXT_LABEL.findall(line)
        if len(fields) == 1:
            yield number, [text]
        elif len(labels) == 1 and fields[1].shape is not Shape.LABELS:
            yield number, [text, labels[0]]
        else:
            yield number, [text, labels or None]


def read_document(path: Path, label: str, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    others = (
        f.key in ("weight", "split_by") or f.is_input or f.shape in (Shape.TAGS, Shape.ANSWERS) for f in fields[1:]
    )
    if not is_lone_input(fields[:1]) or any(others):
        raise InputError(f"{path}: a folder per class gives only one text and one label for each file.")
    text = read_start(path, options.encoding, MAX_ROW_CHARS + 1)
    if text.strip() or options.keep_blank_rows:
        yield 1, [text] + [label for _ in fields[1:]]
