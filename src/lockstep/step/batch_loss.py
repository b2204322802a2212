"""A loss over the whole global batch, such as one with in-batch negatives.

The ranks exchange their logits, without gradients. Each computes the same loss from all of them, and keeps that
loss's gradient for its own logits. A micro-batch then runs backwards from that gradient (Gao et al., 2021).
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.distributed.ranks import Ranks
from lockstep.mixing import MicroBatch
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example


class Whole(NamedTuple):
    """All ranks' examples and logits, in the order of the rows in their file."""

    examples: list[Example]
    logits: Tensor
    own: np.ndarray  # where this rank's rows of logits are in `logits`


def gather(task: Task, own: Sequence[tuple[MicroBatch, Tensor]], ranks: Ranks) -> Whole:
    """Join every rank's (micro-batch, logits) pairs. `own` may be empty, or hold dummies, which are left out."""
    real = [(micro, logits.detach()) for micro, logits in own if micro.scale]
    rows = [(row, example) for micro, _ in real for row, example in zip(micro.ids, micro.data.examples, strict=True)]
    by_rank = ranks.all_gather((rows, [logits.cpu() if ranks.world_size > 1 else logits for _, logits in real]))
    ids, examples = zip(*(pair for each, _ in by_rank for pair in each), strict=True)
    batch, logits = Batch(examples), torch.cat([part for _, parts in by_rank for part in parts])
    order = np.argsort(np.repeat(ids, batch.rows_per_example(task.head)), kind="stable")
    start = sum(len(part) for _, parts in by_rank[: ranks.rank] for part in parts)
    own_places = np.argsort(order)[start : start + sum(len(each) for _, each in real)]
    return Whole([examples[i] for i in np.argsort(ids)], logits[batch.to(logits.device).tensor(order)], own_places)


def in_batches(task: Task, whole: Whole, size: int) -> Iterator[tuple[Batch, Tensor]]:
    """A whole set as batches of `size` examples, each with its logits."""
    row = 0
    for start in range(0, len(whole.examples), size):
        batch = Batch(whole.examples[start : start + size])
        rows = sum(batch.rows_per_example(task.head))
        yield batch, whole.logits[row : row + rows]
        row += rows


class BatchLoss:
    """The mean loss of one step of `task`. All ranks must build it, from all their (micro-batch, logits) pairs."""

    def __init__(self, task: Task, own: Sequence[tuple[MicroBatch, Tensor]], ranks: Ranks) -> None:
        whole, device = gather(task, own, ranks), own[0][1].device
        batch, logits = Batch(whole.examples).to(device), whole.logits.to(device).requires_grad_()
        weight = math.fsum(example.weight for example in whole.examples)
        learnt = [parameter for parameter in task.parameters.values() if parameter.requires_grad]
        with torch.autocast(device.type, enabled=False):
            loss = task.loss(logits, batch) * (1 / weight if weight else 0.0)
            gradient, *of_parameters = torch.autograd.grad(loss, [logits, *learnt], materialize_grads=True)
        sizes = {micro.part: len(each) for micro, each in own if micro.scale}
        self._gradients = dict(zip(sizes, gradient[batch.tensor(whole.own)].split([*sizes.values()]), strict=False))
        self._per_example = loss.detach() / len(whole.examples)
        # Each example brings an equal share of the gradient of the kind's own parameters.
        self._shares = [(each, total / len(whole.examples)) for each, total in zip(learnt, of_parameters, strict=True)]

    def part(self, micro: MicroBatch, logits: Tensor) -> Tensor:
        """A number with the value of this micro-batch's share of the loss, and with the loss's gradient."""
        if not micro.scale:
            return logits.sum() * 0.0
        per_example = sum((_zero_with_gradient(each, share) for each, share in self._shares), self._per_example)
        return _zero_with_gradient(logits, self._gradients[micro.part]) + per_example * len(micro.ids)


def _zero_with_gradient(tensor: Tensor, gradient: Tensor) -> Tensor:
    return ((tensor - tensor.detach()) * gradient).sum()
