"""How the report counts a relations task's mistakes, and draws entities and their links."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from lockstep.readers.rows import Link, Row, Span
from lockstep.tasks.batch import Example
from lockstep.tasks.explainer import Explainer, Item, Piece, Quote
from lockstep.tasks.relations.passage import as_links
from lockstep.tasks.spans.explainer import CONTEXT, MAX_CHARS, underlined

MAX_LINKS = 12  # of one side of a mistake


class LinkExplainer(Explainer):
    unit = "link type"

    def label_lines(self, label: Any, example: Example, tokens: list[str]) -> dict[str, str]:
        links = [f"{link['head']['text']!r} -{link['label']}-> {link['tail']['text']!r}" for link in label]
        return {"links": ", ".join(links) or "none"}

    def items(self, truth: Any, prediction: Any, example: Example, logits: Tensor) -> tuple[set[Item], set[Item]]:
        true, predicted = ({(link.label, link[:2]) for link in as_links(side)} for side in (truth, prediction))
        return true, predicted

    def confidence(self, truth: Any, decoded: dict[str, Any], logits: Tensor) -> float | None:
        true, scored = set(as_links(truth)), zip(as_links(decoded["prediction"]), decoded["score"], strict=True)
        return max((score for link, score in scored if link not in true), default=None)

    def quote(self, row: Row, truth: Any, prediction: Any) -> Quote:
        """On each side, the text around the first wrong link with its entities underlined, and then the links."""
        (text, entities, _), true, predicted = row.values, set(as_links(truth)), set(as_links(prediction))
        wrong, linked = true ^ predicted, _ends(predicted)
        start = max(0, min((span[0] for span in _ends(wrong)), default=0) - CONTEXT)
        stop = min(len(text), start + MAX_CHARS, max((span[1] for span in _ends(wrong)), default=0) + CONTEXT)
        invented = linked - set(entities)
        return Quote(
            "",
            underlined(text, start, stop, set(entities), set()) + _arrows(text, true, wrong, invented),
            underlined(text, start, stop, linked, invented) + _arrows(text, predicted, wrong, invented),
        )


def _ends(links: Collection[Link]) -> set[Span]:
    return {end for link in links for end in (link.head, link.tail)}


def _arrows(text: str, links: set[Link], wrong: set[Link], invented: set[Span]) -> list[Piece]:
    """The wrong links come first."""
    pieces = []
    for link in sorted(links, key=lambda link: (link not in wrong, link))[:MAX_LINKS]:
        ends = tuple(Piece(text[end[0] : end[1]], end[2], end in invented) for end in (link.head, link.tail))
        pieces.append(Piece(label=link.label, wrong=link in wrong, ends=ends))
    if len(links) > MAX_LINKS:
        pieces.append(Piece(f" ({len(links) - MAX_LINKS:,} more links are not drawn)"))
    return pieces
