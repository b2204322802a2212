"""R-Drop (Liang et al., 2021). Use it as `features.r_drop._target_=recipes.r_drop.RDrop`."""

import numpy as np
import torch
from torch import Tensor

from lockstep import Feature, InputError
from lockstep.feature import ForwardPass
from lockstep.model.network import Network
from lockstep.settings import Settings
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch
from lockstep.tasks.classification import Classification
from lockstep.tasks.mlm import MaskedLM
from lockstep.tasks.regression import Regression
from lockstep.tasks.tagging import Tagging


class RDrop(Feature):
    """Runs each batch a second time with other dropout masks, and penalises the difference between the two outputs."""

    def __init__(self, weight: float = 1.0) -> None:
        self.weight = weight

    def adapt(self, network: Network, settings: Settings) -> None:
        for name, task in network.tasks.items():
            if not isinstance(task, Classification | Regression | Tagging | MaskedLM):
                raise InputError(f"R-Drop has no term for the kind {task.spec.kind} of {name}. Add one to the recipe.")
            if not network.has_dropout(name):
                raise InputError(f"R-Drop would do nothing, since {name} has no dropout. Set model.dropout=0.1.")

    def loss(self, forward: ForwardPass) -> Tensor:
        second = forward.view(1)
        terms = [
            difference(forward.tasks[name], first, second[name], forward.batches[name])
            for name, first in forward.logits.items()
        ]
        return self.weight * torch.stack(terms).sum()


def difference(task: Task, first: Tensor, second: Tensor, batch: Batch) -> Tensor:
    """The symmetric KL divergence, or for regression the squared difference, summed over the windows."""
    if isinstance(task, Regression):
        return (first - second).square().mean(-1).sum()
    first, second = first.log_softmax(-1), second.log_softmax(-1)
    divergences = ((first.exp() - second.exp()) * (first - second)).sum(-1) / 2
    if isinstance(task, Classification):
        return divergences.sum()
    words = batch.picks_per_window  # a window counts with the mean over its words
    return (divergences / batch.tensor(np.repeat(words, words))).sum()
