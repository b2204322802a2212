"""A text's entities, and the typed, directed links between them, as annotation tools and SpERT save them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from lockstep.addons.raw_text.bad_marks import LOOSE_END, MOVED, PROBLEMS, add_problem
from lockstep.addons.raw_text.marked_spans import Mark, ReadsMarks, as_mark, span_items
from lockstep.doc import Doc, Link, Offsets, Span
from lockstep.readers.base import Misfit, Record, read_cell
from lockstep.readers.cells import as_label, as_text, is_empty_text, parsed, show
from lockstep.readers.columns import Column, peek
from lockstep.readers.tags import TagReader

MAX_ENTITIES, MAX_LINKS = 1000, 10_000  # in one row
UNTYPED = "related"
NO_TYPE = f"have a link with no type, which is read as {UNTYPED!r}"
TO_ITSELF = "have a link from an entity to itself, which counts as missed"
NO_LINKS = "the file has no links. Label Studio saves them only in its JSON export, and not in JSON-MIN or CSV."

_ENDS = (("from_id", "to_id"), ("head_span", "child_span"), ("head", "tail"))  # the last are SpERT's and ours


class LinkReader(ReadsMarks):
    """Fills `Doc.spans` and `Doc.links`. A prediction reads the entities too, unless a joined task finds them."""

    annotation = "links"
    label_names = ("relations", "links")
    max_texts = 1
    marks = "links"
    takes = ("skip_labels", "offsets")

    @property
    def reads_words(self) -> bool:  # type: ignore[override]
        return self.counts_words and bool(self.spec.joins)

    def input_columns(self) -> list[Column]:
        texts = TagReader(self.spec).input_columns() if self.counts_words else super().input_columns()
        if self.spec.joins and not self.labelled:
            return texts
        name, usual = self.spec.options.get("entities"), ("entities", "spans", "ents", "label", "labels")
        entities = Column("options.entities", name if isinstance(name, int | None) else str(name), usual, is_input=True)
        return [*texts, entities]

    def label_columns(self) -> list[Column]:
        return [replace(column, if_absent=NO_LINKS) for column in super().label_columns()]

    def prepared(self, records: Iterator[Record], file: str) -> Iterator[Record]:
        if len(self.input_columns()) > 1:
            head, records = peek(records)
            self.look_at(head, lambda record: (self._text_of(record), _as_entities(record.inputs[1])[0]))
        return records

    def _text_of(self, record: Record) -> Doc:
        if self.counts_words or isinstance(record.inputs[0], list):
            return TagReader(self.spec).new_doc(record)
        return Doc((read_cell("text", as_text, record.inputs[0]),))

    def new_doc(self, record: Record) -> Doc:
        doc = self._text_of(record)
        for cell in record.inputs[1:]:
            marks, ids = read_cell("options.entities", _as_entities, cell)
            record.others["entities"] = entities = _Entities(marks, ids, self.located(doc, marks))
            doc.spans = entities.spans
        for problem, example in () if self.labelled else doc.extras.get(PROBLEMS, ()):
            if problem != MOVED:  # nothing would count it
                raise ValueError(f"the entity {example} lies outside the text, covers no word, or has no type.")
        doc.words = None
        return doc

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        return read_cell("label", lambda cell: _add_links(doc, cell, record.others["entities"]), cell)

    def inputs(self, doc: Doc) -> tuple[Any, ...]:
        entities = tuple((span.start, span.end, span.label) for span in doc.spans or ())
        return doc.texts if self.spec.joins else (doc.text, entities)

    def from_parts(self, parts: list[Any], given: Any) -> Doc:
        if self.reads_words:
            return Doc(TagReader(self.spec).from_parts(parts, given).texts)
        if self.spec.joins:
            return super().from_parts(parts, given)
        if len(parts) == 2:
            try:
                return self.new_doc(Record(0, parts, None, [], {}))
            except ValueError:
                if not _holds_only_texts(parts):  # those may be meant for another task
                    raise
        raise Misfit("its text and its entities")


def _holds_only_texts(given: Any) -> bool:
    return all(map(_holds_only_texts, given)) if isinstance(given, list | tuple) else isinstance(given, str)


def _as_entities(cell: Any) -> tuple[list[Mark], list[str | None]]:
    """The entities in one cell, and their ids. If none has one, an id is the place in the list."""
    items = [] if is_empty_text(cell) or cell != cell else span_items(cell)
    if items is None:
        raise ValueError(f"expected entities such as [start, end, label], but found {show(cell)}.")
    _check_count(len(items), "entities", MAX_ENTITIES)
    ids = [as_label(item.get("id")) if isinstance(item, dict) else None for item in items]
    return list(map(as_mark, items)), ids if any(ids) else list(map(str, range(len(ids))))


class _Entities:
    """One row's entities, and the names by which its links know them."""

    def __init__(self, marks: list[Mark], ids: list[str | None], located: list[set[Span]]) -> None:
        self.spans = sorted(set().union(*located))
        _check_count(len(self.spans), "entities", MAX_ENTITIES)  # an item may have several types
        self.by_id: dict[str | None, set[Span]] = defaultdict(set)
        self.by_offsets: dict[Offsets, set[Span]] = defaultdict(set)  # as the file gives them
        for mark, name, spans in zip(marks, ids, located, strict=True):
            self.by_offsets[mark.start, mark.end] |= spans
            self.by_id[name] |= spans

    def named_by(self, end: Any) -> set[Span]:
        """What one end of a link points to, by an id or by offsets: an entity for each type that is marked there.

        It is empty if there is no such entity, or if entities in several places have the id.
        """
        if isinstance(end, dict):
            there = self.by_offsets[as_mark(end)[:2]]
            return {span for span in there if span.label == end.get("label")} or there
        named = self.by_id[name] if (name := as_label(end)) else set()
        return named if len({(span.start, span.end) for span in named}) == 1 else set()


