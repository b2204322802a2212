"""The loss of one optimizer step, one micro-batch at a time.

For a loss over the whole global batch, such as one with in-batch negatives, the ranks exchange their logits without
gradients. Each computes the same loss from all of them, and keeps that loss's gradient for its own logits. A
micro-batch then runs backwards from that gradient (Gao et al., 2021).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lockstep.distributed.allocator import trimming_heap
from lockstep.distributed.ranks import Ranks
from lockstep.feature import Feature, ForwardPass
from lockstep.model.network import Network
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example, forward_passes
from lockstep.tasks.long_inputs import pooled

if TYPE_CHECKING:
    from lockstep.mixing import MicroBatch, Step


class Outputs(NamedTuple):
    """What one micro-batch's forward pass gives."""

    logits: dict[str, Tensor]  # by task
    extra_loss: Tensor | float  # the features' terms, summed over examples


class StepLoss:
    """Call it with each of this rank's micro-batches. The results add up, over all ranks, to the step's loss.

    Args:
        network: In training mode.
        step: This rank's share of the global batch.
        ranks: All of them must build it.
        seed: The run's.
        max_tokens: A longer example that could not be parted runs in several passes, which are computed again in the
            backward pass.
        features: They may replace a task's loss, and add terms of their own.
        missing_parts: Given this rank's number of such passes, how many dummies it must add. All ranks call it.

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
        features: Sequence[Feature] = (),
        missing_parts: Callable[[int], int] = lambda passes: 0,
    ) -> None:
        self.network, self.step, self.ranks, self.seed, self.features = network, step, ranks, seed, features
        self.tasks = {name: network.tasks[name] for name in step.tasks}
        self.max_tokens, self.missing_parts = max_tokens, missing_parts
        self.weights = self._stream_weights() if None in step.weights.values() else step.weights
        self.parts: dict[int, dict[str, Tensor]] = {}
        self._batch_loss: BatchLoss | None = None
        self._held: Outputs | None = None

    def __call__(self, micro: MicroBatch) -> Tensor:
        outputs = self._held or self._outputs(micro, self.features)
        self._held = None
        losses = {name: self._mean_loss(name, micro, logits) for name, logits in outputs.logits.items()}
        self.parts.setdefault(micro.part, {name: loss.detach() for name, loss in losses.items()})
        # Each operator costs the host a launch, and another in the backward pass. So none multiplies by 1 or adds 0.
        weights = [self.tasks[name].spec.loss_weight for name in losses]
        weighted = [
            loss if weight == 1 else loss * weight for loss, weight in zip(losses.values(), weights, strict=True)
        ]
        loss = weighted[0] if len(weighted) == 1 else torch.stack(weighted).sum()
        if isinstance(outputs.extra_loss, Tensor) or outputs.extra_loss:
            loss = loss + outputs.extra_loss * (micro.scale / self.step.size)
        return loss

    def look_ahead(self, micro_batches: list[MicroBatch], hold_first: bool) -> None:
        """If the loss is over the whole batch, run all micro-batches forwards now, with no gradients.

        With `hold_first`, the first keeps its activations, and must be called first. A lone one then runs only once.
        """
        name, task = self.step.task, self.tasks[self.step.task]
        if task.loss_over != "batch":
            return
        without_gradients = micro_batches[1:] if hold_first else micro_batches
        with torch.no_grad():
            logits = [self._outputs(micro, features=()).logits[name] for micro in without_gradients]
        torch.clear_autocast_cache()  # it holds weights that were cast without gradients
        if hold_first:
            self._held = self._outputs(micro_batches[0], self.features)
            logits.insert(0, self._held.logits[name])
        self._batch_loss = BatchLoss(task, list(zip(micro_batches, logits, strict=True)), self.ranks)

    def _mean_loss(self, name: str, micro: MicroBatch, logits: Tensor) -> Tensor:
        """This micro-batch's part of the task's mean loss: its sum, divided by the weight of the global batch."""
        if self._batch_loss:
            return self._batch_loss.part(micro, logits)
        if not (self.weights[name] and micro.data.trains(name)):
            return logits.sum() * 0.0
        batch, _ = micro.data.own(name)
        return self._summed_loss(self.tasks[name], logits, batch) * (micro.scale / self.weights[name])

    def _summed_loss(self, task: Task, logits: Tensor, batch: Batch) -> Tensor:
        for feature in self.features:
            if (loss := feature.task_loss(task, logits, batch)) is not None:
                return loss
        return task.loss(logits, batch)

    def _stream_weights(self) -> dict[str, float]:
        """A stream's weights are known only after tokenising, so the ranks add up their own."""
        real = [micro.data for micro in self.step if micro.ids]
        own = {
            name: [weight for data in real if data.trains(name) for weight in data.own(name)[0].weights.tolist()]
            for name in self.tasks
        }
        by_rank = self.ranks.all_gather(own)
        return {name: math.fsum(weight for each in by_rank for weight in each[name]) for name in self.tasks}

    def _outputs(self, micro: MicroBatch, features: Sequence[Feature]) -> Outputs:
        passes = forward_passes(micro.data, self.max_tokens)
        missing = self.missing_parts(len(passes))
        if len(passes) + missing == 1:
            logits, extra_loss = self._pass(micro, passes[0], features)
        else:
            logits, extra_loss = self._recomputed_passes(micro, passes, missing, features)
        for name in filter(micro.data.trains, self.tasks):
            logits[name] = pooled(self.tasks[name], logits[name], micro.data.own(name)[0])
        return Outputs(logits, extra_loss)

    def _recomputed_passes(
        self, micro: MicroBatch, passes: list[Batch], missing: int, features: Sequence[Feature]
    ) -> Outputs:
        """Passes that keep no activations, and then `missing` dummies, which run backwards too and add nothing."""
        inputs = [data.to(micro.data.device) for data in passes + passes[-1:] * missing]
        parts = [checkpoint(self._pass, micro, data, features, use_reentrant=False) for data in trimming_heap(inputs)]
        real, dummies = parts[: len(passes)], parts[len(passes) :]
        logits = {name: torch.cat([part.logits[name] for part in real]) for name in self.tasks}
        nothing = sum((own.sum() + part.extra_loss) * 0.0 for part in dummies for own in part.logits.values())
        return Outputs(logits, sum(part.extra_loss for part in real) + nothing)

    def _pass(self, micro: MicroBatch, inputs: Batch, features: Sequence[Feature]) -> Outputs:
        """One pass of the encoder, for the heads of the step's tasks and those that the features ask for."""
        probes = [feature.probes(self.step.task, inputs) for feature in features]
        logits, batches, probed = self._run_network(micro, inputs, [probe for own in probes for probe in own])
        trained = [name for name in self.tasks if inputs.trains(name)]
        examples = inputs.size - int(np.count_nonzero(inputs.first_windows))
        terms: list[Tensor] = []

        def view(number: int) -> dict[str, Tensor]:
            others, _, _ = self._run_network(micro, inputs, [], view=number)
            # Under DeepSpeed all ranks must run backwards through the same heads, whichever of them a feature reads.
            terms.extend(each.sum() * 0.0 for each in others.values())
            return {name: others[name] for name in trained}

        for feature, own in zip(features, probes, strict=True):
            answered = [(name, batch, next(probed)) for name, batch in own]
            if getattr(feature.loss, "__func__", None) is Feature.loss:
                continue
            self._seed_global_generator(micro)
            real = {name: logits[name] for name in trained}
            term = feature.loss(ForwardPass(self.network, real, batches, examples, answered, view))
            if term is not None:
                terms.append(term)
        return Outputs(logits, sum(terms, 0.0))

    def _run_network(
        self, micro: MicroBatch, inputs: Batch, probes: Sequence[tuple[str, Batch]], view: int = 0
    ) -> tuple[dict[str, Tensor], dict[str, Batch], Iterator[Tensor]]:
        """The logits and the batch of each of the step's tasks, and the logits of each of `probes`."""
        if view:
            inputs = Batch([_in_view(example, view) for example in inputs.examples]).to(inputs.device)
        batches, reads = {}, []
        for name in self.tasks:
            batches[name], places = inputs.own(name)
            read = self.network.head(name).reads(batches[name])
            reads.append(read if places is None else places[read])
        reads += [self.network.head(name).reads(batch) for name, batch in probes]
        self._seed_global_generator(micro, view)
        results = (each.logits for each in self.network.forward_shared(inputs, [*batches.items(), *probes], reads))
        return {name: next(results) for name in self.tasks}, batches, results

    def _seed_global_generator(self, micro: MicroBatch, view: int = 0) -> None:
        """For randomness that is not keyed by example, so that a recomputed pass and a resumed run repeat it."""
        device = micro.data.device
        generators = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
        seed = seed_for(self.seed, "dropout", micro.step, micro.part)
        generators.manual_seed(seed_for(seed, "view", view) if view else seed)


