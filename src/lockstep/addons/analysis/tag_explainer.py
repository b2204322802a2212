"""How the report counts a tagger's mistakes."""

from typing import Any

from torch import Tensor

from lockstep.addons.analysis.explainer import Explainer, Quote
from lockstep.addons.analysis.marked_text import MarkExplainer, excerpts
from lockstep.doc import Doc, Span
from lockstep.tasks.batch import Example
from lockstep.tasks.tagging import Tagging


class TagExplainer(MarkExplainer):
    """It counts whole entities. Where tags are classes of words, it counts words."""

    task: Tagging

    def __init__(self, task: Tagging) -> None:
        super().__init__(task)
        self.unit = self.unit if task.entities else Explainer.unit

    def marks_in(self, doc: Doc, answer: Any) -> set[Span]:
        return self.task.marks(Doc(doc.texts, self.task.words_of(doc), answer))

    def is_wrong(self, truth: Doc, predicted: Doc) -> bool:
        return self.task.marked_words(truth.label_names()) != self.task.marked_words(predicted.label_names())

    def probability(self, truth: Doc, predicted: Doc, logits: Tensor) -> float | None:
        words = zip(predicted.scores or (), truth.label_names(), predicted.label_names(), strict=False)
        return max((score for score, true, found in words if true != found), default=None)

    def suspicion(self, example: Example, logits: Tensor, predicted: Doc) -> float | None:
        """That of the word whose tag the model disagrees with most."""
        pairs = zip(logits.softmax(-1).numpy(), map(int, example.target), strict=True)
        return max((1 - float(word[tag]) for word, tag in pairs if tag >= 0), default=None)

    def confusions(self, truth: Any, prediction: Any) -> list[tuple[str, str]]:
        return list(zip(truth, prediction, strict=True))

    def quote(self, doc: Doc, truth: Any, prediction: Any) -> Quote:
        if self.task.entities:
            return super().quote(doc, truth, prediction)
        true, predicted = self.marks_in(doc, truth), self.marks_in(doc, prediction)
        wrong = true ^ predicted
        # Every word has a class, so only the wrong ones are drawn.
        return Quote("", *(excerpts(doc.text, side & wrong, wrong) for side in (true, predicted)))
