"""The bases of the kinds that mark text."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeInt
from torch import Tensor
from torchmetrics import Metric

from lockstep.addons.raw_text.word_parts import Cutter, common_places, places_of_edges
from lockstep.addons.raw_text.words import split_words
from lockstep.doc import Doc, Link, Offsets, Span
from lockstep.readers.unannotated import EMPTY_STRETCH, IF_UNANNOTATED
from lockstep.tasks import survey
from lockstep.tasks.base import Task, refuse_keys
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.marking.windows import WordWindows, overlapping, tokens_of_words
from lockstep.tasks.scores import SetF1
from lockstep.tasks.survey import ENOUGH_ROWS, Doubt, Survey, surveyed_rows


@dataclass
class MarkStatistics(survey.Statistics):
    with_spans: int = 0  # rows whose file gives character spans
    without_entities: int = 0  # those of them that have none
    places: dict[str, int] = field(default_factory=Counter)  # inside words, at which entities begin or end
    first_seen: dict[str, str] = field(default_factory=dict)  # the first file and line with a span's edge at each place

    def add(self, doc: Doc) -> None:
        if doc.spans is None:
            return
        self.with_spans += 1
        self.without_entities += not doc.spans
        for place in places_of_edges(doc.text, doc.words or split_words(doc.text), doc.spans):
            self.places[place] += 1
            self.first_seen.setdefault(place, doc.meta.where)


class MarkingTask(Task):
    """It cuts raw text into words as its training data was cut, and reads a long text in windows that overlap.

    Attributes:
        cutter: Cuts words into parts, where entities begin or end inside words.
        room: The most tokens of words in a window.
        overlap: The most tokens that a window shares with the next.
    """

    head = "token"
    default_metric = "f1"
    Statistics: ClassVar[type[MarkStatistics]] = MarkStatistics
    label_is: ClassVar[str]  # what messages call one of `labels`

    class Options(Task.Options):
        constrained: bool = True
        overlap: NonNegativeInt = 128

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.statistics: Any = self.Statistics.of(self.survey)
        places = common_places(self.statistics.places, surveyed_rows(self.spec, self.survey))
        self.cutter = Cutter(self.decided.of_kind.setdefault("cuts", places))
        self.room = self.max_length - self.tokenizer.special_tokens(1)
        self.overlap = min(self.options.overlap, self.room // 2)

    def cut(self, text: str) -> list[Offsets]:
        """The words of raw text, in parts where the training data calls for that."""
        return self.cutter.parts(text, split_words(text))

    def true_doc(self, doc: Doc) -> Doc:
        """A labelled document in the form of a predicted one. Its labels have their names, and not their numbers."""
        spans = [Span(span.start, span.end, self.labels.name(span.label)) for span in doc.spans or ()]
        return Doc(doc.texts, spans=sorted(spans, key=outer_first))

    def marks(self, doc: Doc) -> Collection[Span | Link] | None:
        """What is scored of a true or predicted document. None if the document is empty."""
        return doc.spans

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[Doc], ...]:
        return self.decode(logits, batch), [self.true_doc(example.doc) for example in batch.examples]

    # Optional protocols

    def without_low_scores(self, doc: Doc, min_score: float) -> Doc:
        return replace(doc, spans=[span for span in doc.spans or () if is_at_least(span.score, min_score)])

    def check_set(self, found: Survey) -> list[str]:
        """A label that training lacks is no reason to refuse a set, as it is only one of a row's marks."""
        return self.uncut_edges(self.Statistics.of(found)) + [
            f"{found.first_seen[name]}: the {self.label_is} {name[:80]!r} is not in the training data, "
            "so it counts as missed."
            for name in found.counts
            if not self.labels.knows(name)
        ]

    def uncut_edges(self, found: MarkStatistics) -> list[str]:
        """A warning about the spans that begin or end inside a part of a word."""
        if not (missed := [place for place in found.first_seen if not self.cutter.cuts_at(place)]):
            return []
        places = sum(found.places[place] for place in missed)
        return [
            f"{found.first_seen[missed[0]]}: a span starts or ends inside a word, at a place that is too rare in "
            f"training to cut words at. It counts as missed. Such places: {places:,}."
        ]

    def doubts(self) -> list[Doubt]:
        empty, rows = self.statistics.without_entities, surveyed_rows(self.spec, self.survey)
        if empty >= ENOUGH_ROWS and empty > rows / 2 and EMPTY_STRETCH not in self.survey.remarks:
            return [Doubt("labels", f"{empty:,} of {rows:,} rows have no entity. {IF_UNANNOTATED}.")]
        return []


