"""Words and their tags, from lists, from strings, or from character spans on raw text."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import regex

from lockstep.readers.cells import as_list, as_text, parsed, show
from lockstep.readers.limits import MAX_ROW_CHARS
from lockstep.readers.lines import TOO_LONG
from lockstep.readers.rows import Span, Tags, Words

# The letters of scripts that put no spaces between words.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc]"
WORD = rf"(?:(?!{UNSPACED})[\p{{L}}\p{{N}}]\p{{M}}*)+|\S\p{{M}}*"
_WORD = regex.compile(WORD)
_SPACED = regex.compile(r"[^\s\x1c-\x1f]+")  # as `str.split` cuts

INSIDE_A_WORD = "have a span that starts or ends inside a word. The word is learnt whole, and the span counts as missed"
OVERLAPPING = "have spans that overlap. The longest is learnt, and the others count as missed"
MOVED_SPAN = "have a span whose offsets were a few characters off. Its text was found nearby"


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
    if (items := as_list(cell) if printed else None) is None:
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


def span_items(cell: Any) -> Sequence[Any] | None:
    """The entities that a cell lists, or None if it holds anything else."""
    if isinstance(cell := parsed(cell), dict):
        cell = cell.get("entities", [cell])
    if cell == "[]":
        return []
    nested = isinstance(cell, list | tuple) and all(isinstance(item, list | tuple | dict) for item in cell)
    return cell if nested else None


def tags_from_spans(text: str, items: Sequence[Any]) -> tuple[Words, Tags, list[str]]:
    """The words of `text`, their BIO tags, and remarks on the spans that tags cannot express."""
    words, remarks = split_words(text), []
    spans: set[Span] = set()
    for item in items:
        start, end, types, quoted = _span(item)
        if quoted and text[start:end] != quoted and (found := find_nearby(quoted, text, start)) is not None:
            start, end = found, found + len(quoted)
            remarks.append(MOVED_SPAN)
        covered = text[start:end]
        if not (0 <= start < end <= len(text) and covered.strip()):
            raise ValueError(f"the span from {start} to {end} covers no word of a text of {len(text)} characters.")
        if quoted and quoted.replace("\\n", " ").split() != covered.split():
            raise ValueError(f"the span from {start} to {end} covers {show(covered)}, and not {show(quoted)}.")
        spans |= {(end - len(covered.lstrip()), start + len(covered.rstrip()), name) for name in types}
    starts, ends = [start for start, _ in words.offsets], [end for _, end in words.offsets]
    tags = ["O"] * len(words)
    for start, end, name in sorted(spans, key=lambda span: (span[0] - span[1], span)):
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        if first >= stop or (starts[first], ends[stop - 1]) != (start, end):
            remarks.append(INSIDE_A_WORD)
        if set(tags[first:stop]) == {"O"}:
            tags[first:stop] = [f"B-{name}", *[f"I-{name}"] * (stop - first - 1)]
    if any(after[0] < before[1] for before, after in pairwise(sorted(spans))):
        remarks.append(OVERLAPPING)
    return words, Tags(tags, spans), list(dict.fromkeys(remarks))


def _span(item: Any) -> tuple[int, int, list[str], str]:
    """One entity's start, end, types and, if the tool saved it, text."""

    def first(*keys: str) -> Any:
        return next((item[key] for key in keys if item.get(key) is not None), None)

    if isinstance(item, dict):
        start = first("start", "start_offset", "startOffset", "start_char", "begin")
        end = first("end", "end_offset", "endOffset", "end_char")
        types, quoted = first("label", "labels", "type", "tag", "entity", "entity_group"), first("text")
    else:
        start, end, types, quoted = (*item, None) if len(item) == 3 else (None, None, None, None)
    names = [as_text(name).strip() for name in (types if isinstance(types, list) else [types])]
    if not (names and all(names) and all(as_text(edge).isdecimal() for edge in (start, end))):
        raise ValueError(f"expected a span such as [start, end, label], but found {show(item)}.")
    return int(start), int(end), names, as_text(quoted)


def find_nearby(part: str, text: str, start: int, slack: int = 5) -> int | None:
    """Where `part` lies in `text`, given an offset that may be slightly off. None if it is not near.

    The offset may count UTF-16 units, as browsers do, or UTF-8 bytes, or two characters for each line end.
    Beyond that, it may be off by `slack` characters.
    """
    if start < 0:
        return None
    guesses = [
        start,
        len(text.encode("utf-16-le")[: 2 * start].decode("utf-16-le", "ignore")),
        len(text.encode()[:start].decode(errors="ignore")),
        len(text.replace("\n", "\r\n")[:start].replace("\r\n", "\n")),
    ]
    for distance in range(slack + 1):
        for guess in guesses:
            for place in (guess - distance, guess + distance):
                if place >= 0 and text.startswith(part, place):
                    return place
    return None
