"""From a head's output to the user's result, for `Trainer.predict`, `lockstep.load`, `predict` and `serve` alike."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from lockstep.addons.confidence.calibration import has_confidence, wanted_accuracy, with_abstention
from lockstep.doc import Doc
from lockstep.model.heads import HeadOutput
from lockstep.model.inference import predicted_docs
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch

Result = dict[str, Any]


@runtime_checkable
class HasProbabilities(Protocol):
    """A kind that takes `top_k`."""

    def probabilities(self, logits: Tensor) -> Tensor:
        """For each example, the probability of each of `labels`."""


@runtime_checkable
class DropsLowScores(Protocol):
    """A kind that takes `min_score`."""

    def without_low_scores(self, doc: Doc, min_score: float) -> Doc:
        """A predicted document without the entities or labels that score under `min_score`."""


def results_of(
    task: Task, output: HeadOutput, batch: Batch, top_k: int | None = None, min_score: float | None = None
) -> list[Result]:
    """One for each example. `top_k` and `min_score` are ignored by a task that does not take them."""
    docs = predicted_docs(task, output, batch)
    if min_score is not None and isinstance(task, DropsLowScores):
        docs = [task.without_low_scores(doc, min_score) for doc in docs]
    results = [
        task.result(doc) | doc.extras | ({"truncated": True} if example.truncated else {})
        for doc, example in zip(docs, batch.examples, strict=True)
    ]
    if top_k and isinstance(task, HasProbabilities):
        ranked = task.probabilities(task.calibration.scaled(output.logits)).sort(descending=True, stable=True)
        for result, scores, labels in zip(results, *(part[:, :top_k].tolist() for part in ranked), strict=True):
            result["scores"] = {task.labels[label]: score for label, score in zip(labels, scores, strict=True)}
    return results if wanted_accuracy(task) is None else [with_abstention(task, result) for result in results]


def empty_result(task: Task, top_k: int | None = None) -> Result:
    """The result for an input that leaves nothing to answer."""
    result = task.result(Doc()) | {"empty": True}
    if has_confidence(task):
        result = with_abstention(task, result | {"confidence": None})
    return result | {"scores": {}} if top_k and isinstance(task, HasProbabilities) else result


def result_keys(task: Task) -> set[str]:
    """What a result of `task` may hold. A kind lists in `result_keys` those that its empty result lacks."""
    of_classifier = ("confidence", "abstained") if has_confidence(task) else ()
    return {*empty_result(task), *getattr(task, "result_keys", ()), *of_classifier, "score", "scores", "truncated"}
