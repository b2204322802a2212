"""Spans that point into a text by offsets, as annotation tools and data sets save them."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, get_args

import regex

from lockstep import registry
from lockstep.addons.raw_text.bad_marks import FEW, FITTING, MOVED, NO_TYPE, NO_WORD, NOT_FOUND, add_problem
from lockstep.addons.raw_text.offset_units import CHARACTERS, UNIT_NAMES, WORDS, GuessedUnit, in_characters, misfit
from lockstep.addons.raw_text.settings import OffsetsKey, OffsetsValue
from lockstep.addons.raw_text.word_parts import exceeds
from lockstep.doc import Doc, Offsets, Span
from lockstep.readers.base import DocReader, Record
from lockstep.readers.cells import as_text, parsed, show
from lockstep.readers.columns import Column
from lockstep.readers.suggestions import SUGGESTED_BY

CONVERTED = "have offsets that count {}. They were converted to characters"
BETTER = 4  # another value of `offsets` fits if it has so many times fewer misfits
LEAST_MISFITS = 4  # fewer prove nothing


class Mark(NamedTuple):
    """One entity or answer, as its file gives it."""

    start: int  # negative if the file does not know it
    end: int
    types: list[str]
    quoted: str  # its text, or "" if the file leaves that out


class SpanFinder:
    """Finds one file's marks in their texts.

    Args:
        offsets: The task key.
        head: The file's first rows.

    Attributes:
        advice: Names another value of `offsets`, if that fits the first rows far better.
    """

    def __init__(self, offsets: str | None, head: Sequence[tuple[Doc, list[Mark]]] = ()) -> None:
        self.offsets, self.head = offsets, head
        self.guessed = GuessedUnit([(doc, _unquoted(marks)) for doc, marks in head])
        self.advice = self._advice()

    @property
    def counting(self) -> str:
        return self.offsets or self.guessed.name

    def spans(self, doc: Doc, marks: Sequence[Mark]) -> list[set[Span]]:
        """For each of `marks`, a span for each of its types, or none if it is dropped. `doc` gets their problems."""
        if marks and doc.words is not None and not self.counting.startswith(WORDS):
            raise ValueError(self._advice_on_words(doc, marks))
        given = [(mark.start, mark.end) for mark in marks]
        if not self.offsets:
            self.guessed.add(doc, _unquoted(marks))
        # A quoted text settles its own place.
        counting = self.offsets or (CHARACTERS if any(mark.quoted for mark in marks) else self.guessed.name)
        ranges = in_characters(counting, doc, given)
        if not self.offsets and ranges != given:
            doc.meta.remarks += (CONVERTED.format(UNIT_NAMES[counting]),)
        if self.advice:
            doc.extras[FITTING] = self.advice
        return [_spans_of(doc, mark, *each) for mark, each in zip(marks, ranges, strict=True)]

    def _misfits(self, offsets: str) -> int:
        return sum(
            _quoted_range(doc.text, mark, *each) is None if mark.quoted else misfit(offsets, doc.text, *each)
            for doc, marks in self.head
            for mark, each in zip(marks, in_characters(offsets, doc, [mark[:2] for mark in marks]), strict=True)
        )

    def _advice(self) -> str:
        misfits, marks = self._misfits(self.counting), sum(len(marks) for _, marks in self.head)
        if misfits < LEAST_MISFITS or not exceeds(misfits, FEW, marks):
            return ""
        has_words = any(doc.words is not None for doc, _ in self.head)
        best = min((each for each in get_args(OffsetsValue) if not has_words or WORDS in each), key=self._misfits)
        if self._misfits(best) * BETTER > misfits:
            return ""
        doc, marks_of_doc = next((doc, marks) for doc, marks in self.head if marks)
        if marks_of_doc[0].quoted:
            return f"`offsets: {best}` fits"
        now, then = (_reading(each, doc, marks_of_doc[0]) for each in (self.counting, best))
        return f"`offsets: {best}` fits" + (f", which reads {then} in place of {now}" if now != then else "")

    def _advice_on_words(self, doc: Doc, marks: Sequence[Mark]) -> str:
        misfits = {each: self._misfits(each) for each in get_args(OffsetsValue) if WORDS in each}
        fitting = [each for each in misfits if misfits[each] <= BETTER * min(misfits.values())]
        values = " or ".join(f"`offsets: {each}`, which reads {_reading(each, doc, marks[0])}" for each in fitting)
        return (
            f"the text is a list of words. If its spans count words, set {values}. "
            "Spans that count characters need raw text: set `text` to its column."
        )


class ReadsMarks(DocReader):
    """A reader that takes the key `offsets`."""

    finder: SpanFinder | None = None  # that of the file which is being read

    @property
    def offsets(self) -> str | None:
        return OffsetsKey.of(self.spec).offsets

    @property
    def counts_words(self) -> bool:
        return WORDS in (self.offsets or "")

    @property
    def key(self) -> str:
        return f"{super().key} {self.offsets}"

    def side_columns(self) -> tuple[list[Column], list[Column]]:
        required, optional = super().side_columns()
        return required, [*optional, Column(SUGGESTED_BY)]

    def look_at(self, head: Sequence[Record], read: Callable[[Record], tuple[Doc, list[Mark]]]) -> None:
        """Make the `finder` from a file's first records."""
        rows = []
        for record in head:
            with suppress(ValueError):  # the row's own error comes later, with its line
                rows.append(read(record))
        is_doccanos = any(record.others.get(SUGGESTED_BY) for record in head)
        self.finder = SpanFinder(self.offsets or ("utf16" if is_doccanos else None), rows)

    def located(self, doc: Doc, marks: Sequence[Mark]) -> list[set[Span]]:
        return (self.finder or SpanFinder(self.offsets)).spans(doc, marks)


