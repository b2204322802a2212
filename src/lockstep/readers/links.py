"""A text's entities, and the typed, directed links between them, as doccano, Label Studio and Prodigy save them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

from lockstep.readers.cells import as_label, is_empty_text, parsed, show
from lockstep.readers.limits import MAX_LINKED_ENTITIES, MAX_LINKS
from lockstep.readers.offset_units import OffsetUnit
from lockstep.readers.rows import Field, Link, Shape, Span
from lockstep.readers.spans import located_spans, marked_span, span_items

UNTYPED = "related"
NO_TYPE = f"have a link with no type, which is read as {UNTYPED!r}"
TO_ITSELF = "have a link from an entity to itself, which counts as missed"

_ENDS = (("from_id", "to_id"), ("head_span", "child_span"), ("head", "tail"))  # the last are Lockstep's own


class Entities:
    """The entities that a cell lists, with their true offsets in `text`.

    Attributes:
        spans: All of them, in order.
        remarks: What had to be mended.
    """

    def __init__(self, text: str, cell: Any, unit: OffsetUnit | None = None) -> None:
        self._items = [] if is_empty_text(cell) or cell != cell else span_items(cell)
        if self._items is None:
            raise ValueError(f"expected entities such as [start, end, label], but found {show(cell)}.")
        _check_count(len(self._items), "entities", MAX_LINKED_ENTITIES)
        located, self.remarks = located_spans(text, self._items, unit)
        self.spans = tuple(sorted(set().union(*located)))
        _check_count(len(self.spans), "entities", MAX_LINKED_ENTITIES)  # an item may have several types
        self._by_id: dict[str | None, set[Span]] = defaultdict(set)
        self._by_offsets: dict[tuple[int, int], set[Span]] = defaultdict(set)  # as the file gives them
        for item, spans in zip(self._items, located, strict=True):
            self._by_offsets[marked_span(item)[:2]] |= spans
            if isinstance(item, dict):
                self._by_id[as_label(item.get("id"))] |= spans

    def named_by(self, end: Any) -> set[Span]:
        """What one end of a link points to, by an id or by offsets: an entity for each type that is marked there."""
        if isinstance(end, dict):
            offsets = marked_span(end | {"label": "any"})[:2]
            if not (there := self._by_offsets.get(offsets)):
                raise ValueError(f"a link ends at the characters {offsets[0]} to {offsets[1]}, which are no entity.")
            return {span for span in there if span[2] == end.get("label")} or there
        name = as_label(end)
        if name is None or name not in self._by_id:
            raise ValueError(f"a link names the entity {show(end)}, and no entity of this row has that id.")
        if len({span[:2] for span in self._by_id[name]}) > 1:
            raise ValueError(f"a link names the entity {show(end)}, and several entities have that id.")
        return self._by_id[name]


def _check_count(count: int, what: str, limit: int) -> None:
    if count > limit:
        raise ValueError(f"there are {count:,} {what}, and the limit is {limit:,}. Cut the text into rows.")


def link_items(cell: Any) -> Sequence[dict[str, Any]] | None:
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


def match_links(values: list[Any], fields: Sequence[Field], unit: OffsetUnit | None) -> list[str]:
    """Fit entities to the text before them, and links to the entities before them, in place. Returns remarks."""
    shapes = [field.shape for field in fields]
    if Shape.ENTITIES not in shapes:
        return []
    at = shapes.index(Shape.ENTITIES)
    entities, remarks = Entities(values[at - 1], values[at], unit), list[str]()
    values[at] = entities.spans
    if Shape.LINKS in shapes and values[at + 1]:
        values[at + 1], remarks = _links_between(entities, values[at + 1])
    return entities.remarks + remarks


def _links_between(entities: Entities, items: Sequence[dict[str, Any]]) -> tuple[list[Link], list[str]]:
    """The distinct links in `items`, in order, and remarks on them."""
    _check_count(len(items), "links", MAX_LINKS)
    links: set[Link] = set()
    remarks = set()
    for item in items:
        if not (types := _types(item)):
            remarks.add(NO_TYPE)
        for head, tail in _directed_ends(item):
            heads, tails, labels = entities.named_by(head), entities.named_by(tail), types or [UNTYPED]
            _check_count(len(heads) * len(tails) * len(labels), "links", MAX_LINKS)
            links.update(Link(*each) for each in product(heads, tails, labels))
        _check_count(len(links), "links", MAX_LINKS)
    if any(link.head == link.tail for link in links):
        remarks.add(TO_ITSELF)
    return sorted(links), sorted(remarks)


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
