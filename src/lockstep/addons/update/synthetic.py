"""New classes beside old ones whose rows cannot be found.

Classes compete in one softmax. Trained on the new classes alone, it would give them half of the old classes' texts.
So only the new classes' rows of the output layer learn, and synthetic vectors take the place of the old classes'
examples. A trained row points roughly at its class's mean vector, so a real example's vector that takes on most of
that row's signs is like an example of the class.
"""

from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lockstep.model.network import Network
from lockstep.seeds import generator_for
from lockstep.tasks.batch import Batch

PER_EXAMPLE = 4
SHARE_OF_SIGNS = 0.75

# For the tasks that train in this thread's pass, the input of the output layer, once it has run.
_vectors: ContextVar[dict[str, Tensor | None]] = ContextVar("vectors")


def begin_pass(tasks: list[str]) -> None:
    _vectors.set(dict.fromkeys(tasks))


def _output_layer(network: Network, task: str) -> nn.Module:
    head = network.head(task)
    return head.model.get_submodule(head.output_names()[0].rpartition(".")[0])


class SyntheticExamples:
    """For the classes that the task `name` has from the network `earlier`, and that its data lacks."""

    def __init__(self, name: str, network: Network, earlier: Network) -> None:
        task, old = network.tasks[name], earlier.tasks[name]
        lacking = [label for label in task.survey.inherited if label in task.labels.ids]
        rows = _output_layer(earlier, name).get_parameter("weight").detach()
        self.name, self.layer = name, _output_layer(network, name)
        self.signs = (rows - rows.mean(0))[[old.labels.ids[label] for label in lacking]].sign()
        self.classes = np.array([task.labels.ids[label] for label in lacking])
        self.is_lacking = torch.tensor([label in lacking for label in task.labels], device=rows.device)
        self.weight = len(lacking) / (len(task.labels) - len(lacking))  # as if all classes had equally many rows
        self.layer.register_forward_pre_hook(self._spare_the_encoder)
        self.layer.register_forward_hook(self._spare_the_old_rows)

    def _spare_the_encoder(self, layer: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        vectors = _vectors.get({})
        if self.name not in vectors or not inputs[0].requires_grad:
            return inputs
        # Every weight still gets a gradient, of zero, as the strategies expect.
        return (inputs[0].detach() + inputs[0] * 0.0,)

    def _spare_the_old_rows(self, layer: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        vectors = _vectors.get({})
        if self.name not in vectors or not layer.training:
            return logits
        vectors[self.name] = inputs[0].detach()
        return torch.where(self.is_lacking, logits.detach(), logits)

    def loss(self, batch: Batch) -> Tensor:
        """Summed over the examples of `batch`, which the network has just run on."""
        found = _vectors.get()[self.name]
        assert found is not None
        vectors = found.flatten(1).to(self.signs.dtype)
        if len(vectors) > len(batch.examples):  # a row per window
            vectors = vectors[batch.tensor(np.cumsum([0, *(len(each.lengths) for each in batch.examples[:-1])]))]
        shape = (PER_EXAMPLE, 1 + vectors.shape[1])
        draws = np.array([generator_for(each.key, "stand-ins").random(shape) for each in batch.examples])
        chosen, changed = (draws[..., 0] * len(self.classes)).astype(int), draws[..., 1:] < SHARE_OF_SIGNS
        signed = self.signs[batch.tensor(chosen)] * vectors.abs()[:, None]
        made_up = torch.where(batch.tensor(changed), signed, vectors[:, None])
        made_up = made_up.clamp(min=vectors.amin(1)[:, None, None])  # after a ReLU, nothing is below 0
        logits = self.layer(made_up.flatten(0, 1).to(found.dtype)).to(vectors.dtype)
        losses = cross_entropy(logits, batch.tensor(self.classes[chosen].ravel()), reduction="none")
        losses = losses.view(-1, PER_EXAMPLE).mean(1)
        starts_here = batch.tensor([each.first_window == 0 for each in batch.examples], losses.dtype)
        return (losses * starts_here).sum() * self.weight
