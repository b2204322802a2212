"""CoNLL and CoNLL-U: a word per line, and a blank line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lockstep.errors import InputError
from lockstep.readers.columns import INPUTS, Cells, is_lone_input, names_found, position
from lockstep.readers.limits import MAX_ROW_CHARS
from lockstep.readers.lines import TOO_LONG, fault, read_lines
from lockstep.readers.options import ReadOptions
from lockstep.readers.rows import Field, Shape

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# A hashtag is a word, so outside CoNLL-U only the `# key = value` form is a comment.
COMMENT = re.compile(r"# [\w. ]+ = |# new(doc|par)$|# id \S+\s+domain=")

Sentence = list[tuple[int, list[str]]]


def read_conll(path: Path, fields: Sequence[Field], options: ReadOptions) -> Iterator[Cells]:
    _check_shapes(path, fields)
    width, positions = 0, []
    for sentence in _sentences(path, options, universal=False):
        if not width:
            line, first = sentence[0]
            width = len(first)
            header = _is_header(first, fields) if options.header is None else options.header
            positions = [_position(field, first, header, fields, f"{path}, line {line}") for field in fields]
            if not (sentence := sentence[header:]):
                continue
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
    if any(field.key == "weight" for field in fields):
        raise InputError(f"{path} is CoNLL, which has no column for a sentence's `weight`.")
    if any(field.shape not in (*INPUTS, Shape.TAGS) for field in fields):
        raise InputError(f"{path} is CoNLL, which has a tag per word. It suits `kind: tagging`.")


def _is_header(cells: list[str], fields: Sequence[Field]) -> bool:
    named = [field for field in fields if isinstance(field.column, str)]
    if named and len(cells) > 1 and names_found(named, cells) == len(named):
        return True
    return bool(re.fullmatch(r"(word|token|text)s? (.+ )?(\w*tag|label)s?", " ".join(cells), re.IGNORECASE))


def _position(field: Field, first: list[str], header: bool, fields: Sequence[Field], where: str) -> int:
    if len(first) == 1:
        if not is_lone_input(fields):
            raise InputError(f"{where}: a word with no tag. Put a tab or a space between them, or set `delimiter`.")
        return 0
    if isinstance(field.column, int):
        return position(field, first, where)
    if field.column is None and not (header and names_found([field], first)):
        return 0 if field.shape in INPUTS else len(first) - 1
    if not header and is_lone_input(fields):  # the task was trained on a format that has names
        return 0
    if not header:
        raise InputError(f"{where}: CoNLL columns have no names. Give `{field.key}` a number, or leave it out.")
    return position(field, first, where)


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


def _columns(sentence: Sentence, width: int, positions: list[int], fields: Sequence[Field], path: Path) -> Cells:
    for line, cells in sentence:
        if len(cells) != width:
            raise fault(path, line, f"expected {width} columns, but found {len(cells)}.")
    columns = [[cells[i] for _, cells in sentence] for i in positions]
    pairs = zip(fields, columns, strict=True)
    return sentence[0][0], [" ".join(column) if f.shape is Shape.TEXT else column for f, column in pairs]
