"""Punctuation in raw text, for a tagger that learnt from tokenised text."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product

import regex

from lockstep.addons.raw_text.words import UNSPACED
from lockstep.doc import Offsets

_RUN = rf"(?:(?!{UNSPACED})[\p{{L}}\p{{N}}]\p{{M}}*)+"
_POSSESSIVE = r"['\u2019][sS]\b"
TOKEN = regex.compile(
    rf"""https?://[^\s<>"]*[\w/]
    | (?:\p{{L}}\.){{2,8}}(?!\w)  # U.S.
    | {_POSSESSIVE}
    | [@\#]?{_RUN} (?: (?: (?!{_POSSESSIVE})[-'\u2019.&_@+:] | (?<=\d)[,/](?=\d) ) {_RUN} )*  # AT&T, O'Brien, 3,000
    | [.!?]+
    | (?=[^\s\x1c-\x1f])\X""",
    regex.VERBOSE,
)
_MARK = regex.compile(r"""[\p{Ps}\p{Pe}\p{Pi}\p{Pf}\p{Terminal_Punctuation}"'\u2013\u2014\u2026\u00a1\u00bf]+""")
_OPENS, _CLOSES = regex.compile(r"\p{Ps}"), regex.compile(r"\p{Pe}")

# A joint is a hyphen or an apostrophe between letters. Raw text is cut at it as the training corpus was.
# It is written as "A - a": whether the word on each side has a capital, and the mark with its spaces.
_JOINT = regex.compile(
    r"(?P<mark>[ ]?[-\u2010\u2011'\u2019][ ]?)(?=(?P<right>\p{L}))(?<=(?P<left>\p{L})[\p{L}\p{M}]*[ ]?[^ ][ ]?)"
)
_HYPHENS = "-\u2010\u2011"
# Where a corpus has no such joint, a name is parted from what has no capital: Oslo-based, d'Orléans, Ankara'da.
_USUAL = {"A-a": "A - a", "a-A": "a - A", "a'A": "a' A", "A'a": "A 'a"}


def split_off_punctuation(text: str) -> list[Offsets]:
    """Cut raw text as corpora with a word per line are cut: marks around a word stand alone, and those inside stay."""
    return [match.span() for match in TOKEN.finditer(text)]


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


def finer_words(text: str, usual: Mapping[str, str]) -> list[Offsets]:
    """Cut raw text at punctuation, and wherever the `usual` way to write a joint has a space."""
    offsets: list[Offsets] = []
    for start, end in split_off_punctuation(text):
        word, edges = text[start:end], [start]
        if "://" not in word and "@" not in word:  # an address is one word
            for match in _JOINT.finditer(word):
                written = usual.get("".join(_sides(match)), "...")
                sides = zip(match.span(), (written[1], written[-2]), strict=True)
                edges += [start + edge for edge, beside in sides if beside == " "]
        offsets += pairwise([*edges, end])
    return offsets


def without_outer_marks(text: str, words: Sequence[Offsets], first: int, last: int) -> tuple[int, int] | None:
    """The first and last word of an entity, without punctuation at its ends that touches a word in the `text`.

    A model that learnt from tokenised text may never have seen such marks. A bracket stays if its partner is inside
    the entity. It is None if nothing is left.
    """
    kept = [at for at in range(first, last + 1) if not _is_attached_mark(text, *words[at])]
    if not kept:
        return None
    start, end = kept[0], kept[-1]
    inside = text[words[start][0] : words[end][1]]
    unclosed = len(_OPENS.findall(inside)) - len(_CLOSES.findall(inside))
    if unclosed < 0 and start > first and _OPENS.match(text, *words[start - 1]):
        start -= 1
    if unclosed > 0 and end < last and _CLOSES.match(text, *words[end + 1]):
        end += 1
    return start, end


def _is_attached_mark(text: str, start: int, end: int) -> bool:
    word, around = text[start:end], text[max(0, start - 1) : start] + text[end : end + 1]
    joins_words = word == "-" and len(around) == 2 and around.isalpha()
    return joins_words or bool(_MARK.fullmatch(word) and around.strip())
