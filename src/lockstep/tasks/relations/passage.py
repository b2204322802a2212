"""What an example remembers of its row, and which of its windows hold which entities."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lockstep.readers.rows import Span
from lockstep.tasks.relations.cells import Link

MOST_IN_WINDOW = 300  # entities. Time and memory grow with their square.


class Held(NamedTuple):
    """The entities that lie wholly in one window."""

    window: int  # its number in the example
    entities: list[Span]
    first: np.ndarray  # each one's first word, counted from the window's start
    last: np.ndarray


class Passage(NamedTuple):
    """It is kept as JSON in `Example.note`."""

    text: str
    offsets: Sequence[Sequence[int]]  # of each word
    windows: Sequence[Sequence[int]]  # the range of words in each
    entities: Sequence[Span]  # those that the row gives
    links: Sequence[Link]

    @classmethod
    def of(cls, note: str) -> "Passage":
        text, offsets, windows, entities, links = json.loads(note)
        links = [Link(tuple(head), tuple(tail), label) for head, tail, label in links]
        return cls(text, offsets, windows, list(map(tuple, entities)), links)

    @property
    def note(self) -> str:
        return json.dumps(self)

    def holding(self, entities: Sequence[Span], most: int | None = MOST_IN_WINDOW) -> Iterator[Held]:
        """For each window that holds at least two of `entities`, the first `most` of them."""
        starts, ends = np.reshape(self.offsets, (-1, 2)).T
        first = np.searchsorted(ends, [start for start, _, _ in entities], "right")
        last = np.searchsorted(starts, [end for _, end, _ in entities]) - 1
        for window, (start, stop) in enumerate(self.windows):
            inside = np.flatnonzero((start <= first) & (first <= last) & (last < stop))[:most]
            if len(inside) > 1:
                yield Held(window, [entities[number] for number in inside], first[inside] - start, last[inside] - start)

    def holds_its_links(self) -> bool:
        """Whether each link has a window with both of its ends."""
        lacking = [link for link in self.links if link.head != link.tail]
        for held in self.holding(self.entities):
            inside = set(held.entities)
            lacking = [link for link in lacking if not {link.head, link.tail} <= inside]
        return not lacking

    def described(self, link: Link) -> dict[str, Any]:
        """`link` as a result gives it, without scores."""
        head, tail = (
            {"start": start, "end": end, "text": self.text[start:end], "label": label} for start, end, label in link[:2]
        )
        return {"head": head, "tail": tail, "label": link.label}


def as_span(entity: dict[str, Any]) -> Span:
    return entity["start"], entity["end"], entity["label"]


def as_links(described: Sequence[dict[str, Any]]) -> list[Link]:
    return [Link(as_span(link["head"]), as_span(link["tail"]), link["label"]) for link in described]
