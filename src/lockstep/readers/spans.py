"""Labels that point into a text by character offsets: entities, and answers to a question."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import regex

from lockstep.readers.annotation_tools import taxonomy_labels
from lockstep.readers.cells import as_label, as_text, parsed, show
from lockstep.readers.offset_units import OffsetUnit
from lockstep.readers.rows import Span, Tags, Words
from lockstep.readers.words import split_words

CONVERTED = "have offsets that count {}. They were converted to characters"
OVERLAPPING = (
    "have spans that overlap. The longest is learnt, and the others count as missed. To learn all, set `kind: spans`"
)
MOVED_SPAN = "have a span whose offsets were a few characters off. Its text was found nearby"
MOVED_ANSWER = "have an answer whose `answer_start` was a few characters off. It was found nearby"

Answers = list[tuple[str, int | None]]


class _Marked(NamedTuple):
    """One entity, as a tool saved it."""

    start: int
    end: int
    types: list[str]
    quoted: str  # its text, or "" if the tool leaves that out


def span_items(cell: Any) -> Sequence[Any] | None:
    """The entities that a cell lists, or None if it holds anything else."""
    cell = parsed(cell)
    if isinstance(cell, dict):
        cell = cell.get("entities", [cell])
    if cell == "[]":
        return []
    nested = isinstance(cell, list | tuple) and all(isinstance(item, list | tuple | dict) for item in cell)
    return cell if nested else None


def offset_unit(head: Iterable[tuple[Any, Any]]) -> OffsetUnit:
    """The unit of a file's offsets, from the text and the label cell of each of its first rows."""
    rows = []
    for text, cell in head:
        with suppress(ValueError):  # the row's own error comes later, with its line
            if isinstance(text, str) and (items := span_items(cell)):
                rows.append((text, [(each.start, each.end) for each in map(marked_span, items) if not each.quoted]))
    return OffsetUnit(rows)


def tags_from_spans(text: str, items: Sequence[Any], unit: OffsetUnit | None = None) -> tuple[Words, Tags, list[str]]:
    """The words of `text`, their BIO tags, and remarks on the spans. With no `unit`, offsets count characters."""
    located, remarks = located_spans(text, items, unit)
    spans = set().union(*located)
    if any(after[0] < before[1] for before, after in pairwise(sorted(spans))):
        remarks.append(OVERLAPPING)
    words = split_words(text)
    return words, tags_over(words, spans), remarks


def located_spans(text: str, items: Sequence[Any], unit: OffsetUnit | None) -> tuple[list[set[Span]], list[str]]:
    """For each of `items`, a span for each of its types, in characters of `text`. Also the remarks on them."""
    marked, remarks = list(map(marked_span, items)), []
    if unit is not None and not any(each.quoted for each in marked):  # a quoted text settles its own place
        given = [(each.start, each.end) for each in marked]
        if (ranges := unit.in_characters(text, given)) != given:
            marked = [each._replace(start=start, end=end) for each, (start, end) in zip(marked, ranges, strict=True)]
            remarks.append(CONVERTED.format(unit.name))
    spans, moved = _checked_spans(text, marked)
    return spans, moved + remarks


def tags_over(words: Words, spans: Collection[Span]) -> Tags:
    """The BIO tags that come nearest to `spans`. Of those that share a word, the longest wins."""
    starts, ends = [start for start, _ in words.offsets], [end for _, end in words.offsets]
    tags = ["O"] * len(words)
    for start, end, name in sorted(spans, key=lambda span: (span[0] - span[1], span)):
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        if set(tags[first:stop]) == {"O"}:
            tags[first:stop] = [f"B-{name}"] + [f"I-{name}"] * (stop - first - 1)
    return Tags(tags, spans)


