"""Hyphens and apostrophes between letters. Raw text is cut at them as the training corpus was."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product

import regex

from lockstep.doc import Offsets

# A joint is written as "A - a": whether the word on each side has a capital, and the mark with its spaces.
_JOINT = regex.compile(
    r"(?P<mark>[ ]?[-\u2010\u2011'\u2019][ ]?)(?=(?P<right>\p{L}))(?<=(?P<left>\p{L})[\p{L}\p{M}]*[ ]?[^ ][ ]?)"
)
_HYPHENS = "-\u2010\u2011"
# Where a corpus has no such joint, a name is parted from what has no capital: Oslo-based, d'Orléans, Ankara'da.
_USUAL = {"A-a": "A - a", "a-A": "a - A", "a'A": "a' A", "A'a": "A 'a"}


def _sides(match: regex.Match[str]) -> tuple[str, str, str]:
    left, right = ("A" if match[side].isupper() else "a" for side in ("left", "right"))
    return left, "-" if match["mark"].strip() in _HYPHENS else "'", right


def joints_in(words: Sequence[str]) -> Iterator[str]:
    """How a tokenised sentence writes each of its joints."""
    for match in _JOINT.finditer(" ".join(words)):
        left, mark, right = _sides(match)
        yield left + regex.sub(r"\S", mark, match["mark"]) + right


def usual_joints(counts: Mapping[str, int]) -> dict[str, str]:
    """For each joint without spaces, such as "A-a", how a corpus with these `counts` of `joints_in` writes it."""
    usual = {}
    for left, mark, right in product("Aa", "-'", "Aa"):
        joint = left + mark + right
        usual[joint] = _USUAL.get(joint, joint)
        for first in "aA" if joint == "a-a" else left:  # a name may be typed without its capital
            found = {each: counts.get(first + each + right, 0) for each in (mark, f" {mark} ", f"{mark} ", f" {mark}")}
            if any(found.values()):
                usual[joint] = left + max(found, key=lambda each: found[each]) + right  # a tie goes to the first
                break
    return usual


def split_at_joints(text: str, words: list[Offsets], usual: Mapping[str, str]) -> list[Offsets]:
    """Cut `words` further, wherever the `usual` way to write a joint has a space."""
    offsets: list[Offsets] = []
    for start, end in words:
        word, edges = text[start:end], [start]
        if "://" not in word and "@" not in word:  # an address is one word
            for match in _JOINT.finditer(word):
                written = usual.get("".join(_sides(match)), "...")
                sides = zip(match.span(), (written[1], written[-2]), strict=True)
                edges += [start + edge for edge, beside in sides if beside == " "]
        offsets += pairwise([*edges, end])
    return offsets
