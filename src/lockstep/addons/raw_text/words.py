"""Where the words of a raw text are."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import regex

from lockstep.doc import Offsets

# The letters of scripts that put no spaces between words.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc]"
LETTER = rf"(?!{UNSPACED})[\p{{L}}\p{{N}}]"  # or digit, of a script with spaces
WORD = rf"(?:{LETTER}\p{{M}}*)+|\S\p{{M}}*"
_WORD = regex.compile(WORD)
INSIDE_A_WORD = regex.compile(rf"(?<={LETTER}\p{{M}}*){LETTER}|(?<=\S)\p{{M}}")  # matches at such a place


def split_words(text: str) -> list[Offsets]:
    """Cut raw text into words.

    A word is a run of letters and digits, one punctuation mark or symbol, or one character of a script without spaces.
    """
    return [match.span() for match in _WORD.finditer(text)]


def widened_to(words: Sequence[Offsets], start: int, end: int) -> Offsets:
    """The offsets of those `words` that reach into this range."""
    first = bisect_right(words, start, key=lambda word: word[1])
    stop = bisect_left(words, end, key=lambda word: word[0])
    return words[first][0], words[stop - 1][1]