def _checked_spans(text: str, marked: Sequence[_Marked]) -> tuple[list[set[Span]], list[str]]:
    """The spans with their true offsets and no spaces at their edges, and a remark if one had to be moved."""
    spans, remarks = [], []
    for start, end, types, quoted in marked:
        if quoted and text[start:end] != quoted and (found := _find_nearby(quoted, text, start)) is not None:
            start, end = found, found + len(quoted)
            remarks = [MOVED_SPAN]
        covered = text[start:end]
        if end > len(text):
            raise ValueError(f"the span from {start} to {end} ends outside its text, which has {len(text)} characters.")
        if not covered.strip():
            raise ValueError(f"the span from {start} to {end} covers no word of a text of {len(text)} characters.")
        if quoted and quoted.replace("\\n", " ").split() != covered.split():
            raise ValueError(f"the span from {start} to {end} covers {show(covered)}, and not {show(quoted)}.")
        spans.append({(end - len(covered.lstrip()), start + len(covered.rstrip()), name) for name in types})
    return spans, remarks


def marked_span(item: Any) -> _Marked:
    def first(*keys: str) -> Any:
        return next((item[key] for key in keys if item.get(key) is not None), None)

    if isinstance(item, dict):
        start = first("start", "start_offset", "startOffset", "start_char", "begin")
        end = first("end", "end_offset", "endOffset", "end_char")
        types, quoted = first("label", "labels", "type", "tag", "entity", "entity_group"), first("text")
        types = taxonomy_labels(item) if types is None else types
    else:
        start, end, types = item if len(item) == 3 else (None, None, None)
        quoted = None
    names = [as_text(name).strip() for name in (types if isinstance(types, list) else [types])]
    if not (names and all(names) and all(as_text(edge).isdecimal() for edge in (start, end))):
        raise ValueError(f"expected a span such as [start, end, label], but found {show(item)}.")
    return _Marked(int(start), int(end), names, as_text(quoted))


def as_answers(cell: Any, release: int | None = None) -> Answers | None:
    if isinstance(cell, str) and cell.strip() == "[]":
        return []
    if isinstance(cell, str) and re.search("answer_start|[\"']start[\"']", cell):
        cell = parsed(cell)
    if not isinstance(cell, list | dict):
        text = as_label(cell)
        return [(text, None)] if text else None
    try:
        pairs = _texts_and_starts(cell, None if release == 2 else "start")
        return [(as_text(text), None if start is None else int(start)) for text, start in pairs if as_label(text)]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(f"expected answers with `text` and `answer_start`, not {show(cell)}.") from None


def _texts_and_starts(cell: list[Any] | dict[str, Any], other_key: str | None) -> list[tuple[Any, Any]]:
    def start_of(answer: dict[Any, Any], default: Any = None) -> Any:
        return answer.get("answer_start", answer.get(other_key, default))

    if isinstance(cell, list):
        return [(each["text"], start_of(each)) if isinstance(each, dict) else (each, None) for each in cell]
    if isinstance(cell["text"], list):  # as on the hub: a list of texts, and a list of starts
        return list(zip(cell["text"], start_of(cell, [None] * len(cell["text"])), strict=True))
    return [(cell["text"], start_of(cell))]


def located_answers(answers: Answers, context: str, release: int | None = None) -> tuple[Answers, list[str]]:
    """The answers with their true offsets, and a remark if one had to be moved."""
    found: Answers = []
    remarks = []
    for written, start in answers:
        text = written if written in context else written.strip()
        if text not in context:
            raise ValueError(f"the answer {show(text)} is not in the context.")
        if start is None:
            whole = regex.search(rf"(?<!\w){regex.escape(text)}(?!\w)", context) if context.count(text) > 1 else None
            start = whole.start() if whole and release != 2 else context.find(text)
        elif start < 0 or not context.startswith(text, start):
            if (near := _find_nearby(text, context, start)) is None:
                raise ValueError(
                    f"`answer_start` is {start}, but the context has {show(text)} at {context.find(text)}."
                )
            start, remarks = near, [MOVED_ANSWER]
        found.append((text, start))
    return found, remarks


def _find_nearby(part: str, text: str, start: int, slack: int = 5) -> int | None:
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