class PairTask(MarkingTask):
    """The head gives each token a vector, from which pairs are scored: of words for spans, of entities for links."""

    mark_is: ClassVar[str]  # what messages call one of `marks`
    marks_key: ClassVar[str]  # under which a result lists them with their scores

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        refuse_keys(self, "class_weights")
        if not self.labels:
            raise self.error("label", f"no training row has a {self.mark_is}. Does this key name the right column?")

    @abstractmethod
    def outputs_for(self, labels: Sequence[str]) -> list[str]: ...

    @cached_property
    def outputs(self) -> int:
        return len(self.outputs_for(self.labels))

    def word_examples(self, docs: Sequence[Doc]) -> Iterator[tuple[Doc, WordWindows, Example]]:
        """Each document with its windows, and with an example that picks each word's first and last token."""
        by_doc = [self.cut(doc.text) for doc in docs]
        texts = [doc.text_at(words) for doc, words in zip(docs, by_doc, strict=True)]
        tokens_of = tokens_of_words(self.tokenizer, (word for words in texts for word in words), self.room)
        for doc, offsets, words in zip(docs, by_doc, texts, strict=True):
            tokens = [tokens_of[word] for word in words]
            sizes = list(map(len, tokens))
            ranges = [(held.start, held.stop) for held, _ in overlapping(sizes, self.room, self.overlap)]
            windows = WordWindows(np.array(offsets, int).reshape(-1, 2), ranges)
            yield doc, windows, windows.to_example(self.tokenizer, tokens)

    def counted(self, doc: Doc) -> set[tuple[int, Hashable]]:
        """For `SetF1`. All marks count in one class, and one is right only if all its offsets and types are."""
        return {(0, mark) for mark in self.marks(doc) or ()}

    def metrics(self) -> dict[str, Metric]:
        return {"f1": SetF1(self.counted)}

    def answer(self, doc: Doc) -> Any:
        marks = self.marks(doc)
        return None if marks is None else [described(doc, mark, with_score=False) for mark in marks]

    def result(self, doc: Doc) -> dict[str, Any]:
        marks = self.marks(doc)
        return {
            "prediction": self.answer(doc),
            "score": None if marks is None else [mark.score for mark in marks],
            self.marks_key: [described(doc, mark) for mark in marks or ()],
        }


def outer_first(span: Span) -> tuple[int, int, str]:
    return span.start, -span.end, span.label


def is_at_least(score: float | None, min_score: float) -> bool:
    return score is None or score >= min_score


def described(doc: Doc, mark: Span | Link, with_score: bool = True) -> dict[str, Any]:
    """An entity or a link of `doc`, as a result gives it."""
    entry: dict[str, Any]
    if isinstance(mark, Link):
        entry = {"head": described(doc, mark.head, with_score), "tail": described(doc, mark.tail, with_score)}
    else:
        entry = {"start": mark.start, "end": mark.end, "text": doc.text[mark.start : mark.end]}
    entry["label"] = mark.label
    return entry | {"score": mark.score} if with_score and mark.score is not None else entry


def as_mark(entry: dict[str, Any]) -> Any:
    """The span or link that `described` gave as `entry`."""
    if "head" in entry:
        return Link(as_mark(entry["head"]), as_mark(entry["tail"]), entry["label"])
    return Span(entry["start"], entry["end"], entry["label"])
