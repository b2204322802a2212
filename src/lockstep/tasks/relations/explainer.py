"""How the report counts a relations task's mistakes, and draws entities and their links."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lockstep.readers.rows import Row, Span
from lockstep.tasks.batch import Example
from lockstep.tasks.explainer import Explainer, Item, Piece, Quote
from lockstep.tasks.relations.cells import Link
from lockstep.tasks.relations.passage import as_links
from lockstep.tasks.spans.explainer import CONTEXT, MAX_CHARS, underlined

if TYPE_CHECKING:
    from lockstep.tasks.relations.task import Relations

MAX_LINKS = 12  # of one side of a mistake


class LinkExplainer(Explainer):
    task: "Relations"
    unit = "link type"

    def label_lines(self, label: Any, example: Example, tokens: list[str]) -> dict[str, str]:
        return {"links": _listed(label) or "none"}

    def items(self, truth: Any, prediction: Any, example: Example, logits: Tensor) -> tuple[set[Item], set[Item]]:
        true, predicted = ({(link.label, link[:2]) for link in as_links(side)} for side in (truth, prediction))
        return true, predicted

    def confidence(self, truth: Any, decoded: dict[str, Any], logits: Tensor) -> float | None:
        true, scored = set(as_links(truth)), zip(as_links(decoded["prediction"]), decoded["score"], strict=True)
        return max((score for link, score in scored if link not in true), default=None)

    def suspicion(self, example: Example, logits: Tensor) -> float | None:
        """That of the pair of given entities which the model disagrees with most."""
        return self.task.disagreement(logits, example)

    def in_words(self, row: Row, truth: Any, prediction: Any) -> tuple[str, str]:
        wrong = set(as_links(truth)) ^ set(as_links(prediction))
        true, predicted = (
            _listed(each for each in side if as_links([each])[0] in wrong) for side in (truth, prediction)
        )
        return true, predicted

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


def _listed(links: Iterable[dict[str, Any]]) -> str:
    return ", ".join(f"{link['head']['text']} [{link['label']}] -> {link['tail']['text']}" for link in links)


def _ends(links: Collection[Link]) -> set[Span]:
    return {end for link in links for end in (link.head, link.tail)}


def _arrows(text: str, links: set[Link], wrong: set[Link], invented: set[Span]) -> list[Piece]:
    """The wrong links come first."""
    pieces = []
    for link in sorted(links, key=lambda link: (link not in wrong, link))[:MAX_LINKS]:
        ends = tuple(Piece(text[end[0] : end[1]][:CONTEXT], end[2], end in invented) for end in (link.head, link.tail))
        pieces.append(Piece(label=link.label, wrong=link in wrong, ends=ends))
    if len(links) > MAX_LINKS:
        pieces.append(Piece(f" ({len(links) - MAX_LINKS:,} more links are not drawn)"))
    return pieces
