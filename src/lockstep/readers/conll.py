"""CoNLL: a word per line, and a blank line after each sentence.

CoNLL has no standard, so `_Lines` and `_Columns` work out a file's comments and columns from its first sentences.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from lockstep.errors import InputError
from lockstep.readers.cells import MAX_ROW_CHARS, TOO_LONG
from lockstep.readers.columns import HEAD_ROWS, Column, Request, Row, fault, input_name, names_found, position
from lockstep.readers.lines import read_lines
from lockstep.readers.sources import ReadOptions

# These are comments in any file. `_Lines` decides on other lines that start with `#`, as a hashtag is a word.
_COMMENT = re.compile(r"# [\w. ]+ = |# new(doc|par)$|# id \S+\s+domain=|#(begin|end) document\b")
_SPACED_TAG = re.compile(r"^(\S+\t(?:.*\t)?[BIESLU]-\S+) [^\t]+$")  # such as `Lena<tab>B-Full name`
_ENTITY_TAG = re.compile(r"O|[BIESLUM][-_].+")

Sentence = list[tuple[int, list[str]]]  # each line's number and cells


def read_conll(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    check_request(path, request)
    sentences = read_sentences(path, options)
    with_comments = list(islice(sentences, HEAD_ROWS))
    if not with_comments:
        return
    lines = _Lines(with_comments)
    head = [words for words in map(lines.words, with_comments) if words]
    if not head:
        return
    line, first = head[0][0]
    header = _is_header(first, request.columns) if options.header is None else options.header
    if header:
        del head[0][0]
    width = len(first) if header else lines.width
    for sentence in head:
        _check_width(sentence, width, path)
    positions = _positions(request, first, header, _Columns(head, width, f"{path}, line {line}"))
    for sentence in chain(head, map(lines.words, sentences)):
        if sentence:
            yield row_of(sentence, width, positions, request, path)


def is_word_per_line(head: list[str]) -> bool:
    """Whether a file's first lines are words, perhaps with tags, and not sentences."""
    lines = [line.strip(" \t") for line in head if not _COMMENT.match(line) and not line.startswith("-DOCSTART-")]
    rows = _word_rows(lines)
    if len({len(row) for row in rows}) != 1:
        return False
    has_breaks = "\n\n" in "\n".join(lines).strip()
    if len(rows[0]) == 1:
        return has_breaks
    tags = [row[-1] for row in rows]
    if all(re.fullmatch(r"O|[BIESLU]-\S+", tag) for tag in tags[1:] or tags):  # the first may be a header
        return True
    return has_breaks and (_are_capitals(tags) or all(" " not in line for line in lines))


def _word_rows(lines: list[str]) -> list[list[str]]:
    """The cells of the lines that cannot be comments."""
    filled = [line for line in lines if line]
    uncommented = [line for line in filled if not line.startswith("#")] or filled
    return [re.split("[ \t]+", _SPACED_TAG.sub(r"\1", line)) for line in uncommented]


def check_request(path: Path, request: Request) -> None:
    for column in request.columns:
        if column.key in ("weight", "group", "split_by", "keep"):
            raise InputError(f"{path} reads as CoNLL, which takes no `{column.key}`. For a table, set `format: csv`.")
    others = [column.key for column in request.columns if not (column.key == "text" and column.is_input)]
    if others != (["label"] if request.annotation == "tags" else []):
        raise InputError(f"{path} is CoNLL, which has a tag per word. It suits `kind: tagging`.")


def _is_header(cells: list[str], columns: Sequence[Column]) -> bool:
    named = [column for column in columns if isinstance(column.name, str)]
    if named and len(cells) > 1 and names_found(named, cells) == len(named):
        return True
    return bool(re.fullmatch(r"(word|token|text)s? (.+ )?(\w*tag|label)s?", " ".join(cells), re.IGNORECASE))


