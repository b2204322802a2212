"""The labels that an earlier file never had. Its texts may have them or not, so their absence counts only a little.

Texts that are unlike the new ones then still learn to lack them, since no new row says otherwise. Where the texts are
alike, the new rows outweigh the old.
"""

from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from lockstep.readers.tag_roles import role_and_type
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch
from lockstep.tasks.tagging import Tagging


@runtime_checkable
class WeighsAbsence(Protocol):
    """A kind whose loss takes a label that a row does not give for absent."""

    def loss_of_absence(self, unmarked: np.ndarray, logits: Tensor, batch: Batch) -> Tensor:
        """The part of the loss that comes from taking the `unmarked` labels so. They are [examples, labels]."""


def labels_never_marked(task: Task, old: Task) -> list[str]:
    """The labels of `task` that the training file of `old` never had. Tags count by the type of their entity.

    A kind that gives a text just one label has none, since a row's label rules out the others.
    """
    if not isinstance(task, WeighsAbsence | Tagging):
        return []

    def meaning(label: str) -> str:
        return role_and_type(label)[1] if isinstance(task, Tagging) else label

    had = {meaning(label) for label in old.labels if label not in old.survey.inherited}
    return [label for label in task.labels if meaning(label) not in had]


def loss_with_unmarked_labels(task: Task, logits: Tensor, batch: Batch, weight: float) -> Tensor:
    """The task's loss, in which the absence of an example's `unmarked_labels` has this `weight`."""
    loss, unmarked = task.loss(logits, batch), np.zeros((len(batch.examples), len(task.labels)), bool)
    for row, example in zip(unmarked, batch.examples, strict=True):
        row[[task.labels.ids[label] for label in example.unmarked_labels]] = True
    if not (unmarked.any() and isinstance(task, WeighsAbsence | Tagging)):
        return loss
    absence = task.loss_of_absence if isinstance(task, WeighsAbsence) else partial(_loss_of_absent_tags, task)
    return loss - (1 - weight) * absence(unmarked, logits, batch)


def _loss_of_absent_tags(task: Tagging, unmarked: np.ndarray, logits: Tensor, batch: Batch) -> Tensor:
    """How much less the words outside all entities would lose, if the `unmarked` tags were right for them too."""
    outside = [number for number, tag in enumerate(task.labels) if role_and_type(tag)[0] == "O"]
    allowed = np.repeat(unmarked, batch.picks_per_example, 0) & np.isin(batch.target, outside)[:, None]
    target = batch.target.astype(int).clip(0)
    is_target = target[:, None] == np.arange(len(task.labels))
    either = logits.masked_fill(batch.tensor(~(allowed | is_target)), -np.inf).logsumexp(1)
    weights = batch.tensor(task.weights[target] * (1 - task.spec.label_smoothing), logits.dtype)
    losses = weights * (either - (logits * batch.tensor(is_target)).sum(1))
    return batch.weighted_sum(losses, batch.picks_per_example)
