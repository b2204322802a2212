"""What a kind may say about its head, beyond `Task.head` and `Task.outputs`."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from lockstep.tasks.base import Task


@runtime_checkable
class HasLayers(Protocol):
    def head_layers(self, hidden_size: int) -> nn.Module:
        """New layers that map hidden states [rows, hidden_size] to [rows, outputs], in place of the family's head.

        Torch's generator is seeded for the call. Only parameters are saved, and rows must not depend on each other.
        To score pairs of picks, give each pick a vector here, and combine two vectors without further weights in
        `loss` and `decode`, as by a dot product. Any pair can then be scored after one pass, from an ONNX graph too.
        """


@runtime_checkable
class NamesOutputs(Protocol):
    def outputs_for(self, labels: Sequence[str]) -> list[str]:
        """A name for each output that this task would have with `labels`."""


@runtime_checkable
class ScalesOutputs(Protocol):
    @property
    def output_scale(self) -> tuple[Any, Any]:
        """The factor and the offset that turn the head's output into the users' units. Each may be one per output."""


def output_names(task: Task, labels: Sequence[str]) -> list[str]:
    """When the labels change, `init_from` and `keep_tasks` carry over the outputs whose names are still there.

    It is empty if the task's outputs have no names.
    """
    if isinstance(task, NamesOutputs):
        return task.outputs_for(labels)
    return list(labels) if task.outputs == len(task.labels) else []


def output_scale(task: Task) -> tuple[Tensor, Tensor]:
    """A float64 factor and offset for each output."""
    scale = task.output_scale if isinstance(task, ScalesOutputs) else (1.0, 0.0)
    factor, offset = (torch.as_tensor(each, dtype=torch.float64).expand(task.outputs) for each in scale)
    return factor, offset


def problem_type(task: Task) -> str | None:
    """What `transformers` calls the task, such as "regression", if it has a name for it."""
    return getattr(task, "problem_type", None)


def trains_bias(task: Task) -> bool:
    """A kind sets it to false if adding one number to all logits leaves its loss as it is."""
    return getattr(task, "trains_bias", True)
