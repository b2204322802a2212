"""What a span's offsets count, and how well each way of counting fits a text."""

import re
from bisect import bisect_left
from collections.abc import Sequence

import regex

from lockstep.addons.raw_text.words import INSIDE_A_WORD
from lockstep.doc import Doc, Offsets

CHARACTERS, WORDS, INCLUSIVE = "characters", "words", "_inclusive"
# For each unit but those two, the characters that it counts twice, and its name in messages.
_COUNTED_TWICE = {"utf16": re.compile("[\U00010000-\U0010ffff]"), "crlf": re.compile(r"(?<!\r)\n")}
UNIT_NAMES = {"utf16": "UTF-16 units", "crlf": "two characters for a line end"}
NOWHERE = (0, 0)
_IMPOSSIBLE = 3  # counts against a unit as three untidy edges do
_HANGUL = regex.compile(r"\p{Hangul}")
_HALF_A_NAME = regex.compile(r"(?<=\b\p{Lu}\w*) \p{Lu}|(?<= [.,;:!?])")  # or a span that takes in the punctuation


def in_characters(offsets: str, doc: Doc, ranges: Sequence[Offsets]) -> list[Offsets]:
    """`ranges` as Python counts them. `offsets` is a unit, with `_inclusive` if an end is the last one."""
    unit = offsets.removesuffix(INCLUSIVE)
    ranges = [(start, end + (unit != offsets)) for start, end in ranges]
    if unit == CHARACTERS:
        return ranges
    if unit == WORDS:
        words = [word.span() for word in re.finditer(r"\S+", doc.text)] if doc.words is None else doc.words
        return [(words[a][0], words[b - 1][1]) if 0 <= a < b <= len(words) else NOWHERE for a, b in ranges]
    doubled = [match.start() + before for before, match in enumerate(_COUNTED_TWICE[unit].finditer(doc.text))]
    return [(start - bisect_left(doubled, start), end - bisect_left(doubled, end)) for start, end in ranges]


def misfit(offsets: str, text: str, start: int, end: int) -> int:
    """How unlike a marked entity these characters of `text` are, which were counted as `offsets`."""
    if not 0 <= start < end <= len(text):
        return _IMPOSSIBLE
    if offsets.startswith(WORDS):
        return bool(_HALF_A_NAME.match(text, end))
    ends_inside = INSIDE_A_WORD.match(text, end) and not _HANGUL.match(text, end)  # a Korean name mostly does
    return text[start].isspace() + text[end - 1].isspace() + bool(INSIDE_A_WORD.match(text, start)) + bool(ends_inside)


class GuessedUnit:
    """Finds the unit in which a file's spans fit their texts best, from its first rows and all that were read since.

    It chooses only among units that agree on most texts. One row seldom tells, as a shifted span may well cover another
    whole word.
    """

    def __init__(self, head: Sequence[tuple[Doc, list[Offsets]]]) -> None:
        self.certain = {word for doc, ranges in head if not _units_that_differ(doc) for word in doc.text_at(ranges)}
        self.misfits = dict.fromkeys([CHARACTERS, *_COUNTED_TWICE], 0)  # beyond those of characters
        for doc, ranges in head:
            self.add(doc, ranges)

    @property
    def name(self) -> str:
        return min(self.misfits, key=lambda unit: self.misfits[unit])

    def add(self, doc: Doc, ranges: list[Offsets]) -> None:
        for unit in _units_that_differ(doc):
            for given, other in zip(ranges, in_characters(unit, doc, ranges), strict=True):
                self.misfits[unit] += self._misfit(doc.text, *other) - self._misfit(doc.text, *given)

    def _misfit(self, text: str, start: int, end: int) -> int:
        found = misfit(CHARACTERS, text, start, end)
        return -1 if found < _IMPOSSIBLE and text[start:end] in self.certain else found


def _units_that_differ(doc: Doc) -> list[str]:
    return [unit for unit, pattern in _COUNTED_TWICE.items() if pattern.search(doc.text)]
