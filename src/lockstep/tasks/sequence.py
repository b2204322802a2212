"""The encoding shared by kinds that give one answer for a text or a pair."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from lockstep.doc import Doc
from lockstep.tasks.batch import Example
from lockstep.tasks.long_inputs import ReadsInWindows


class SequenceTask(ReadsInWindows):
    """The head returns one row of logits per example, however many windows it fills."""

    problem_type: ClassVar[str | None] = None  # tells `transformers.pipeline` how to read the logits

    @abstractmethod
    def target(self, doc: Doc) -> tuple[list[float], float]:
        """A labelled document's target and weight."""

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        columns = [self.tokenizer.pieces(texts) for texts in zip(*(doc.texts for doc in docs), strict=True)]
        examples = []
        for doc, *pieces in zip(docs, *columns, strict=True):
            target, weight = self.target(doc) if doc.meta.labelled else ([], 1.0)
            examples.append(Example.of_texts([self.windows(*pieces)], target, weight))
        return examples
