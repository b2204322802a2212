"""How the report counts a relations task's mistakes, and draws entities and their links."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lockstep.addons.analysis.explainer import Piece, Quote
from lockstep.addons.analysis.marked_text import CONTEXT, MarkExplainer, as_span, stretch_around, underlined
from lockstep.addons.relations.task import Relations, listed_links
from lockstep.doc import Doc, Link, Span
from lockstep.model.inference import ScoredBatch

MAX_LINKS = 12  # of one side of a mistake


class LinkExplainer(MarkExplainer):
    task: Relations
    unit = "link type"

    def marks_in(self, doc: Doc, answer: Any) -> set[Link]:
        return {Link(as_span(entry["head"]), as_span(entry["tail"]), entry["label"]) for entry in answer}

    def listed(self, text: str, marks: Collection[Link]) -> str:
        return listed_links(text, marks)

    def suspicions(self, scored: ScoredBatch, logits: Tensor, places: Sequence[int]) -> list[float | None]:
        """That of the pair of given entities which the model disagrees with most."""
        batch = scored.data
        owners, gaps = np.repeat(np.arange(batch.size), batch.windows_per_example), np.zeros(batch.size)
        entities, groups, marks = batch.loss_inputs(self.task)
        for (pairs, own), (true, possible) in zip(entities.scored(groups, logits, batch), marks, strict=True):
            by_pair = abs(own.sigmoid().cpu().numpy() * possible - true).max(3)
            is_real = pairs.is_real[:, :, None] & pairs.is_real[:, None]
            np.maximum.at(gaps, owners[pairs.windows], (by_pair * is_real).max((1, 2)))
        return gaps[list(places)].tolist()

    def confusions(self, truth: Any, prediction: Any) -> list[tuple[str, str]]:
        return []

    def quote(self, doc: Doc, truth: Any, prediction: Any) -> Quote:
        """On each side, the text around the first wrong link with its entities underlined, and then the links."""
        text, entities = doc.text, self.task.widened(doc).spans or []
        true, predicted = self.marks_in(doc, truth), self.marks_in(doc, prediction)
        wrong, linked = true ^ predicted, _ends(predicted)
        shown, invented = stretch_around(text, _ends(wrong)), linked.difference(entities)
        return Quote(
            "",
            underlined(text, *shown, entities, ()) + _arrows(text, true, wrong, invented),
            underlined(text, *shown, linked, invented) + _arrows(text, predicted, wrong, invented),
        )


def _ends(links: Collection[Link]) -> set[Span]:
    return {end for link in links for end in (link.head, link.tail)}


def _arrows(text: str, links: set[Link], wrong: set[Link], invented: set[Span]) -> list[Piece]:
    """The wrong links come first."""
    pieces = []
    for link in sorted(links, key=lambda link: (link not in wrong, link))[:MAX_LINKS]:
        ends = [
            Piece(text[end.start : end.end][:CONTEXT], end.label, end in invented) for end in (link.head, link.tail)
        ]
        pieces.append(Piece(label=link.label, wrong=link in wrong, ends=tuple(ends)))
    if len(links) > MAX_LINKS:
        pieces.append(Piece(f" ({len(links) - MAX_LINKS:,} more links are not drawn)"))
    return pieces
