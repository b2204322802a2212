"""Text is cut into words as for tagging, and every range of words in a window is a possible entity."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep.readers.rows import Field, Row, Shape, Span, Tags, Words
from lockstep.readers.words import split_words
from lockstep.tasks.base import Survey, Task
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.explainer import Explainer
from lockstep.tasks.spans.explainer import SpanExplainer, as_spans
from lockstep.tasks.spans.options import check_decoding_options
from lockstep.tasks.spans.overlaps import Overlaps, ways_in
from lockstep.tasks.spans.pairs import UNTYPED, new_head, output_names, pairs_in
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.survey import NO_SPANS, Doubt, doubts_about_empty_rows, doubts_about_spellings, surveyed_rows
from lockstep.tasks.tagging.scores import TagF1
from lockstep.tasks.word_parts import Cutter, traits_of_spans
from lockstep.tasks.word_windows import checked_overlap, edge_window, overlapping, tokens_of_words

NO_SPAN = (-1, -1, -1)  # pads a window's target


class Spans(Task):
    """An example's target lists, for each window, the first word, last word and type of the spans that it holds.

    Its note has the `text`, the words' `offsets`, the range of words in each of the `windows`, and the true `spans`.
    """

    head = "token"
    targets_per = "window"
    label_shape = Shape.TAGS
    max_texts = 1
    default_metric = "f1"
    default_options: ClassVar = {"constrained": True, "overlap": 128, "threshold": 0.3}
    unused_keys = ("class_weights", "group")
    loss_keys = ("weight",)
    result_keys = ("prediction", "score", "entities")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not self.labels:
            raise self.error("label", "no training row has a span. Does this key name the right column?")
        self.cutter = Cutter(self.survey.traits, surveyed_rows(self))
        self.room = self.max_length - self.tokenizer.special_tokens(1)
        self.overlap = checked_overlap(self, self.options["overlap"], self.room)
        check_decoding_options(self)
        self.threshold = self.options["threshold"]
        self.overlaps = Overlaps.of(self)

    # Reading and checking the data

    @classmethod
    def input_fields(cls, spec: TaskSpec) -> list[Field]:
        return [Field("text", Shape.WORDS, spec.text_columns[0])]

    @classmethod
    def fields(cls, spec: TaskSpec) -> list[Field]:
        return [*cls.input_fields(spec), Field("label", Shape.TAGS, spec.label_column, only_spans=True)]

    @classmethod
    def labels_in(cls, label: Any) -> Iterable[str]:
        return [name for *_, name in label.spans] if isinstance(label, Tags) else []

    @classmethod
    def traits_of_row(cls, row: Row) -> Iterable[str]:
        words, spans = row.values[0], row.values[-1].spans
        return [*sorted(ways_in(spans)), *traits_of_spans(words, spans)] if spans else [NO_SPANS]

    def doubts(self) -> list[Doubt]:
        return [*doubts_about_spellings(self), *doubts_about_empty_rows(self)]

    def check_labels(self, found: Survey) -> list[str]:
        if found is self.survey:
            return self.cutter.warnings(found) + super().check_labels(found)
        return self.cutter.warnings(found) + [
            f"{found.first_seen[name]}: the type {name[:80]!r} is not in the training data, so it counts as missed."
            for name in found.counts
            if not self.knows(name)
        ]

    def note_on_cut_rows(self) -> str:
        return (
            f"have a span that no window holds, which counts as missed. Windows hold any span of up to {self.overlap} "
            f"tokens. For longer ones, raise tasks.{self.name}.options.overlap, which is at most half of max_length."
        )

    # Training

    @property
    def outputs(self) -> int:
        return UNTYPED + 3 * len(self.labels)

    def outputs_for(self, labels: Sequence[str]) -> list[str]:
        return output_names(labels)

    def head_layers(self, hidden_size: int) -> nn.Module:
        return new_head(hidden_size, len(self.labels))

    def words_in(self, row: Row) -> Words:
        """The row's text, cut as in training. A list of words counts as the text with one space between them."""
        given = row.values[0]
        return self.cutter.parts(split_words(given.text if isinstance(given, Words) else " ".join(given)))

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        texts = [self.words_in(row) for row in rows]
        tokens = tokens_of_words(self.tokenizer, (word for words in texts for word in words), self.room)
        return [
            self._example(row, words, [tokens[word] for word in words]) for row, words in zip(rows, texts, strict=True)
        ]

    def _example(self, row: Row, words: Words, tokens: list[list[int]]) -> Example:
        spans = [] if row.values[-1] is None else row.values[-1].spans
        spans = [(start, end, self.label_name(label)) for start, end, label in spans]
        held = [(each.start, each.stop) for each, _ in overlapping(list(map(len, tokens)), self.room, self.overlap)]
        starts, ends = [start for start, _ in words.offsets], [end for _, end in words.offsets]
        targets: list[list[Any]] = [[] for _ in held]
        is_cut = False
        for start, end, label in spans:
            first, stop = bisect_right(ends, start), bisect_left(starts, end)
            holders = _holders(held, first, stop)
            is_cut = is_cut or not holders
            for number in holders if label in self.label_ids else ():
                targets[number].append((first - held[number][0], stop - 1 - held[number][0], self.label_ids[label]))
        note = json.dumps({"text": words.text, "offsets": words.offsets, "windows": held, "spans": spans})
        windows = [edge_window(self.tokenizer, tokens[start:stop]) for start, stop in held]
        weight = sum(stop - start for start, stop in held)
        return Example.of(windows, _padded(targets), weight, is_cut, note).weighted(row.weight)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        spans = _spans_in_windows(batch)
        losses = logits[:0].sum().repeat(len(batch.lengths))  # zeros, with a gradient even if no window has a word
        for pairs in pairs_in(logits, batch):
            losses = losses.index_add(0, batch.tensor(pairs.windows), pairs.losses(spans, batch))
        return batch.weighted_sum(losses, [len(example.lengths) for example in batch.examples])

    def with_labels_from(self, earlier: Task, logits: Tensor, batch: Batch) -> Batch:
        """Adds the spans that the earlier model finds, if they are of a type that this data lacks."""
        assert isinstance(earlier, Spans)
        targets: list[list[Any]] = [[] for _ in batch.lengths]
        for window, *span in _spans_in_windows(batch).tolist():
            targets[window].append(span)
        found = earlier._candidates(logits, Batch(batch.examples))  # on the CPU, as these logits are
        for window, scores in zip(targets, found, strict=True):
            for first, stop, label in earlier.overlaps.likeliest(scores):
                if label in self.survey.inherited and label in self.label_ids:
                    window.append((first, stop - 1, self.label_ids[label]))
        examples = [replace(example, target=_padded(own)) for example, own in _by_example(targets, batch)]
        return Batch(examples).to(batch.device)

    # Predicting

    def _candidates(self, logits: Tensor, batch: Batch) -> list[dict[Span, float]]:
        """For each window, the spans above the threshold with their probabilities. Their offsets count its words."""
        found: list[dict[Span, float]] = [{} for _ in batch.lengths]
        for pairs in pairs_in(logits, batch):
            for window, first, last, label, score in pairs.above(self.threshold):
                found[window][first, last + 1, self.labels[label]] = score
        return found

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        results = []
        for example, by_window in _by_example(self._candidates(logits, batch), batch):
            note = json.loads(example.note)
            scores, at = _from_best_windows(by_window, note["windows"]), note["offsets"]
            entities = [
                _entity(note["text"], at[first][0], at[stop - 1][1], label) | {"score": scores[first, stop, label]}
                for first, stop, label in sorted(self.overlaps.likeliest(scores), key=_outer_first)
            ]
            results.append(_result(entities))
        return results

    def without_low_scores(self, result: dict[str, Any], min_score: float) -> dict[str, Any]:
        return result | _result([entity for entity in result["entities"] if entity["score"] >= min_score])

    def empty_result(self) -> dict[str, Any]:
        return super().empty_result() | {"entities": []}

    # Scoring

    def metrics(self) -> dict[str, Metric]:
        return {"f1": TagF1([], by_entity=True)}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[Tags], list[Tags]]:
        predicted = [Tags([], as_spans(decoded["prediction"])) for decoded in self.decode(logits, batch)]
        return predicted, [Tags([], as_spans(self.truth(example))) for example in batch.examples]

    def truth(self, example: Example) -> list[dict[str, Any]]:
        note = json.loads(example.note)
        return [_entity(note["text"], *span) for span in sorted(note["spans"], key=_outer_first)]

    def probabilities_of_truth(self, logits: Tensor, batch: Batch) -> list[float]:
        """Of each true span, in each window that holds it."""
        spans = _spans_in_windows(batch)
        return [each for pairs in pairs_in(logits, batch) for each in pairs.probabilities(spans)]

    def explainer(self) -> Explainer:
        return SpanExplainer(self)


