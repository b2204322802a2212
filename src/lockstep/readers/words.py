"""Words and their tags, from lists or from strings."""

from collections.abc import Sequence
from typing import Any

import regex

from lockstep.readers.cells import as_list, as_text
from lockstep.readers.limits import MAX_ROW_CHARS, TOO_LONG
from lockstep.readers.rows import Words

# The letters of scripts that put no spaces between words.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc]"
LETTER = rf"(?!{UNSPACED})[\p{{L}}\p{{N}}]"  # or digit, of a script with spaces
WORD = rf"(?:{LETTER}\p{{M}}*)+|\S\p{{M}}*"
_WORD = regex.compile(WORD)
_SPACED = regex.compile(r"[^\s\x1c-\x1f]+")  # as `str.split` cuts


def split_words(text: str) -> Words:
    """Cut raw text into words, with their character offsets.

    A word is a run of letters and digits, one punctuation mark or symbol, or one character of a script without spaces.
    """
    return Words(text, [match.span() for match in _WORD.finditer(text)])


def split_at_spaces(text: str) -> Words:
    return Words(text, [match.span() for match in _SPACED.finditer(text)])


def as_words(cell: Any) -> list[str]:
    """A list as it is, or a text cut at white space."""
    printed = not isinstance(cell, str) or cell.lstrip().startswith(("['", '["', "[]"))  # "( 1 )" is a sentence
    items = as_list(cell) if printed else None
    if items is None:
        return split_at_spaces(as_text(cell))
    words = [as_text(item) for item in items]
    if sum(map(len, words)) > MAX_ROW_CHARS:
        raise ValueError(f"the text is {TOO_LONG}.")
    return words


def as_tags(cell: Any, names: Sequence[str] = ()) -> list[str] | None:
    """A list of tags, in which a number stands for one of the `names`."""
    items = as_list(cell)
    tags = as_text(cell).split() if items is None else [as_text(item).strip() for item in items]
    if any(tags) and not all(tags):
        raise ValueError(f"word {tags.index('') + 1} has no tag.")
    if names and any(map(str.isdecimal, tags)) and not any(map(str.isdecimal, names)):
        numbered = {str(number): name for number, name in enumerate(names)}
        tags = [numbered.get(tag, tag) for tag in tags]
    return tags if any(tags) else None