def _in_view(example: Example, view: int) -> Example:
    """`example` with other dropout masks, which are again the same on any layout."""
    shared_by = {name: _in_view(own, view) for name, own in example.shared_by.items()}
    return replace(example, key=seed_for(example.key, "view", view), shared_by=shared_by)


class _WholeBatch(Batch):
    """All ranks' `own` micro-batches as one, in the order of the rows in their file. All ranks must build it.

    The ranks exchange only the examples' targets, weights and sizes. They fetch the rest when a loss first reads it,
    which they do together, since all compute the same loss.
    """

    def __init__(self, own: Sequence[MicroBatch], ranks: Ranks) -> None:
        self._own, self._ranks, self.prepared = own, ranks, {}
        names = ("weights", "row_weights", "texts_per_example", "picks_per_example", "targets_per_example", "target")
        sent = [([ranks.rank] * len(each.ids), each.ids, *attrgetter(*names)(each.data)) for each in own]
        columns = zip(*chain.from_iterable(ranks.all_gather(sent)), strict=True)
        self._senders, ids, weights, row_weights, texts, picks, targets, target = map(np.concatenate, columns)
        self._order = order = np.argsort(ids, kind="stable")
        self.size, self.weights, self.row_weights = len(order), weights[order], row_weights[order]
        self.weight, self.target = sum(self.weights.tolist()), target[np.argsort(ids.repeat(targets), kind="stable")]
        self.texts_per_example, self.picks_per_example = texts[order].tolist(), picks[order].tolist()
        self.targets_per_example = targets[order].tolist()

    def logits(self, own: Tensor, head: str) -> tuple[Tensor, Tensor]:
        """All ranks' logits, given this rank's `own` ones, and the places of those among them. All ranks call it."""
        examples = self._order.repeat(self.rows_per_example(head))
        # For the rows of logits in the order in which the ranks hold them:
        places, senders = np.argsort(examples, kind="stable"), self._senders[np.sort(examples)]
        counts = np.bincount(senders, minlength=self._ranks.world_size)
        not_padding = np.flatnonzero(np.arange(counts.max()) < counts[:, None])
        logits = self._ranks.all_gather_rows(own, int(counts.max()))
        in_order = logits.index_select(0, self.tensor(not_padding[np.argsort(places)]))
        return in_order, self.tensor(places[senders == self._ranks.rank])

    @cached_property
    def examples(self) -> Sequence[Example]:
        by_rank = self._ranks.all_gather([micro.data for micro in self._own])
        examples = [example for own in by_rank for data in own for example in data.examples]
        return [examples[place] for place in self._order]

    @cached_property
    def _with_tokens(self) -> Batch:
        return Batch(self.examples)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._with_tokens, name)


