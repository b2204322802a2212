"""The reader for entities that may overlap."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lockstep.addons.raw_text.marked_spans import as_mark, span_items
from lockstep.doc import Doc
from lockstep.readers.base import Record, read_cell
from lockstep.readers.cells import show
from lockstep.readers.tags import as_tags

if TYPE_CHECKING:
    from lockstep.addons.raw_text.reader import ReadsSpans as TagReader
else:
    from lockstep.readers.tags import TagReader

MAX_SPANS = 2000  # in one row of a spans task


class SpanReader(TagReader):
    """Fills `Doc.spans` with all entities, even if they overlap. It refuses a tag per word."""

    max_texts = 1
    takes = ("skip_labels", "offsets")

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        items = read_cell("label", _only_spans, cell)
        return items is not None and self.add_spans(doc, items)


def _only_spans(cell: Any) -> Sequence[Any] | None:
    items = span_items(cell)
    if items is None and as_tags(cell):
        raise ValueError(f"expected spans like [start, end, label], not {show(cell)}. For tags, set `kind: tagging`.")
    if (count := sum(len(as_mark(item).types) for item in items or ())) > MAX_SPANS:
        raise ValueError(f"there are {count:,} spans, and the limit is {MAX_SPANS:,}. Cut the text into rows.")
    return items
