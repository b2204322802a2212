"""Entities that point into a text by character offsets, as annotation tools save them."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lockstep import registry
from lockstep.addons.raw_text.offset_units import OffsetUnit
from lockstep.doc import Offsets, Span
from lockstep.readers.cells import as_text, parsed, show

CONVERTED = "have offsets that count {}. They were converted to characters"
MOVED_SPAN = "have a span whose offsets were a few characters off. Its text was found nearby"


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


def located_spans(text: str, items: Sequence[Any], unit: OffsetUnit | None) -> tuple[list[set[Span]], tuple[str, ...]]:
    """For each of `items`, a span for each of its types, in characters of `text` and with no spaces at its edges.

    Also returns a remark if their offsets had to be changed.
    """
    marked = list(map(marked_span, items))
    offsets = given = [(each.start, each.end) for each in marked]
    remarks: tuple[str, ...] = ()
    if unit is not None and not any(each.quoted for each in marked):  # a quoted text settles its own place
        offsets = unit.in_characters(text, given)
        if offsets != given:
            remarks = (CONVERTED.format(unit.name),)
    spans = []
    for (start, end), (*_, types, quoted) in zip(offsets, marked, strict=True):
        if quoted and text[start:end] != quoted and (found := find_nearby(quoted, text, start)) is not None:
            start, end, remarks = found, found + len(quoted), (MOVED_SPAN,)
        covered = text[start:end]
        if end > len(text):
            raise ValueError(f"the span from {start} to {end} ends outside its text, which has {len(text)} characters.")
        if not covered.strip():
            raise ValueError(f"the span from {start} to {end} covers no word of a text of {len(text)} characters.")
        if quoted and quoted.replace("\\n", " ").split() != covered.split():
            raise ValueError(f"the span from {start} to {end} covers {show(covered)}, and not {show(quoted)}.")
        spans.append({Span(end - len(covered.lstrip()), start + len(covered.rstrip()), name) for name in types})
    return spans, remarks


def tags_over(words: Sequence[Offsets], spans: Collection[Span]) -> list[str]:
    """The BIO tags that come nearest to `spans`. Of those that share a word, the longest wins."""
    starts, ends = [start for start, _ in words], [end for _, end in words]
    tags = ["O"] * len(words)
    for span in sorted(spans, key=lambda span: (span.start - span.end, span)):
        first, stop = bisect_right(ends, span.start), bisect_left(starts, span.end)
        if set(tags[first:stop]) == {"O"}:
            tags[first:stop] = [f"B-{span.label}"] + [f"I-{span.label}"] * (stop - first - 1)
    return tags


def marked_span(item: Any) -> _Marked:
    def first(*keys: str) -> Any:
        return next((item[key] for key in keys if item.get(key) is not None), None)

    if isinstance(item, dict):
        start = first("start", "start_offset", "startOffset", "start_char", "begin")
        end = first("end", "end_offset", "endOffset", "end_char")
        types, quoted = first("label", "labels", "type", "tag", "entity", "entity_group"), first("text")
        if types is None and "formats" in registry.addons():
            from lockstep.addons.formats.annotation_tools import taxonomy_labels

            types = taxonomy_labels(item)
    else:
        start, end, types = item if len(item) == 3 else (None, None, None)
        quoted = None
    names = [as_text(name).strip() for name in (types if isinstance(types, list) else [types])]
    if not (names and all(names) and all(as_text(edge).isdecimal() for edge in (start, end))):
        raise ValueError(f"expected a span such as [start, end, label], but found {show(item)}.")
    return _Marked(int(start), int(end), names, as_text(quoted))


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
