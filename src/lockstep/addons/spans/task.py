"""Text is cut into words as for tagging, and every range of words in a window is a possible entity."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from lockstep.addons.raw_text.bad_marks import MarkStatistics
from lockstep.addons.raw_text.pair_task import PairTask, is_at_least, outer_first
from lockstep.addons.raw_text.windows import Group, WordWindows, sum_over_windows
from lockstep.addons.spans.overlaps import WAYS, Overlaps, Range, ways_in
from lockstep.addons.spans.pairs import Entities, Pairs, new_head, output_names, word_groups
from lockstep.addons.spans.reader import SpanReader
from lockstep.doc import Doc, Span
from lockstep.schema import Probability
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example

if TYPE_CHECKING:
    from lockstep.addons.analysis.explainer import Explainer

NO_SPAN = (-1, -1, -1)  # pads a window's target


@dataclass
class SpanStatistics(MarkStatistics):
    overlaps: dict[str, int] = field(default_factory=Counter)  # how many rows have spans that overlap in each way

    def add(self, doc: Doc) -> None:
        super().add(doc)
        for way in ways_in([(span.start, span.end, span.label) for span in doc.spans or ()]):
            self.overlaps[way] += 1


class Spans(PairTask):
    """An example's target lists, for each window, the first word, last word and type of the spans that it holds."""

    reader = SpanReader
    targets_per = "window"
    loss_keys = ("weight",)
    Statistics = SpanStatistics
    label_is = "type"
    mark_is = "span"
    marks_key = "entities"

    class Options(PairTask.Options):
        threshold: Probability = 0.3

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        marked_together, earlier = [set(self.labels) - set(self.survey.inherited)], self.survey.previous_task
        while earlier:
            marked_together.append(set(earlier["labels"]) - set(earlier["survey"]["inherited"]))
            earlier = earlier["survey"]["previous_task"]
        forbidden = set(WAYS).difference(self.statistics.overlaps) if self.options.constrained else set()
        self.overlaps = Overlaps(forbidden, marked_together)

    # Training

    def outputs_for(self, labels: Sequence[str]) -> list[str]:
        return output_names(labels)

    def head_layers(self, hidden_size: int) -> nn.Module:
        return new_head(hidden_size, len(self.labels))

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        examples = []
        for doc, windows, example in self.word_examples(docs):
            spans, targets = doc.spans or [], [list[Any]() for _ in windows.ranges]
            for span, first, last in zip(spans, *(each.tolist() for each in windows.words_of(spans)), strict=True):
                holders = _holders(windows.ranges, first, last + 1)
                example.truncated |= not holders
                for number in holders if self.labels.knows(span.label) else ():
                    start = windows.ranges[number][0]
                    targets[number].append((first - start, last - start, self.labels.id(span.label)))
            example.target = _padded(targets)
            examples.append(example)
        return examples

    def loss_inputs(self, batch: Batch) -> list[tuple[Group, Entities]]:
        spans = spans_in_windows(batch)
        return [(group, Entities.of(spans, group, len(self.labels))) for group in word_groups(batch)]

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        parts = (part for group, true in batch.loss_inputs(self) for part in Pairs(logits, group, batch).losses(true))
        return sum_over_windows(parts, logits, batch)

    # Predicting

    def _candidates(self, logits: Tensor, batch: Batch) -> list[dict[Range, float]]:
        """For each window, the spans above the threshold with their probabilities. Their offsets count its words."""
        found: list[dict[Range, float]] = [{} for _ in batch.lengths]
        for group in word_groups(batch):
            for window, first, last, label, score in Pairs(logits, group, batch).above(self.options.threshold):
                found[window][first, last + 1, self.labels[label]] = score
        return found

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        predicted = []
        for example, by_window in _by_example(self._candidates(logits, batch), batch):
            words, ranges = WordWindows.of(example)
            scores, (starts, ends) = _from_best_windows(by_window, ranges), words.T.tolist()
            spans = [
                Span(starts[first], ends[stop - 1], label, scores[first, stop, label])
                for first, stop, label in self.overlaps.likeliest(scores)
            ]
            predicted.append(Doc(example.doc.texts, spans=sorted(spans, key=outer_first)))
        return predicted

    def label_lines(self, example: Example, tokens: list[str]) -> dict[str, str]:
        doc = self.true_doc(example.doc)
        spans = (f"{doc.text[span.start : span.end]!r}/{span.label}" for span in doc.spans or ())
        return {"spans": ", ".join(spans) or "none"}

    # Optional protocols

    def without_low_scores(self, doc: Doc, min_score: float) -> Doc:
        return replace(doc, spans=[span for span in doc.spans or () if is_at_least(span.score, min_score)])

    def note_on_cut_rows(self) -> str:
        return (
            f"have a span that no window holds, which counts as missed. Windows hold any span of up to {self.overlap} "
            f"tokens. For longer ones, raise tasks.{self.name}.options.overlap, which is at most half of max_length."
        )

    def explainer(self) -> "Explainer":
        from lockstep.addons.spans.for_analysis import SpanExplainer

        return SpanExplainer(self)

    def with_labels_from(self, earlier: Task, logits: Tensor, batch: Batch) -> Batch:
        """Adds the spans that the earlier model finds, if they are of a type that this data lacks."""
        assert isinstance(earlier, Spans)
        targets: list[list[Any]] = [[] for _ in batch.lengths]
        for window, *span in spans_in_windows(batch).tolist():
            targets[window].append(span)
        found = earlier._candidates(logits, Batch(batch.examples))  # on the CPU, as these logits are
        for window, scores in zip(targets, found, strict=True):
            for first, stop, label in earlier.overlaps.likeliest(scores):
                if label in self.survey.inherited and label in self.labels.ids:
                    window.append((first, stop - 1, self.labels.ids[label]))
        examples = [replace(example, target=_padded(own)) for example, own in _by_example(targets, batch)]
        return Batch(examples).to(batch.device)

    def loss_of_absence(self, unmarked: np.ndarray, logits: Tensor, batch: Batch) -> Tensor:
        by_window = np.repeat(unmarked, batch.windows_per_example, 0)
        parts = (
            (group.windows, Pairs(logits, group, batch).losses_of_absence(by_window[group.windows], true))
            for group, true in batch.loss_inputs(self)
        )
        return sum_over_windows(parts, logits, batch)


