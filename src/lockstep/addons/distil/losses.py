"""How far a student's logits are from its teacher's, for each kind that can have one."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor

from lockstep.addons.distil.settings import TeacherKeys
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch
from lockstep.tasks.classification import Classification
from lockstep.tasks.regression import Regression
from lockstep.tasks.tagging import Tagging


@runtime_checkable
class Distilled(Protocol):
    """A kind that can have a `teacher`, besides the template's."""

    def distillation_losses(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        """For each row of `logits`, how far it is from the teacher's."""


def distillation_losses_of(task: Task) -> Callable[[Tensor, Tensor, Batch], Tensor] | None:
    """The task's `distillation_losses`, or None if its kind cannot be distilled."""
    if isinstance(task, Distilled):
        return task.distillation_losses
    if isinstance(task, Classification | Tagging):
        return lambda logits, teacher, _: softened_divergence(task, logits, teacher)
    if isinstance(task, Regression):
        return lambda logits, teacher, _: (logits - teacher).square().mean(1)
    return None


def softened_divergence(task: Task, logits: Tensor, teacher: Tensor) -> Tensor:
    """The KL divergence from the teacher's softmax, at the task's `teacher_temperature` (Hinton et al., 2015)."""
    temperature = TeacherKeys.of(task.spec).teacher_temperature
    own, wanted = ((each / temperature).log_softmax(-1) for each in (logits, teacher))
    return (wanted.exp() * (wanted - own)).sum(-1) * temperature**2
