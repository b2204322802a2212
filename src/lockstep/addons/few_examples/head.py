"""A classification head for few examples: one linear layer on the encoder's sentence vector."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from lockstep.addons.few_examples.pooling_layer import with_pooling_layer
from lockstep.errors import InputError
from lockstep.model.encoder import Encoder
from lockstep.model.heads import KindHead
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch

SCALE = 10.0  # of a cosine, in the first logits
FAMILIES_WITH_EXPORT = ("bert", "roberta", "xlm-roberta", "camembert")  # see `pooling_layer.py`


def pooling_of(config: Any) -> str:
    """That of a sentence-transformers encoder. Any other gets the mean of its tokens."""
    return (getattr(config, "sentence_pooling", None) or {}).get("pooling") or "mean"


def has_export(config: Any) -> bool:
    """Whether the family's own class in `transformers` can compute what a `PrototypeHead` does."""
    return config.model_type in FAMILIES_WITH_EXPORT and pooling_of(config) in ("mean", "first")


class UnitLength(nn.Module):
    """It first subtracts the mean of a vector's numbers, so that a LayerNorm can stand for it in an export."""

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors - vectors.mean(-1, keepdim=True), dim=-1).to(vectors.dtype)


class PrototypeHead(KindHead):
    """Each label's row of the output layer is zero until `start_from`, or an earlier model, fills it.

    Attributes:
        held: The labels that training leaves alone. With no rows to speak for them, it could only push them down.
    """

    def __init__(self, task: Task, encoder: Encoder) -> None:
        self.config = encoder.pretrained.config
        output = nn.Linear(self.config.hidden_size, task.outputs)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        super().__init__(task, encoder, nn.Sequential(OrderedDict(unit_length=UnitLength(), output=output)))
        self.pooling = pooling_of(self.config)
        self.held = np.zeros(task.outputs, bool)

    @property
    def auto_class(self) -> Any:
        if not has_export(self.config):
            raise InputError(
                f"{self.task_name}: the {self.config.model_type} family's class in `transformers` cannot hold a head "
                "that started from prototypes. Use format=onnx, or export another task with name=TASK."
            )
        return transformers.AutoModelForSequenceClassification

    def with_added_layer(self, model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """In an export, one more layer of the encoder does this head's pooling."""
        return with_pooling_layer(model, weights, self.pooling)

    @property
    def empty_rows(self) -> Tensor:
        return ~self.model.output.weight.any(1).cpu()

    @torch.no_grad()
    def start_from(self, prototypes: Tensor) -> None:
        """Fill the empty rows, so that the nearest prototype wins. A label with none, and so zeros, starts last."""
        weight, bias = SCALE * prototypes, torch.where(prototypes.any(1), 0.0, -SCALE)
        empty, output = self.empty_rows, self.model.output
        output.weight[empty] = weight[empty].to(output.weight)
        output.bias[empty] = bias[empty].to(output.bias)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        logits = super().forward(hidden, batch)
        if self.training and self.held.any():
            # Too low to count in the softmax, or the other labels would learn to outscore them on any text.
            return torch.where(batch.tensor(self.held), logits.detach() - SCALE, logits)
        return logits