class BatchLoss:
    """The mean loss of one step of `task`. All ranks must build it, from all their (micro-batch, logits) pairs."""

    def __init__(self, task: Task, own: Sequence[tuple[MicroBatch, Tensor]], ranks: Ranks) -> None:
        real, device = [(micro, logits.detach()) for micro, logits in own if micro.scale], own[0][1].device
        batch = _WholeBatch([micro for micro, _ in real], ranks)
        batch.to(device)
        logits, places = batch.logits(torch.cat([each for _, each in real] or [own[0][1].detach()[:0]]), task.head)
        logits, weight = logits.requires_grad_(), math.fsum(batch.weights)
        learnt = [parameter for parameter in task.parameters.values() if parameter.requires_grad]
        with torch.autocast(device.type, enabled=False):
            loss = task.loss(logits, batch) * (1 / weight if weight else 0.0)
            gradient, *of_parameters = torch.autograd.grad(loss, [logits, *learnt], materialize_grads=True)
        by_part = gradient.index_select(0, places).split([len(each) for _, each in real])
        self._gradients = {micro.part: each for (micro, _), each in zip(real, by_part, strict=False)}
        self._per_example = loss.detach() / batch.size
        # Each example brings an equal share of the gradient of the kind's own parameters.
        self._shares = [(each, total / batch.size) for each, total in zip(learnt, of_parameters, strict=True)]

    def part(self, micro: MicroBatch, logits: Tensor) -> Tensor:
        """A number with the value of this micro-batch's share of the loss, and with the loss's gradient."""
        if not micro.scale:
            return logits.sum() * 0.0
        per_example = sum((_zero_with_gradient(each, share) for each, share in self._shares), self._per_example)
        return _zero_with_gradient(logits, self._gradients[micro.part]) + per_example * len(micro.ids)


def _zero_with_gradient(tensor: Tensor, gradient: Tensor) -> Tensor:
    return ((tensor - tensor.detach()) * gradient).sum()
