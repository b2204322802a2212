"""Punctuation in raw text, for a tagger that learnt from tokenised text."""

from collections.abc import Sequence

import regex

from lockstep.doc import Offsets
from lockstep.readers.words import UNSPACED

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


def split_off_punctuation(text: str) -> list[Offsets]:
    """Cut raw text as corpora with a word per line are cut: marks around a word stand alone, and those inside stay."""
    return [match.span() for match in TOKEN.finditer(text)]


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