def _holders(windows: Sequence[Sequence[int]], first: int, stop: int) -> range:
    """The numbers of the windows that hold all words from `first` to before `stop`."""
    return range(bisect_left(windows, stop, key=lambda w: w[1]), bisect_right(windows, first, key=lambda w: w[0]))


def _from_best_windows(by_window: list[dict[Range, float]], windows: Sequence[Sequence[int]]) -> dict[Range, float]:
    """A text's candidates. Of the windows that hold a span, only the one that gives it the most context counts."""
    if len(windows) == 1:
        return by_window[0]
    scores = {}
    for number, ((start, _), found) in enumerate(zip(windows, by_window, strict=True)):
        for span, score in found.items():
            first, stop = start + span[0], start + span[1]
            context = {at: min(first - windows[at][0], windows[at][1] - stop) for at in _holders(windows, first, stop)}
            if number == max(context, key=lambda at: context[at]):
                scores[first, stop, span[2]] = score
    return scores


def _by_example(by_window: list[Any], batch: Batch) -> list[tuple[Example, list[Any]]]:
    edges = pairwise(accumulate(batch.windows_per_example, initial=0))
    return [(example, by_window[start:stop]) for example, (start, stop) in zip(batch.examples, edges, strict=True)]


def _padded(targets: list[list[Any]]) -> list[int]:
    """One example's target, from each window's spans. All windows get equally many numbers, so they can be parted."""
    most = max(map(len, targets))
    return [number for spans in targets for span in spans + [NO_SPAN] * (most - len(spans)) for number in span]


def spans_in_windows(batch: Batch) -> np.ndarray:
    """The batch's targets as rows of a window's number, a first word, a last word and a type."""
    windows = np.array(batch.windows_per_example)
    per_window = (batch.targets_per_example // (3 * windows)).repeat(windows)
    spans = np.column_stack([np.repeat(np.arange(len(per_window)), per_window), batch.target.reshape(-1, 3)])
    return spans[spans[:, 1] >= 0].astype(np.int64)
