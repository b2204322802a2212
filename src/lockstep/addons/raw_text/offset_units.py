"""What a file's span offsets count: characters, UTF-16 units as browsers do, or two characters for a line end."""

import re
from bisect import bisect_left

import regex

from lockstep.addons.raw_text.words import LETTER
from lockstep.doc import Offsets

CHARACTERS = "characters"
# For each other unit, the characters that it counts twice.
_COUNTED_TWICE = {
    "UTF-16 units": re.compile("[\U00010000-\U0010ffff]"),
    "two characters for a line end": re.compile(r"(?<!\r)\n"),
}
_INSIDE_A_WORD = regex.compile(rf"(?<={LETTER}\p{{M}}*)(?:{LETTER}|\p{{M}})")
_IMPOSSIBLE = 3  # counts against a unit as three untidy edges do


class OffsetUnit:
    """Finds the unit in which a file's spans fit their texts best, from its first rows and all that were read since.

    One row seldom tells, as a shifted span may well cover another whole word.
    """

    def __init__(self, head: list[tuple[str, list[Offsets]]]) -> None:
        self.certain = {text[a:b] for text, ranges in head if not _units_that_differ(text) for a, b in ranges}
        self.misfits = dict.fromkeys([CHARACTERS, *_COUNTED_TWICE], 0)  # beyond those of characters
        for text, ranges in head:
            self.in_characters(text, ranges)

    @property
    def name(self) -> str:
        return min(self.misfits, key=lambda unit: self.misfits[unit])

    def in_characters(self, text: str, ranges: list[Offsets]) -> list[Offsets]:
        """One row's `ranges`, as Python counts them."""
        readings = {unit: _converted(text, ranges, unit) for unit in _units_that_differ(text)}
        for unit, converted in readings.items():
            for given, other in zip(ranges, converted, strict=True):
                self.misfits[unit] += self._misfit(text, *other) - self._misfit(text, *given)
        return readings.get(self.name, ranges)

    def _misfit(self, text: str, start: int, end: int) -> int:
        """How unlike a marked entity this stretch of `text` is."""
        if not 0 <= start < end <= len(text):
            return _IMPOSSIBLE
        if text[start:end] in self.certain:
            return -1
        spaces = [edge for edge in (text[start], text[end - 1]) if edge.isspace()]
        return len(spaces) + len([edge for edge in (start, end) if _INSIDE_A_WORD.match(text, edge)])


def _units_that_differ(text: str) -> list[str]:
    return [unit for unit, pattern in _COUNTED_TWICE.items() if pattern.search(text)]


def _converted(text: str, ranges: list[Offsets], unit: str) -> list[Offsets]:
    doubled = [match.start() + before for before, match in enumerate(_COUNTED_TWICE[unit].finditer(text))]
    return [(start - bisect_left(doubled, start), end - bisect_left(doubled, end)) for start, end in ranges]