def _unquoted(marks: Iterable[Mark]) -> list[Offsets]:
    return [(mark.start, mark.end) for mark in marks if not mark.quoted]


def _reading(offsets: str, doc: Doc, mark: Mark) -> str:
    return show(*doc.text_at(in_characters(offsets, doc, [mark[:2]])))


def _spans_of(doc: Doc, mark: Mark, start: int, end: int) -> set[Span]:
    """They have no spaces at their edges."""
    text, example = doc.text, show(mark.quoted) if mark.quoted else f"from {mark.start} to {mark.end}"
    found = _quoted_range(text, mark, start, end) if mark.quoted else (start, end)
    if found is None:
        add_problem(doc, NOT_FOUND, example)
    elif not (0 <= found[0] < found[1] <= len(text) and (covered := text[found[0] : found[1]]).strip()):
        add_problem(doc, NO_WORD, example)
    elif not mark.types:
        add_problem(doc, NO_TYPE, example)
    else:
        if mark.start >= 0 and found[0] != start:
            add_problem(doc, MOVED, example)
        edges = found[1] - len(covered.lstrip()), found[0] + len(covered.rstrip())
        return {Span(*edges, name) for name in mark.types}
    return set()


def _quoted_range(text: str, mark: Mark, start: int, end: int) -> Offsets | None:
    """Where the words that `mark` quotes are: at its offsets, near them, or at their only place in `text`.

    Without offsets they are at their first place, and a whole word wins over a match inside one.
    """
    if start >= 0 and text.startswith(mark.quoted, start):
        return start, start + len(mark.quoted)
    if start >= 0 and end <= len(text) and mark.quoted.replace("\\n", " ").split() == text[start:end].split():
        return start, end
    spellings = [mark.quoted, *(unicodedata.normalize(form, mark.quoted.strip()) for form in ("NFC", "NFD"))]
    if not (part := next((each for each in (*spellings, mark.quoted.strip()) if each in text), "")):
        return None
    if text.count(part) == 1:
        found: int | None = text.find(part)
    elif mark.start < 0:
        whole = regex.search(rf"(?<!\w){regex.escape(part)}(?!\w)", text)
        found = whole.start() if whole else text.find(part)
    else:
        found = _find_nearby(part, text, start)
    return None if found is None else (found, found + len(part))


def _find_nearby(part: str, text: str, start: int, slack: int = 5) -> int | None:
    """Where `part` lies in `text`, given an offset that may be slightly off. None if it is not near.

    The offset may count UTF-16 units, as browsers do, or UTF-8 bytes, or two characters for each line end.
    Beyond that, it may be off by `slack` characters.
    """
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


def span_items(cell: Any) -> Sequence[Any] | None:
    """The entities that a cell lists, or None if it holds anything else."""
    cell = parsed(cell)
    if isinstance(cell, dict):
        cell = cell.get("entities", [cell])
    if cell == "[]":
        return []
    nested = isinstance(cell, list | tuple) and all(isinstance(item, list | tuple | dict) for item in cell)
    return cell if nested else None


def as_mark(item: Any) -> Mark:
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
    if not all(as_text(edge).removeprefix("-").isdecimal() for edge in (start, end)):
        raise ValueError(f"expected a span such as [start, end, label], but found {show(item)}.")
    names = [as_text(name).strip() for name in (types if isinstance(types, list) else [types])]
    return Mark(int(start), int(end), list(filter(None, names)), as_text(quoted))


def tags_over(words: Sequence[Offsets], spans: Collection[Span]) -> list[str]:
    """The BIO tags that come nearest to `spans`. Of those that share a word, the longest wins."""
    starts, ends = [start for start, _ in words], [end for _, end in words]
    tags = ["O"] * len(words)
    for span in sorted(spans, key=lambda span: (span.start - span.end, span)):
        first, stop = bisect_right(ends, span.start), bisect_left(starts, span.end)
        if set(tags[first:stop]) == {"O"}:
            tags[first:stop] = [f"B-{span.label}"] + [f"I-{span.label}"] * (stop - first - 1)
    return tags
