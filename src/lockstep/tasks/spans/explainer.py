"""How the report counts a spans task's mistakes, and draws spans that overlap."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise, zip_longest
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lockstep.readers.rows import Row, Span
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.explainer import Explainer, Item, Piece, Quote

if TYPE_CHECKING:
    from lockstep.tasks.spans.task import Spans

NO_ENTITY = "(none)"  # in the confusion matrix
CONTEXT, MAX_CHARS = 80, 380  # characters around the wrong spans, and in all
MAX_BARS = 8  # under one stretch of text


def as_spans(entities: Iterable[dict[str, Any]]) -> set[Span]:
    return {(entity["start"], entity["end"], entity["label"]) for entity in entities}


class SpanExplainer(Explainer):
    task: "Spans"
    unit = "entity type"

    def label_lines(self, label: Any, example: Example, tokens: list[str]) -> dict[str, str]:
        return {"spans": ", ".join(f"{each['text']!r}/{each['label']}" for each in label) or "none"}

    def confusions(self, truth: Any, prediction: Any) -> list[tuple[str, str]]:
        """A wrong type is paired with a missed type of the same range, if there is one."""
        true, predicted = as_spans(truth), as_spans(prediction)
        by_range: defaultdict[tuple[int, int], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, spans in enumerate((true - predicted, predicted - true)):
            for start, end, label in sorted(spans):
                by_range[start, end][side].append(label)
        wrong = [pair for sides in by_range.values() for pair in zip_longest(*sides, fillvalue=NO_ENTITY)]
        return [(label, label) for *_, label in sorted(true & predicted)] + wrong

    def items(self, truth: Any, prediction: Any, example: Example, logits: Tensor) -> tuple[set[Item], set[Item]]:
        return {(span[2], span[:2]) for span in as_spans(truth)}, {(span[2], span[:2]) for span in as_spans(prediction)}

    def confidence(self, truth: Any, decoded: dict[str, Any], logits: Tensor) -> float | None:
        scores = {(each["start"], each["end"], each["label"]): each["score"] for each in decoded["entities"]}
        return max((scores[span] for span in scores.keys() - as_spans(truth)), default=None)

    def suspicion(self, example: Example, logits: Tensor) -> float | None:
        """That of the span which the model disagrees with most, whether the row has it or lacks it."""
        batch = Batch([example])
        lacking = self.confidence(self.task.truth(example), self.task.decode(logits, batch)[0], logits)
        return max(lacking or 0.0, 1 - min(self.task.probabilities_of_truth(logits, batch), default=1.0))

    def in_words(self, row: Row, truth: Any, prediction: Any) -> tuple[str, str]:
        wrong = as_spans(truth) ^ as_spans(prediction)
        true, predicted = (
            ", ".join(f"{each['text']} [{each['label']}]" for each in side if as_spans([each]) <= wrong)
            for side in (truth, prediction)
        )
        return true, predicted

    def quote(self, row: Row, truth: Any, prediction: Any) -> Quote:
        """The text from shortly before its first mistake, twice."""
        text, true, predicted = row.values[0].text, as_spans(truth), as_spans(prediction)
        wrong = true ^ predicted
        first, last = min((span[0] for span in wrong), default=0), max((span[1] for span in wrong), default=0)
        start, stop = max(0, first - CONTEXT), min(len(text), last + CONTEXT)
        if start > 0:  # between two words, if there is a space
            start = max(start, text.find(" ", start, first) + 1)
        if stop < len(text) and " " in text[last:stop]:
            stop = text.rindex(" ", last, stop)
        stop = min(stop, start + MAX_CHARS)
        return Quote("", underlined(text, start, stop, true, wrong), underlined(text, start, stop, predicted, wrong))


def underlined(text: str, start: int, stop: int, spans: set[Span], wrong: set[Span]) -> list[Piece]:
    """`text[start:stop]` in stretches, with a bar under them for each of `spans`. A bar's start has its label."""
    shown = [span for span in spans if span[0] < stop and span[1] > start]
    lanes = _lanes(shown, wrong)
    edges = {start, stop, *(edge for lane in lanes for span in lane for edge in span[:2] if start < edge < stop)}
    pieces = [Piece("… ")] if start else []
    for left, right in pairwise(sorted(edges)):
        under = [next((span for span in lane if span[0] <= left < span[1]), None) for lane in lanes]
        bars = [
            Piece(label=span[2] if left == max(span[0], start) else "", wrong=span in wrong) if span else Piece()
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


def _lanes(spans: list[Span], wrong: set[Span]) -> list[list[Span]]:
    """Rows of spans that do not overlap. Wrong spans get their places first, and short ones before long ones."""
    lanes: list[list[Span]] = [[] for _ in range(MAX_BARS)]
    for span in sorted(spans, key=lambda span: (span not in wrong, span[1] - span[0], span)):
        for lane in lanes:
            if all(other[1] <= span[0] or span[1] <= other[0] for other in lane):
                lane.append(span)
                break
    return lanes