def _add_links(doc: Doc, cell: Any, entities: _Entities) -> bool:
    """Give `doc` the distinct links in `cell`, in order. Returns False if the cell is empty."""
    if (items := _link_items(cell)) is None:
        return False
    _check_count(len(items), "links", MAX_LINKS)
    links: set[Link] = set()
    types = list(map(_types, items))
    for item, own in zip(items, types, strict=True):
        for head, tail in _directed_ends(item):
            heads, tails, labels = entities.named_by(head), entities.named_by(tail), own or [UNTYPED]
            if not (heads and tails):
                add_problem(doc, LOOSE_END, f"from {show(head)} to {show(tail)}")
            _check_count(len(heads) * len(tails) * len(labels), "links", MAX_LINKS)
            links.update(Link(*each) for each in product(heads, tails, labels))
        _check_count(len(links), "links", MAX_LINKS)
    if not all(types):
        doc.meta.remarks += (NO_TYPE,)
    if any(link.head == link.tail for link in links):
        doc.meta.remarks += (TO_ITSELF,)
    doc.links = sorted(links)
    return True


def _check_count(count: int, what: str, limit: int) -> None:
    if count > limit:
        raise ValueError(f"there are {count:,} {what}, and the limit is {limit:,}. Cut the text into rows.")


def _link_items(cell: Any) -> Sequence[dict[str, Any]] | None:
    """The links that a cell lists. None if the cell is empty, as in a row that has no label."""
    items = parsed(cell)
    if isinstance(items, str) and items.strip() == "[]":
        return []
    if isinstance(items, list | tuple) and all(isinstance(item, dict) for item in items):
        return items
    if isinstance(items, list | tuple | dict) or as_label(items):
        raise _no_link(cell)
    return None


def _no_link(found: Any) -> ValueError:
    return ValueError(f"expected links such as {{from_id, to_id, type}}, but found {show(found)}.")


def _types(item: dict[str, Any]) -> list[str]:
    """Label Studio lists them in `labels`. Its `type` is always "relation"."""
    if "labels" in item or ("direction" in item and item.get("type") == "relation"):
        given = item.get("labels")
    else:
        given = item.get("label") if item.get("type") is None else item["type"]
    return [name for name in map(as_label, given if isinstance(given, list) else [given]) if name]


def _directed_ends(item: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Label Studio keeps the ends in the order in which they were clicked, and turns the arrow with `direction`."""
    ends = next(((item[head], item[tail]) for head, tail in _ENDS if head in item and tail in item), None)
    if ends is None:
        raise _no_link(item)
    match item.get("direction") or "right":
        case "right":
            return [ends]
        case "left":
            return [ends[::-1]]
        case "bi":
            return [ends, ends[::-1]]
    raise ValueError(f"a link's `direction` is {show(item['direction'])}, and must be right, left or bi.")
