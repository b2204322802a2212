"""How a task's examples and mistakes are counted and shown: in the table of rows and in the report."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from lockstep.doc import Doc
from lockstep.model.inference import ScoredBatch
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Example
from lockstep.tasks.regression import Regression
from lockstep.tasks.tagging import Tagging

MAX_LABELS = 30  # of one side of a mistake

Item = tuple[str, Any]  # something to be found in a document: its label, and its place if it has one


class Piece(NamedTuple):
    """A stretch of one side of a mistake: a plain text or value, a label, or a text with its label."""

    text: Any = ""
    label: str | None = None
    wrong: bool = False  # the other side lacks it
    # For marked text: the lines under a plain text, from the top. One whose label is None leaves a gap.
    bars: tuple["Piece", ...] = ()
    ends: tuple["Piece", ...] = ()  # for a link: its head and its tail, between which an arrow with the label is drawn


class Quote(NamedTuple):
    """A mistake as the report shows it. The report shortens and escapes all of it."""

    text: str
    true: list[Piece]
    predicted: list[Piece]


class Explainer:
    """Suits answers that are a label, a list of labels, or a plain value."""

    unit = "label"  # what the report's table has a row for

    def __init__(self, task: Task) -> None:
        self.task = task

    def truth(self, doc: Doc) -> Doc:
        """A labelled document in the form of a predicted one."""
        names = doc.labels and list(map(self.task.labels.name, doc.labels))
        return doc if names == doc.labels else replace(doc, labels=names)

    # While a set is scored. `logits` are those of one example, and are calibrated.

    def is_wrong(self, truth: Doc, predicted: Doc) -> bool:
        return bool(self.task.answer(truth) != self.task.answer(predicted))

    def items(self, doc: Doc) -> set[Item]:
        """What a true or a predicted document has found. They give each label's precision and recall."""
        if doc.tags is not None:
            return {(tag, place) for place, tag in enumerate(doc.tags)}
        return {(label, None) for label in doc.labels or ()}

    def probability(self, truth: Doc, predicted: Doc, logits: Tensor) -> float | None:
        """The model's probability for its wrong answer, or the highest of several."""
        return predicted.scores[0] if predicted.scores and len(predicted.scores) == 1 else None

    def suspicion(self, example: Example, logits: Tensor, predicted: Doc) -> float | None:
        """The model's probability that a row's label is wrong. It ranks `suspects.csv`, and None leaves a row out."""
        labels, probabilities = example.doc.labels or (), getattr(self.task, "probabilities", None)
        if probabilities is None or len(labels) != 1 or not self.task.labels.knows(labels[0]):
            return None
        return 1 - float(probabilities(logits)[0, self.task.labels.id(labels[0])])

    def suspicions(self, scored: ScoredBatch, logits: Tensor, places: Sequence[int]) -> list[float | None]:
        """The `suspicion` of those examples of a batch, given its calibrated `logits`."""
        examples, edges = scored.data.examples, scored.edges
        return [self.suspicion(examples[at], logits[edges[at] : edges[at + 1]], scored.docs[at]) for at in places]

    # From the table of rows. `truth` and `prediction` are its cells, and `doc` is the row's input.

    def thresholds(self) -> dict[str, float]:
        """The probability above which each label is predicted, if there is such a thing."""
        return {}

    def confusions(self, truth: Any, prediction: Any) -> list[tuple[str, str]]:
        """The pairs of a true and a predicted label that a row adds to the confusion matrix."""
        return [(truth, prediction)] if isinstance(truth, str) else []

    def text_of(self, doc: Doc) -> str:
        """A row's text, for a list of rows."""
        return " ‖ ".join([*doc.texts, *(candidate.text for candidate in doc.candidates or ())])

    def in_words(self, doc: Doc, truth: Any, prediction: Any) -> tuple[str, str]:
        """A wrong row's two answers as plain texts. In marked text, they are what only one side has marked."""
        _, *sides = self.quote(doc, truth, prediction)
        true, predicted = (", ".join(piece.label for piece in side if piece.label is not None) for side in sides)
        return true, predicted

    def quote(self, doc: Doc, truth: Any, prediction: Any) -> Quote:
        """A wrong row's text, and both answers."""
        if self.task.labels:
            return Quote(self.text_of(doc), _label_pieces(truth, prediction), _label_pieces(prediction, truth))
        return Quote(self.text_of(doc), [Piece(truth)], [Piece(prediction)])


class TargetsExplainer(Explainer):
    """For a regression with several targets. It shows each number beside the name of its target."""

    task: Regression

    def truth(self, doc: Doc) -> Doc:
        return Doc(values=[math.nan if value is None else value for value in doc.values or ()])

    def quote(self, doc: Doc, truth: Any, prediction: Any) -> Quote:
        return Quote(self.text_of(doc), [Piece(self.task.named(truth))], [Piece(self.task.named(prediction.values()))])


@runtime_checkable
class Explained(Protocol):
    def explainer(self) -> Explainer:
        """A subclass that suits this kind's answers."""


def explainer_of(task: Task) -> Explainer:
    if isinstance(task, Explained):
        return task.explainer()
    if isinstance(task, Tagging):
        from lockstep.addons.analysis.tag_explainer import TagExplainer  # it builds on this module

        return TagExplainer(task)
    return TargetsExplainer(task) if isinstance(task, Regression) and task.outputs > 1 else Explainer(task)


def _label_pieces(side: Any, other: Any) -> list[Piece]:
    if not (isinstance(side, list) and isinstance(other, list)):
        return [Piece(label=str(side), wrong=True)]
    pieces = [Piece(label=str(label), wrong=label not in other) for label in side]
    pieces.sort(key=lambda piece: not piece.wrong)
    return pieces if len(pieces) <= MAX_LABELS else [*pieces[:MAX_LABELS], Piece("…")]
