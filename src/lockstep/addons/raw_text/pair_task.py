"""The base of the kinds that score pairs in raw text: spans and relations."""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import NonNegativeInt
from torch import Tensor

from lockstep.addons.raw_text.bad_marks import MarkStatistics
from lockstep.addons.raw_text.cutting import CutsText
from lockstep.addons.raw_text.windows import WordWindows
from lockstep.doc import Doc, Link, Span
from lockstep.tasks.base import Task, refuse_keys
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.labels import Doubt, Survey, check_unknown_labels
from lockstep.tasks.tagging import described, overlapping, tokens_of_words

if TYPE_CHECKING:
    from torchmetrics import Metric


class PairTask(CutsText):
    """The head gives each token a vector, from which pairs are scored: of words for spans, of entities for links.

    Attributes:
        room: The most tokens of words in a window.
        overlap: The most tokens that a window shares with the next.
    """

    head = "token"
    default_metric = "f1"
    Statistics: ClassVar[type[MarkStatistics]] = MarkStatistics
    label_is: ClassVar[str]  # what messages call one of `labels`
    mark_is: ClassVar[str]  # what messages call one of `marks`
    marks_key: ClassVar[str]  # under which a result lists them with their scores

    class Options(Task.Options):
        constrained: bool = True
        overlap: NonNegativeInt = 128

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.statistics = self.Statistics.of(self.survey)
        self.room = self.max_length - self.tokenizer.special_tokens(1)
        self.overlap = min(self.options.overlap, self.room // 2)
        self.settle_words()
        refuse_keys(self, "class_weights")
        if not self.labels:
            for doubt in self.doubts_about_marks():
                raise self.error("train", doubt.finding)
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

    def true_doc(self, doc: Doc) -> Doc:
        """A labelled document in the form of a predicted one. Its labels have their names, and not their numbers."""
        spans = [Span(span.start, span.end, self.labels.name(span.label)) for span in self.widened(doc).spans or ()]
        return Doc(doc.texts, spans=sorted(spans, key=outer_first))

    def marks(self, doc: Doc) -> Collection[Span | Link] | None:
        """What is scored of a true or predicted document. None if the document is empty."""
        return doc.spans

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[Doc], ...]:
        return batch.decoded(self, logits), [self.true_doc(example.doc) for example in batch.examples]

    def counted(self, doc: Doc) -> set[tuple[int, Hashable]]:
        """For `SetF1`. All marks count in one class, and one is right only if all its offsets and types are."""
        return {(0, mark) for mark in self.marks(doc) or ()}

    def metrics(self) -> dict[str, "Metric"]:
        from lockstep.tasks.scores import SetF1

        return {"f1": SetF1(self.counted)}

    def described(self, doc: Doc, mark: Any, with_score: bool = True) -> dict[str, Any]:
        """One of `marks`, as a result gives it."""
        return described(doc, mark, with_score)

    def answer(self, doc: Doc) -> Any:
        marks = self.marks(doc)
        return None if marks is None else [self.described(doc, mark, with_score=False) for mark in marks]

    def result(self, doc: Doc) -> dict[str, Any]:
        marks = self.marks(doc)
        return {
            "prediction": self.answer(doc),
            "score": None if marks is None else [mark.score for mark in marks],
            self.marks_key: [self.described(doc, mark) for mark in marks or ()],
        }

    # Optional protocols

    def check_set(self, found: Survey) -> list[str]:
        return self.check_marks(found) + check_unknown_labels(self, found, self.label_is)

    def doubts(self) -> list[Doubt]:
        return self.doubts_about_spans()


def outer_first(span: Span) -> tuple[int, int, str]:
    return span.start, -span.end, span.label


def is_at_least(score: float | None, min_score: float) -> bool:
    return score is None or score >= min_score
