"""CoNLL-U, fastText's lines, a folder of documents for each class, and a text file in a zip archive."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from fsspec.compression import compr

from lockstep.errors import InputError
from lockstep.readers.cells import MAX_ROW_CHARS
from lockstep.readers.columns import Request, Row, position
from lockstep.readers.conll import check_request, read_sentences, row_of
from lockstep.readers.formats import FASTTEXT_LABEL
from lockstep.readers.lines import read_lines, read_start
from lockstep.readers.sources import ReadOptions, format_by_name

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NO_WORD = re.compile(r"#.*|\d+[-.]\d+")  # the first cell of a comment, a range or an empty node


def read_conllu(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    check_request(path, request)
    positions = []
    for column in request.columns:
        if column.name is None:
            column = replace(column, name="form" if column.is_input else "upos")
        positions.append(position(column, CONLLU_COLUMNS, str(path)))
    for lines in read_sentences(path, options):
        if not (sentence := [(number, cells) for number, cells in lines if not _NO_WORD.fullmatch(cells[0])]):
            continue
        row = row_of(sentence, len(CONLLU_COLUMNS), positions, request, path)
        for at, column in enumerate(request.columns):
            if column.key == "label" and set(row.cells[at]) == {"_"}:  # a sentence with no annotation
                row.cells[at] = None
        yield row


def read_fasttext(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    keys, defaults = [column.key for column in request.columns], request.defaults
    if keys not in (["text"], ["text", "label"]):
        raise InputError(f"{path} is in fastText's format, which gives only one text and its labels for each line.")
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if not (line.strip() or options.keep_blank_rows):
            continue
        text, labels = FASTTEXT_LABEL.sub("", line).strip(), FASTTEXT_LABEL.findall(line)
        label = labels[0] if len(labels) == 1 and request.annotation != "labels" else labels or None
        yield Row(number, [text, label][: len(keys)] + defaults, ("text", "label"), whole=(text, label))


def read_document(path: Path, request: Request, options: ReadOptions, label: str) -> Iterator[Row]:
    """A whole file as one row. `label` is the name of its class's folder."""
    keys = [column.key for column in request.columns]
    needs_more = {"text", "weight", "split_by"}.intersection(keys[1:])
    if keys[:1] != ["text"] or needs_more or request.annotation in ("tags", "answers", "links"):
        raise InputError(f"{path}: a folder per class gives only one text and one label for each file.")
    text = read_start(path, options.encoding, MAX_ROW_CHARS + 1)
    if text.strip() or options.keep_blank_rows:
        cells = [text, *(label for _ in keys[1:]), *request.defaults]
        yield Row(1, cells, ("text", "file", "folder"), whole=(text, path.name, label))


def open_zip(raw: IO[bytes], path: Path) -> IO[bytes]:
    """The one data file in a zip archive. Reading several could mix test rows into training."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]
    if len(names) != 1 or format_by_name(Path(names[0])) in ("parquet", "excel"):
        raise InputError(f"{path} holds {', '.join(names)[:100] or 'nothing'}, and not one text file. Unpack it.")
    return compr["zip"](raw, mode="rb", filename=names[0])
