"""Entities in characters of a text, from a tag for each of its words."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import regex

from lockstep.readers.rows import Words
from lockstep.readers.words import UNSPACED
from lockstep.tasks.tagging.schemes import entities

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


def split_off_punctuation(text: str) -> Words:
    """Cut raw text as corpora with a word per line are cut: marks around a word stand alone, and those inside stay."""
    return Words(text, [match.span() for match in TOKEN.finditer(text)])


def joined_by_spaces(words: Sequence[str]) -> Words:
    """`words`, with their offsets in the text that has one space between them."""
    offsets, start = [], 0
    for word in words:
        offsets.append((start, start + len(word)))
        start += len(word) + 1
    return Words(" ".join(words), offsets)


def entity_ranges(words: Words, tags: Sequence[str], trim: bool) -> list[tuple[str, int, int]]:
    """(type, first word, last word) of each entity, in the text's order.

    With `trim`, punctuation that touches a word in the text is left off an entity's ends. A model that learnt from
    tokenised text may never have seen it. A bracket stays if its partner is inside the entity.
    """
    found = []
    for kind, first, last in sorted(entities(tags), key=lambda entity: entity[1]):
        kept = [at for at in range(first, last + 1) if not (trim and _is_attached_mark(words, at))]
        if not kept:
            continue
        start, end = kept[0], kept[-1]
        inside = words.text[words.offsets[start][0] : words.offsets[end][1]]
        unclosed = len(_OPENS.findall(inside)) - len(_CLOSES.findall(inside))
        if unclosed < 0 and start > first and _OPENS.match(words[start - 1]):
            start -= 1
        if unclosed > 0 and end < last and _CLOSES.match(words[end + 1]):
            end += 1
        found.append((kind, start, end))
    return found


def _is_attached_mark(words: Words, at: int) -> bool:
    start, end = words.offsets[at]
    around = words.text[max(0, start - 1) : start] + words.text[end : end + 1]
    joins_words = words[at] == "-" and len(around) == 2 and around.isalpha()
    return joins_words or bool(_MARK.fullmatch(words[at]) and around.strip())


def described(words: Words, ranges: Sequence[tuple[str, int, int]], scores: Sequence[float]) -> list[dict[str, Any]]:
    """Each range of words as an entity of the output. Its score is the mean of its words' `scores`."""
    found = []
    for label, first, last in ranges:
        start, end, score = words.offsets[first][0], words.offsets[last][1], fmean(scores[first : last + 1])
        found.append({"start": start, "end": end, "text": words.text[start:end], "label": label, "score": score})
    return found