def _positions(request: Request, first: list[str], header: bool, usual: "_Columns") -> list[int]:
    where = usual.where
    positions: list[int] = []
    for column in request.columns:
        if len(first) == 1 and not request.is_lone_input:
            raise InputError(f"{where}: a word with no tag. Put a tab or a space between them, or set `delimiter`.")
        if len(first) == 1:
            positions.append(0)
        elif column.is_numbered or (header and (column.name or names_found([column], first))):
            positions.append(position(column, first, where))
        elif column.name is None or request.is_lone_input:  # to predict, names from another format do not matter
            positions.append(usual.words() if column.is_input else usual.tags(positions[0]))
        else:
            raise InputError(f"{where}: CoNLL columns have no names. Give `{column.key}` a number, or leave it out.")
    if len(set(positions)) < len(positions) and request.columns[0].name is None:
        raise InputError(f"{where}: column {positions[0]} cannot be both words and tags. Set `text` to a number.")
    return positions


def read_sentences(path: Path, options: ReadOptions) -> Iterator[Sentence]:
    sentence: Sentence = []
    size = 0
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        # Only ASCII white space separates: a word may be a no-break space.
        line = line.rstrip(" \t\n")
        if _ends_sentence(line, options.delimiter):
            if sentence:
                yield sentence
            sentence, size = [], 0
            continue
        if not sentence and _COMMENT.match(line):
            continue
        size += len(line)
        if size > MAX_ROW_CHARS and sentence:
            raise fault(path, sentence[0][0], f"the sentence is {TOO_LONG}. Put a blank line after each one.")
        sentence.append((number, _split(line, options.delimiter)))
    if sentence:
        yield sentence


def _ends_sentence(line: str, delimiter: str | None) -> bool:
    return not line.strip(delimiter or "") or line.startswith("-DOCSTART-")


def _split(line: str, delimiter: str | None) -> list[str]:
    if delimiter or "\t" in line:
        return [cell.strip(" ") for cell in line.split(delimiter or "\t")]
    return [cell for cell in line.split(" ") if cell]


def _check_width(sentence: Sentence, width: int, path: Path) -> None:
    for line, cells in sentence:
        if len(cells) != width:
            raise fault(path, line, f"expected {width} columns, but found {len(cells)}.")


def row_of(sentence: Sentence, width: int, positions: list[int], request: Request, path: Path) -> Row:
    _check_width(sentence, width, path)
    columns = [[cells[i] for _, cells in sentence] for i in positions]
    row = Row(sentence[0][0], [column if request.words else " ".join(column) for column in columns] + request.defaults)
    if not request.whole_rows:
        return row
    names = [input_name(request.columns[0], 1) if i == positions[0] else None for i in range(width)]
    whole = [row.cells[0] if name else [cells[i] for _, cells in sentence] for i, name in enumerate(names)]
    return row._replace(names=names, whole=whole)


