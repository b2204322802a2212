"""A text's entities, and the typed, directed links between them, as doccano, Label Studio and Prodigy save them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

from lockstep.readers.annotation_tools import controls, flattened, label_studio_task
from lockstep.readers.cells import as_label, is_empty_text, parsed, show
from lockstep.readers.offset_units import OffsetUnit
from lockstep.readers.rows import Field, OwnShape, Shape, Span
from lockstep.readers.spans import located_spans, marked_span, offset_unit, span_items

MAX_ENTITIES, MAX_LINKS = 1000, 10_000  # in one row
UNTYPED = "related"
NO_TYPE = f"have a link with no type, which is read as {UNTYPED!r}"
TO_ITSELF = "have a link from an entity to itself, which counts as missed"

_ENDS = (("from_id", "to_id"), ("head_span", "child_span"), ("head", "tail"))  # the last are Lockstep's own


class Link(NamedTuple):
    """A typed, directed link between two entities of one text."""

    head: Span
    tail: Span
    label: str


class Entities(tuple[Span, ...]):
    """A text's entities, in order. It remembers how the file names them, since its links do so too."""

    by_id: dict[str | None, set[Span]]
    by_offsets: dict[tuple[int, int], set[Span]]  # as the file gives them

    def named_by(self, end: Any) -> set[Span]:
        """What one end of a link points to, by an id or by offsets: an entity for each type that is marked there."""
        if isinstance(end, dict):
            offsets = marked_span(end | {"label": "any"})[:2]
            if not (there := self.by_offsets.get(offsets)):
                raise ValueError(f"a link ends at the characters {offsets[0]} to {offsets[1]}, which are no entity.")
            return {span for span in there if span[2] == end.get("label")} or there
        name = as_label(end)
        if name is None or name not in self.by_id:
            raise ValueError(f"a link names the entity {show(end)}, and no entity of this row has that id.")
        if len({span[:2] for span in self.by_id[name]}) > 1:
            raise ValueError(f"a link names the entity {show(end)}, and several entities have that id.")
        return self.by_id[name]


@dataclass(frozen=True)
class EntityCell(OwnShape):
    """`Entities`, with their true offsets in the text of the field before."""

    usual_names = ("entities", "spans", "ents", "label", "labels")
    unit: OffsetUnit | None = None

    def for_file(self, head: Sequence[Sequence[Any]]) -> Self:
        return replace(self, unit=offset_unit((cells[-2], cells[-1]) for cells in head))

    def value(self, cell: Any, before: Sequence[Any], remarks: list[str]) -> Entities:
        items = [] if is_empty_text(cell) or cell != cell else span_items(cell)
        if items is None:
            raise ValueError(f"expected entities such as [start, end, label], but found {show(cell)}.")
        _check_count(len(items), "entities", MAX_ENTITIES)
        located, mended = located_spans(before[-1], items, self.unit)
        remarks += mended
        entities = Entities(sorted(set().union(*located)))
        _check_count(len(entities), "entities", MAX_ENTITIES)  # an item may have several types
        entities.by_id, entities.by_offsets = defaultdict(set), defaultdict(set)
        for item, spans in zip(items, located, strict=True):
            entities.by_offsets[marked_span(item)[:2]] |= spans
            if isinstance(item, dict):
                entities.by_id[as_label(item.get("id"))] |= spans
        return entities

    def flattened(self, record: Any) -> tuple[Any, bool]:
        if task := label_studio_task(record):
            data, annotation = task
            return data | _label_studio_columns(annotation or {}), bool(annotation)
        return flattened(record, Field("label", Shape.TAGS))


class LinkCell(OwnShape):
    """The distinct links between the `Entities` of the field before, in order. None if the cell is empty."""

    usual_names = ("relations", "links")

    def value(self, cell: Any, before: Sequence[Any], remarks: list[str]) -> list[Link] | None:
        if (items := _link_items(cell)) is None:
            return None
        _check_count(len(items), "links", MAX_LINKS)
        links: set[Link] = set()
        entities, types = before[-1], list(map(_types, items))
        for item, own in zip(items, types, strict=True):
            for head, tail in _directed_ends(item):
                heads, tails, labels = entities.named_by(head), entities.named_by(tail), own or [UNTYPED]
                _check_count(len(heads) * len(tails) * len(labels), "links", MAX_LINKS)
                links.update(Link(*each) for each in product(heads, tails, labels))
            _check_count(len(links), "links", MAX_LINKS)
        if not all(types):
            remarks.append(NO_TYPE)
        if any(link.head == link.tail for link in links):
            remarks.append(TO_ITSELF)
        return sorted(links)


def _label_studio_columns(annotation: dict[str, Any]) -> dict[str, Any]:
    """A relation belongs to no control, and names its two regions by the ids of their results."""
    results = [result for result in annotation.get("result") or [] if isinstance(result, dict)]
    entities = [
        span | {"id": result.get("id")}
        for result in results
        for spans in controls({"result": [result]}, None)[0].values()
        for span in spans
    ]
    return {"entities": entities, "relations": [result for result in results if result.get("type") == "relation"]}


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
