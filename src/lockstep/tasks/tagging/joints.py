"""Hyphens and apostrophes between letters. Raw text is cut at them as the training corpus was."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import regex

from lockstep.readers.rows import Words

# A joint is written as "A - a": whether the word on each side has a capital, and the mark with its spaces.
JOINT = "letters joined as in "  # a trait
_JOINT = regex.compile(
    r"(?P<mark>[ ]?[-\u2010\u2011'\u2019][ ]?)(?=(?P<right>\p{L}))(?<=(?P<left>\p{L})[\p{L}\p{M}]*[ ]?[^ ][ ]?)"
)
_HYPHENS = "-\u2010\u2011"
_SPACES = [("", ""), (" ", " "), ("", " "), (" ", "")]  # a tie goes to the first
# Where a corpus has no such joint, a name is parted from what has no capital: Oslo-based, d'Orléans, Ankara'da.
_USUAL = {"A-a": (" ", " "), "a-A": (" ", " "), "a'A": ("", " "), "A'a": (" ", "")}


def _sides(match: regex.Match[str]) -> tuple[str, str, str]:
    left, right = ("A" if match[side].isupper() else "a" for side in ("left", "right"))
    return left, "-" if match["mark"].strip() in _HYPHENS else "'", right


def traits_of_joints(words: Sequence[str]) -> Iterator[str]:
    """How a tokenised sentence writes each of its joints."""
    for match in _JOINT.finditer(" ".join(words)):
        left, mark, right = _sides(match)
        yield JOINT + left + regex.sub(r"\S", mark, match["mark"]) + right


def split_at_joints(words: Words, traits: Mapping[str, int]) -> Words:
    """Cut `words` further, at each joint as the corpus with these `traits` most often is."""
    offsets: list[tuple[int, int]] = []
    for word, (start, end) in zip(words, words.offsets, strict=True):
        edges = [start]
        if "://" not in word and "@" not in word:  # an address is one word
            for match in _JOINT.finditer(word):
                spaces = _spaces(*_sides(match), traits)
                edges += [start + edge for edge, space in zip(match.span(), spaces, strict=True) if space]
        offsets += pairwise([*edges, end])
    return Words(words.text, offsets)


def _spaces(left: str, mark: str, right: str, traits: Mapping[str, int]) -> tuple[str, str]:
    """The space before the mark, and the one after it."""
    shapes = [(left, right)]
    if shapes == [("a", "a")] and mark == "-":  # a name may be typed without its capital
        shapes.append(("A", "a"))
    for first, last in shapes:
        counts = {each: traits.get(f"{JOINT}{first}{each[0]}{mark}{each[1]}{last}", 0) for each in _SPACES}
        if any(counts.values()):
            return max(counts, key=lambda each: counts[each])
    return _USUAL.get(left + mark + right, ("", ""))