class _Lines:
    """Tells a file's comments from its words, and mends tags that hold a space. `head` has its first sentences."""

    def __init__(self, head: Sequence[Sentence]) -> None:
        every = [cells for sentence in head for _, cells in sentence]
        plain = [cells for cells in every if not cells[0].startswith("#")] or every
        tagged = [cells for cells in plain if len(cells) > 1 and _ENTITY_TAG.fullmatch(cells[-1])]
        self.width = Counter(map(len, tagged or plain)).most_common(1)[0][0]
        below_header = plain[1:] or plain
        self.tags = {cells[-1] for cells in below_header if len(cells) == self.width}
        self.numbered = len(plain) > 1 and all(cells[0].isdecimal() for cells in plain[1:])

    def words(self, sentence: Sentence) -> Sentence:
        """The sentence without its comments."""
        kept: Sentence = []
        for number, cells in sentence:
            cells = self._with_whole_tag(cells)
            if not (cells[0].startswith("#") and self._is_comment(cells, opens_sentence=not kept)):
                kept.append((number, cells))
        return kept

    def _with_whole_tag(self, cells: list[str]) -> list[str]:
        """Join the parts of a tag such as `B-Full name`."""
        if len(cells) <= self.width:
            return cells
        tag = cells[self.width - 1]
        if tag != "O" and _ENTITY_TAG.fullmatch(tag) and not _ENTITY_TAG.fullmatch(cells[-1]):
            return [*cells[: self.width - 1], " ".join(cells[self.width - 1 :])]
        return cells

    def _is_comment(self, cells: list[str], opens_sentence: bool) -> bool:
        """For a line that starts with `#`. A hashtag or a lone `#` is a word if its line has a tag."""
        if self.numbered:
            return True
        if self.width == 1:
            return len(cells) > 1
        last = cells[-1]
        if _ENTITY_TAG.fullmatch(last) or (last in self.tags and len(cells) <= self.width):
            return False
        only_hashes = not cells[0].strip("#")
        if len(cells) == self.width:
            return only_hashes and opens_sentence and self._cannot_be_a_tag(last)
        if "=" in cells[0]:
            return True
        if only_hashes:
            return opens_sentence or len(cells) > 1
        return opens_sentence and len(cells) > self.width

    def _cannot_be_a_tag(self, cell: str) -> bool:
        return _are_entity_tags(self.tags) or (cell != cell.upper() and _are_capitals(self.tags))


class _Columns:
    """Finds the columns of words and tags from a file's first sentences, `head`, without comments or a header."""

    def __init__(self, head: Sequence[Sentence], width: int, where: str) -> None:
        self.head, self.where, self.last = head, where, width - 1
        self.cells = [[cells[i] for sentence in head for _, cells in sentence] for i in range(width)]

    def words(self) -> int:
        """The first column that holds neither numbers, nor a document's name, nor entity tags."""
        return next((i for i in range(self.last + 1) if self._may_be_words(i)), 0)

    def _may_be_words(self, i: int) -> bool:
        cells = self.cells[i]
        if len(cells) < 3:
            return True
        constant = all(len({line[i] for _, line in sentence}) < 2 for sentence in self.head)
        return not (_are_numbers(cells) or _are_entity_tags(cells) or (constant and len(cells) > 2 * len(self.head)))

    def tags(self, words: int) -> int:
        """The last column if it can hold tags, or else the only one that holds entity tags."""
        entity_columns = [i for i, cells in enumerate(self.cells) if _are_entity_tags(cells)]
        if words != self.last and _may_be_tags(self.cells[self.last], self.cells[words], bool(entity_columns)):
            return self.last
        if len(entity_columns) == 1 and entity_columns != [words]:
            return entity_columns[0]
        raise InputError(
            f"{self.where}: the words are not first or the tags are not last. "
            "Set `text` and `label` to the numbers of their columns, from 0."
        )


def _may_be_tags(cells: list[str], words: list[str], file_has_entity_tags: bool) -> bool:
    kinds = set(cells)
    if kinds and kinds <= {"_", "-"}:  # an unused column
        return False
    if len(cells) <= 10:  # too few to tell
        return True
    are_lemmas = file_has_entity_tags and len(kinds) > max(20, len(cells) / 4) and not _are_entity_tags(kinds)
    are_offsets = _are_numbers(kinds) and len(kinds) > len(cells) / 2
    are_the_words = _are_capitals(words) and not _are_capitals(kinds) and len(kinds) > len(set(words))
    return not (are_lemmas or are_offsets or are_the_words)


def _are_numbers(cells: Collection[str]) -> bool:
    return all(re.fullmatch(r"\d+([-.:]\d+)*", cell) for cell in cells)


def _are_entity_tags(cells: Collection[str]) -> bool:
    return all(map(_ENTITY_TAG.fullmatch, cells))


def _are_capitals(cells: Collection[str]) -> bool:
    return "".join(cells).isascii() and "".join(cells).isupper()
