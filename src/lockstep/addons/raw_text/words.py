"""Where the words of a raw text are."""

import regex

from lockstep.doc import Offsets

# The letters of scripts that put no spaces between words.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc]"
LETTER = rf"(?!{UNSPACED})[\p{{L}}\p{{N}}]"  # or digit, of a script with spaces
WORD = rf"(?:{LETTER}\p{{M}}*)+|\S\p{{M}}*"
_WORD = regex.compile(WORD)


def split_words(text: str) -> list[Offsets]:
    """Cut raw text into words.

    A word is a run of letters and digits, one punctuation mark or symbol, or one character of a script without spaces.
    """
    return [match.span() for match in _WORD.finditer(text)]
