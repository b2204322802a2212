"""From a head's output to the user's results, with the options `top_k` and `min_score`."""

from typing import Protocol, runtime_checkable

from torch import Tensor

from lockstep.doc import Doc
from lockstep.model.heads import HeadOutput
from lockstep.model.inference import Result, empty_result, predicted_docs, result_of
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch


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
    results = [result_of(task, doc, example) for doc, example in zip(docs, batch.examples, strict=True)]
    if top_k and isinstance(task, HasProbabilities):
        ranked = task.probabilities(task.postprocess_logits(output.logits)).sort(descending=True, stable=True)
        for result, scores, labels in zip(results, *(part[:, :top_k].tolist() for part in ranked), strict=True):
            result["scores"] = {task.labels[label]: score for label, score in zip(labels, scores, strict=True)}
    return list(map(task.postprocess_result, results))


def result_for_empty_input(task: Task, top_k: int | None = None) -> Result:
    result = task.postprocess_result(empty_result(task))
    return result | {"scores": {}} if top_k and isinstance(task, HasProbabilities) else result


def result_keys(task: Task) -> set[str]:
    """What a result of `task` may hold. A kind lists in `result_keys` those that its empty result lacks."""
    return {*result_for_empty_input(task), *getattr(task, "result_keys", ()), "score", "scores", "truncated"}
