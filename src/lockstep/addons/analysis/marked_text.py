"""How the report counts and draws mistakes in marked text. Tags, spans and links are bars under the text."""

from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise, zip_longest
from typing import Any

from torch import Tensor

from lockstep.addons.analysis.explainer import Explainer, Item, Piece, Quote
from lockstep.doc import Doc, Span

NO_ENTITY = "(none)"  # in the confusion matrix
CONTEXT, MAX_CHARS = 80, 380  # characters around the wrong spans, and in one excerpt
MAX_EXCERPTS = 3  # of a text whose wrong spans lie far apart
MAX_BARS = 8  # under one stretch of text


class MarkExplainer(Explainer):
    """Suits answers that are a list of entities."""

    task: Any  # with `true_doc` and `marks`
    unit = "entity type"

    def truth(self, doc: Doc) -> Doc:
        return self.task.true_doc(doc)

    def marks_in(self, doc: Doc, answer: Any) -> set[Any]:
        """The spans or links of a true or predicted `answer` for `doc`."""
        return set(map(as_span, answer))

    def listed(self, text: str, marks: Collection[Any]) -> str:
        return ", ".join(f"{text[span.start : span.end]} [{span.label}]" for span in sorted(marks, key=_outer_first))

    def items(self, doc: Doc) -> set[Item]:
        return {(mark.label, mark) for mark in self.task.marks(doc) or ()}

    def probability(self, truth: Doc, predicted: Doc, logits: Tensor) -> float | None:
        extra = self.items(predicted) - self.items(truth)
        return max((mark.score or 0.0 for _, mark in extra), default=None)

    def confusions(self, truth: Any, prediction: Any) -> list[tuple[str, str]]:
        """A wrong type is paired with a missed type of the same range, if there is one."""
        true, predicted = set(map(as_span, truth)), set(map(as_span, prediction))
        by_range: defaultdict[tuple[int, int], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, spans in enumerate((true - predicted, predicted - true)):
            for span in sorted(spans):
                by_range[span.start, span.end][side].append(span.label)
        wrong = [pair for sides in by_range.values() for pair in zip_longest(*sides, fillvalue=NO_ENTITY)]
        return [(span.label, span.label) for span in sorted(true & predicted)] + wrong

    def in_words(self, doc: Doc, truth: Any, prediction: Any) -> tuple[str, str]:
        true, predicted = self.marks_in(doc, truth), self.marks_in(doc, prediction)
        return self.listed(doc.text, true - predicted), self.listed(doc.text, predicted - true)

    def quote(self, doc: Doc, truth: Any, prediction: Any) -> Quote:
        true, predicted = self.marks_in(doc, truth), self.marks_in(doc, prediction)
        return Quote("", *(excerpts(doc.text, side, true ^ predicted) for side in (true, predicted)))


def as_span(entry: dict[str, Any]) -> Span:
    """An entity, from its entry in a result."""
    return Span(entry["start"], entry["end"], entry["label"])


def _outer_first(span: Span) -> tuple[int, int, str]:
    return span.start, -span.end, span.label


def excerpts(text: str, spans: Collection[Span], wrong: Collection[Span]) -> list[Piece]:
    """`text` with its `spans` underlined, around each of the first groups of `wrong` ones that lie close together."""
    groups: list[list[Span]] = [[]]
    for span in sorted(wrong):
        if groups[-1] and all(span.start > other.end + 2 * CONTEXT for other in reversed(groups[-1])):
            groups.append([])
        groups[-1].append(span)
    first, *later = (underlined(text, *stretch_around(text, group), spans, wrong) for group in groups[:MAX_EXCERPTS])
    return first + [piece for pieces in later for piece in (Piece(" "), *pieces[1:])]  # one "…" stands between two


def stretch_around(text: str, spans: Collection[Span]) -> tuple[int, int]:
    """The part of `text` to show: from shortly before the first of `spans`, and between two words if possible."""
    first, last = min((span.start for span in spans), default=0), max((span.end for span in spans), default=0)
    start, stop = max(0, first - CONTEXT), min(len(text), last + CONTEXT)
    if start > 0:
        start = max(start, text.find(" ", start, first) + 1)
    if stop < len(text) and " " in text[last:stop]:
        stop = text.rindex(" ", last, stop)
    return start, min(stop, start + MAX_CHARS)


def underlined(text: str, start: int, stop: int, spans: Collection[Span], wrong: Collection[Span]) -> list[Piece]:
    """`text[start:stop]` in stretches, with a bar under them for each of `spans`. A bar's start has its label."""
    shown = [span for span in spans if span.start < stop and span.end > start]
    lanes = _lanes(shown, wrong)
    edges = {edge for lane in lanes for span in lane for edge in (span.start, span.end) if start < edge < stop}
    pieces = [Piece("… ")] if start else []
    for left, right in pairwise(sorted({start, stop, *edges})):
        under = [next((span for span in lane if span.start <= left < span.end), None) for lane in lanes]
        bars = [
            Piece(label=span.label if left == max(span.start, start) else "", wrong=span in wrong) if span else Piece()
            for span in under
        ]
        while bars and bars[-1].label is None:
            bars.pop()
        pieces.append(Piece(text[left:right], bars=tuple(bars)))
    if stop < len(text):
        pieces.append(Piece(" …"))
    if left_out := len(shown) - sum(map(len, lanes)):
        pieces.append(Piece(f" ({left_out:,} more spans are not drawn)"))
    return pieces


def _lanes(spans: list[Span], wrong: Collection[Span]) -> list[list[Span]]:
    """Rows of spans that do not overlap. Wrong spans get their places first, and short ones before long ones."""
    lanes: list[list[Span]] = [[] for _ in range(MAX_BARS)]
    for span in sorted(spans, key=lambda span: (span not in wrong, span.end - span.start, span)):
        for lane in lanes:
            if all(other.end <= span.start or span.end <= other.start for other in lane):
                lane.append(span)
                break
    return lanes
