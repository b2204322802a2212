"""What `TagReader` gains: entities that are marked by their offsets."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

from lockstep.addons.raw_text.marked_spans import Mark, ReadsMarks, as_mark, span_items, tags_over
from lockstep.addons.raw_text.words import split_words
from lockstep.doc import Doc
from lockstep.readers.base import DocReader, Record, read_cell
from lockstep.readers.columns import Column, peek
from lockstep.readers.unannotated import ANNOTATOR, by_annotator

if TYPE_CHECKING:
    from lockstep.readers.tags import TagReader
else:
    TagReader = DocReader  # the registry mixes this class into it

OVERLAPPING = (
    "have spans that overlap. The longest is learnt, and the others count as missed. To learn all, set `kind: spans`"
)


class ReadsSpans(ReadsMarks, TagReader):
    """From a file of spans, it fills `Doc.spans`, and the `words` and `tags` that come nearest to them."""

    marks = "spans"
    takes: ClassVar[tuple[str, ...]] = ("skip_labels", "group", "offsets")

    def side_columns(self) -> tuple[list[Column], list[Column]]:
        required, optional = super().side_columns()
        return required, [*optional, ANNOTATOR] if self.labelled else optional

    def prepared(self, records: Iterator[Record], file: str) -> Iterator[Record]:
        head, records = peek(super().prepared(by_annotator(records, fits=span_items), file))
        self.look_at(head, self._marks_in)
        # An empty list is a text with no entities in a file of spans, and an unlabelled row in a file of tags.
        self.has_tags = False
        with suppress(ValueError):
            cells = (record.label for record in head if not self.is_skipped(record.label))
            self.has_tags = any(cell and span_items(cell) is None for cell in cells)
        return records

    def _marks_in(self, record: Record) -> tuple[Doc, list[Mark]]:
        return self.new_doc(record), list(map(as_mark, span_items(record.label) or ()))

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        items = read_cell("label", span_items, cell)
        if items is None or (self.has_tags and not items):
            return super().annotate(doc, cell, record)
        if self.add_spans(doc, items):
            _add_tags(doc)
        return doc.spans is not None

    def leave_out(self, doc: Doc, names: Container[str]) -> None:
        """A span that is left out may have covered another, which now gets its tags."""
        super().leave_out(doc, names)
        if doc.spans is not None and doc.tags is not None:
            _add_tags(doc)

    def add_spans(self, doc: Doc, items: Sequence[Any]) -> bool:
        if doc.words is not None and not (items or self.counts_words):
            return False
        doc.spans = sorted(set().union(*self.located(doc, list(map(as_mark, items)))))
        doc.words = split_words(doc.text)
        return True


def _add_tags(doc: Doc) -> None:
    spans = doc.spans or []
    doc.tags = tags_over(doc.words or [], spans)
    overlaps = any(after.start < before.end for before, after in pairwise(spans))
    doc.meta.remarks = tuple(each for each in doc.meta.remarks if each != OVERLAPPING) + (OVERLAPPING,) * overlaps
