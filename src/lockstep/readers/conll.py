"""CoNLL and CoNLL-U: a word per line, and a blank line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from lockstep.errors import InputError
from lockstep.readers.columns import HEAD_ROWS, INPUTS, Cells, is_lone_input, names_found, position
from lockstep.readers.conll_columns import Columns, Lines, Sentence
from lockstep.readers.limits import MAX_ROW_CHARS
from lockstep.readers.lines import TOO_LONG, fault, read_lines
from lockstep.readers.options import ReadOptions
from lockstep.readers.rows import Field, Shape

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# These are comments in any file. `Lines` decides on other lines that start with `#`, as a hashtag is a word.
COMMENT = re.compile(r"# [\w. ]+ = |# new(doc|par)$|# id \S+\s+domain=|#(begin|end) document\b")


def read_conll(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    _check_shapes(path, fields)
    sentences = _sentences(path, options, universal=False)
    if not (raw := list(islice(sentences, HEAD_ROWS))):
        return
    lines = Lines(raw)
    if not (head := list(filter(None, map(lines.words, raw)))):
        return
    line, first = head[0][0]
    header = _is_header(first, fields) if options.header is None else options.header
    head[0] = head[0][header:]
    width = len(first) if header else lines.width
    for sentence in head:
        _check_width(sentence, width, path)
    positions = _positions(fields, first, header, Columns(head, width, f"{path}, line {line}"))
    for sentence in filter(None, chain(head, map(lines.words, sentences))):
        yield _columns(sentence, width, positions, fields, path)


def read_conllu(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    _check_shapes(path, fields)
    named = [replace(f, column="form" if f.shape in INPUTS else "upos") if f.column is None else f for f in fields]
    positions = [position(field, CONLLU_COLUMNS, str(path)) for field in named]
    for sentence in _sentences(path, options, universal=True):
        line, values = _columns(sentence, len(CONLLU_COLUMNS), positions, fields, path)
        pairs = zip(fields, values, strict=True)
        # A sentence with no annotation has `_` throughout.
        yield line, [None if f.shape is Shape.TAGS and set(value) == {"_"} else value for f, value in pairs]


def _check_shapes(path: Path, fields: Sequence[Field]) -> None:
    for field in fields:
        if field.key in ("weight", "group", "keep"):
            raise InputError(f"{path} reads as CoNLL, which takes no `{field.key}`. For a table, set `format: csv`.")
    if any(field.shape not in (*INPUTS, Shape.TAGS) for field in fields):
        raise InputError(f"{path} is CoNLL, which has a tag per word. It suits `kind: tagging`.")


def _is_header(cells: list[str], fields: Sequence[Field]) -> bool:
    named = [field for field in fields if isinstance(field.column, str)]
    if named and len(cells) > 1 and names_found(named, cells) == len(named):
        return True
    return bool(re.fullmatch(r"(word|token|text)s? (.+ )?(\w*tag|label)s?", " ".join(cells), re.IGNORECASE))


def _positions(fields: Sequence[Field], first: list[str], header: bool, columns: Columns) -> list[int]:
    where = columns.where
    positions: list[int] = []
    for field in fields:
        if len(first) == 1 and not is_lone_input(fields):
            raise InputError(f"{where}: a word with no tag. Put a tab or a space between them, or set `delimiter`.")
        if len(first) == 1:
            positions.append(0)
        elif isinstance(field.column, int) or (header and (field.column or names_found([field], first))):
            positions.append(position(field, first, where))
        elif field.column is None or is_lone_input(fields):  # to predict, names from another format do not matter
            positions.append(columns.words() if field.shape in INPUTS else columns.tags(positions[0]))
        else:
            raise InputError(f"{where}: CoNLL columns have no names. Give `{field.key}` a number, or leave it out.")
    if len(set(positions)) < len(positions) and fields[0].column is None:
        raise InputError(f"{where}: column {positions[0]} cannot be both words and tags. Set `text` to a number.")
    return positions


def _sentences(path: Path, options: ReadOptions, universal: bool) -> Iterator[Sentence]:
    sentence: Sentence = []
    size = 0
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        # Only ASCII white space separates: a word may be a no-break space.
        line = line.rstrip(" \t\n")
        if not line or line.startswith("-DOCSTART-") or (options.delimiter and not line.strip(options.delimiter)):
            if sentence:
                yield sentence
            sentence, size = [], 0
            continue
        if line[0] == "#" and (universal or (not sentence and COMMENT.match(line))):
            continue
        if (size := size + len(line)) > MAX_ROW_CHARS and sentence:
            raise fault(path, sentence[0][0], f"the sentence is {TOO_LONG}. Put a blank line after each one.")
        if options.delimiter or "\t" in line:
            cells = [cell.strip(" ") for cell in line.split(options.delimiter or "\t")]
        else:
            cells = [cell for cell in line.split(" ") if cell]
        if not (universal and re.fullmatch(r"\d+[-.]\d+", cells[0])):  # ranges and empty nodes are not words
            sentence.append((number, cells))
    if sentence:
        yield sentence


def _check_width(sentence: Sentence, width: int, path: Path) -> None:
    for line, cells in sentence:
        if len(cells) != width:
            raise fault(path, line, f"expected {width} columns, but found {len(cells)}.")


def _columns(sentence: Sentence, width: int, positions: list[int], fields: Sequence[Field], path: Path) -> Cells:
    _check_width(sentence, width, path)
    columns = [[cells[i] for _, cells in sentence] for i in positions]
    pairs = zip(fields, columns, strict=True)
    return sentence[0][0], [" ".join(column) if f.shape is Shape.TEXT else column for f, column in pairs]
