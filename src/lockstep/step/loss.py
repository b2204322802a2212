"""The loss of one optimizer step, one micro-batch at a time."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lockstep.data.budget import forward_passes
from lockstep.data.loading import Step
from lockstep.distributed.ranks import Ranks
from lockstep.features.distillation import distilled_loss
from lockstep.features.protection import Protection
from lockstep.mixing import MicroBatch
from lockstep.model.network import Network
from lockstep.seeds import seed_for
from lockstep.step.batch_loss import BatchLoss
from lockstep.tasks.batch import Batch


class Outputs(NamedTuple):
    """What one micro-batch's forward pass gives."""

    logits: dict[str, Tensor]  # by task
    drift: Tensor | float  # of the kept tasks from the earlier model, summed over windows


class StepLoss:
    """Call it with each of this rank's micro-batches. The results add up, over all ranks, to the step's loss.

    Args:
        network: In training mode.
        step: This rank's share of the global batch.
        ranks: All of them must build it.
        seed: The run's.
        max_tokens: A longer example that could not be parted runs in several passes, which are computed again in the
            backward pass.
        protection: Keeps an earlier model's tasks as they are.

    Attributes:
        parts: By a micro-batch's number, its part of each task's mean loss.
    """

    def __init__(
        self,
        network: Network,
        step: Step,
        ranks: Ranks,
        seed: int,
        max_tokens: int | None = None,
        protection: Protection | None = None,
    ) -> None:
        self.network, self.step, self.ranks, self.seed, self.protection = network, step, ranks, seed, protection
        self.tasks = {name: network.tasks[name] for name in step.tasks}
        self.max_tokens = max_tokens if len(self.tasks) == 1 else None
        self.weights = self._stream_weights() if step.weights is None else step.weights
        self.parts: dict[int, dict[str, Tensor]] = {}
        self._batch_loss: BatchLoss | None = None
        self._held: Outputs | None = None

    def _stream_weights(self) -> dict[str, float]:
        real = [micro.data for micro in self.step if micro.ids]
        own = {name: [each.weight for data in real for each in data.examples_of(name)] for name in self.tasks}
        by_rank = self.ranks.all_gather(own)
        return {name: math.fsum(weight for each in by_rank for weight in each[name]) for name in self.tasks}

    def look_ahead(self, micro_batches: list[MicroBatch], hold_first: bool) -> None:
        """If the loss is over the whole batch, run all micro-batches forwards now, with no gradients.

        With `hold_first`, the first keeps its activations, and must be called first. A lone one then runs only once.
        """
        name, task = self.step.task, self.tasks[self.step.task]
        if task.loss_over != "batch":
            return
        with torch.no_grad():
            logits = [self._outputs(micro, protect=False).logits[name] for micro in micro_batches[hold_first:]]
        torch.clear_autocast_cache()  # it holds weights that were cast without gradients
        if hold_first:
            self._held = self._outputs(micro_batches[0])
            logits.insert(0, self._held.logits[name])
        self._batch_loss = BatchLoss(task, list(zip(micro_batches, logits, strict=True)), self.ranks)

    def __call__(self, micro: MicroBatch) -> Tensor:
        outputs, self._held = self._held or self._outputs(micro), None
        losses = {name: self._mean_loss(name, micro, logits) for name, logits in outputs.logits.items()}
        self.parts.setdefault(micro.part, {name: loss.detach() for name, loss in losses.items()})
        return torch.stack(
            [loss * self.tasks[name].spec.loss_weight for name, loss in losses.items()]
        ).sum() + outputs.drift * (micro.scale / self.step.size)

    def _mean_loss(self, name: str, micro: MicroBatch, logits: Tensor) -> Tensor:
        if self._batch_loss:
            return self._batch_loss.part(micro, logits)
        if not (self.weights[name] and micro.data.examples_of(name)):
            return logits.sum() * 0.0
        return distilled_loss(self.tasks[name], logits, _own(name, micro.data)[0]) * (micro.scale / self.weights[name])

    def _outputs(self, micro: MicroBatch, protect: bool = True) -> Outputs:
        first, *others = passes = forward_passes(micro.data, self.max_tokens)
        if not others:
            return self._pass(micro, first, protect)
        each = [
            checkpoint(self._pass, micro, data.to(micro.data.device), protect, use_reentrant=False) for data in passes
        ]
        name = self.step.task
        return Outputs({name: torch.cat([part.logits[name] for part in each])}, sum(part.drift for part in each))

    def _pass(self, micro: MicroBatch, inputs: Batch, protect: bool) -> Outputs:
        """One pass of the encoder, for the step's tasks and the kept ones."""
        batches, reads, protection = [], [], self.protection if protect else None
        for name in self.tasks:
            batch, places = _own(name, inputs)
            batches.append((name, batch))
            reads.append(places[self.network.head(name).reads(batch)])
        probes = protection.probes(self.step.task, inputs) if protection else []
        if protection and probes:
            self._seed_global_generator(micro)
            earlier = protection.earlier_logits(probes)
        reads += [self.network.head(name).reads(batch) for name, batch in probes]
        self._seed_global_generator(micro)
        logits = self.network.forward_shared(inputs, batches + probes, reads)
        drift = protection.drift(probes, logits[len(batches) :], earlier) if protection and probes else 0.0
        return Outputs(dict(zip(self.tasks, logits, strict=False)), drift)

    def _seed_global_generator(self, micro: MicroBatch) -> None:
        """For randomness that is not keyed by example, so that a second pass and a resumed run repeat it."""
        device = micro.data.device
        generators = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
        generators.manual_seed(seed_for(self.seed, "dropout", micro.step, micro.part))


def _own(task: str, inputs: Batch) -> tuple[Batch, np.ndarray]:
    """A task's own examples among `inputs`, and the places of their tokens there.

    A joined task with no example gets a stand-in, since under DeepSpeed all ranks must run the same layers.
    """
    if not inputs.examples[0].shared_by:
        return inputs, np.arange(len(inputs.ids))
    edges = np.cumsum([0, *(len(example.ids) for example in inputs.examples)])
    own = {index: each.shared_by[task] for index, each in enumerate(inputs.examples) if task in each.shared_by}
    own = own or {0: replace(inputs.examples[0], picks=[0])}
    places = np.concatenate([np.arange(edges[index], edges[index + 1]) for index in own])
    return Batch(list(own.values())).to(inputs.device), places
