"""What the first sentences of a CoNLL file tell about its columns and its comments."""

import re
from collections import Counter
from collections.abc import Sequence

from lockstep.errors import InputError

ENTITY_TAG = re.compile(r"O|[BIESLUM][-_].+")

Sentence = list[tuple[int, list[str]]]  # each line's number and cells


class Lines:
    """Tells a file's comments from its words, and mends tags that hold a space.

    Args:
        head: The file's first sentences, comments included.
    """

    def __init__(self, head: Sequence[Sentence]) -> None:
        every = [cells for sentence in head for _, cells in sentence]
        plain = [cells for cells in every if not cells[0].startswith("#")] or every
        tagged = [cells for cells in plain if len(cells) > 1 and ENTITY_TAG.fullmatch(cells[-1])]
        self.width = Counter(map(len, tagged or plain)).most_common(1)[0][0]
        self.tags = {cells[-1] for cells in plain[len(plain) > 1 :] if len(cells) == self.width}  # not a header's
        self.numbered = len(plain) > 1 and all(cells[0].isdecimal() for cells in plain[1:])

    def words(self, sentence: Sentence) -> Sentence:
        """The sentence without its comments."""
        kept: Sentence = []
        for number, cells in sentence:
            tag, *rest = cells[self.width - 1 :] or [""]
            if rest and tag != "O" and ENTITY_TAG.fullmatch(tag) and not ENTITY_TAG.fullmatch(rest[-1]):
                cells = [*cells[: self.width - 1], " ".join([tag, *rest])]
            if not (cells[0].startswith("#") and self._is_comment(cells, opens_sentence=not kept)):
                kept.append((number, cells))
        return kept

    def _is_comment(self, cells: list[str], opens_sentence: bool) -> bool:
        """A hashtag or a lone `#` is a word if its line has a tag."""
        if self.numbered or self.width == 1:
            return self.numbered or len(cells) > 1
        tag, bare = cells[-1], not cells[0].strip("#")
        if ENTITY_TAG.fullmatch(tag) or (tag in self.tags and len(cells) <= self.width):
            return False
        if len(cells) != self.width:
            return (
                "=" in cells[0] or (bare and len(cells) > 1) or (opens_sentence and (bare or len(cells) > self.width))
            )
        no_tag = _are_entity_tags(self.tags) or (tag != tag.upper() and _are_capitals(self.tags))
        return bare and opens_sentence and no_tag


class Columns:
    """Finds the columns of words and tags where the task names none.

    Args:
        head: The file's first sentences, without comments or a header. Every line has `width` cells.
        width: The number of columns.
        where: The file and its first line, for messages.
    """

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
        cells, entity_columns = self.cells[self.last], [i for i, c in enumerate(self.cells) if _are_entity_tags(c)]
        kinds = set(cells)
        varied = len(kinds) > max(20, len(cells) / 4) and not _are_entity_tags(kinds)
        swapped = (
            _are_capitals(self.cells[words]) and not _are_capitals(kinds) and len(kinds) > len(set(self.cells[words]))
        )
        offsets = _are_numbers(kinds) and len(cells) > 10 and len(kinds) > len(cells) / 2
        blank = bool(kinds) and kinds <= {"_", "-"}
        if not (words == self.last or blank or offsets or (varied and entity_columns) or (swapped and len(cells) > 10)):
            return self.last
        if len(entity_columns) == 1 and entity_columns != [words]:
            return entity_columns[0]
        raise InputError(
            f"{self.where}: the words are not first or the tags are not last. "
            "Set `text` and `label` to the numbers of their columns, from 0."
        )


def _are_numbers(cells: Sequence[str] | set[str]) -> bool:
    return all(re.fullmatch(r"\d+([-.:]\d+)*", cell) for cell in cells)


def _are_entity_tags(cells: Sequence[str] | set[str]) -> bool:
    return all(map(ENTITY_TAG.fullmatch, cells))


def _are_capitals(cells: Sequence[str] | set[str]) -> bool:
    return "".join(cells).isascii() and "".join(cells).isupper()