def _entity(text: str, start: int, end: int, label: str) -> dict[str, Any]:
    return {"start": start, "end": end, "text": text[start:end], "label": label}


def _result(entities: list[dict[str, Any]]) -> dict[str, Any]:
    prediction = [{key: value for key, value in entity.items() if key != "score"} for entity in entities]
    return {"prediction": prediction, "score": [entity["score"] for entity in entities], "entities": entities}


def _outer_first(span: Span) -> Span:
    return span[0], -span[1], span[2]


def _holders(windows: Sequence[Sequence[int]], first: int, stop: int) -> range:
    """The numbers of the windows that hold all words from `first` to before `stop`."""
    return range(bisect_left(windows, stop, key=lambda w: w[1]), bisect_right(windows, first, key=lambda w: w[0]))


def _from_best_windows(by_window: list[dict[Span, float]], windows: Sequence[Sequence[int]]) -> dict[Span, float]:
    """A text's candidates. Of the windows that hold a span, only the one that gives it the most context counts."""
    scores = {}
    for number, ((start, _), found) in enumerate(zip(windows, by_window, strict=True)):
        for span, score in found.items():
            first, stop = start + span[0], start + span[1]
            context = {at: min(first - windows[at][0], windows[at][1] - stop) for at in _holders(windows, first, stop)}
            if number == max(context, key=lambda at: context[at]):
                scores[first, stop, span[2]] = score
    return scores


def _by_example(by_window: list[Any], batch: Batch) -> list[tuple[Example, list[Any]]]:
    edges = pairwise(accumulate((len(example.lengths) for example in batch.examples), initial=0))
    return [(example, by_window[start:stop]) for example, (start, stop) in zip(batch.examples, edges, strict=True)]


def _padded(targets: list[list[Any]]) -> list[int]:
    """One example's target, from each window's spans. All windows get equally many numbers, so they can be parted."""
    most = max(map(len, targets))
    return [number for spans in targets for span in spans + [NO_SPAN] * (most - len(spans)) for number in span]


def _spans_in_windows(batch: Batch) -> np.ndarray:
    """The batch's targets as rows of a window's number, a first word, a last word and a type."""
    per_window = [len(each.target) // (3 * len(each.lengths)) for each in batch.examples for _ in each.lengths]
    spans = np.column_stack([np.repeat(np.arange(len(per_window)), per_window), batch.target.reshape(-1, 3)])
    return spans[spans[:, 1] >= 0].astype(np.int64)
