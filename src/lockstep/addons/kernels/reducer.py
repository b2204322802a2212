"""A step's gradients, added up in one flat buffer over micro-batches and ranks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.utils import deterministic

from lockstep.addons.kernels.adamw import AdamW
from lockstep.addons.kernels.passes import FusedPasses
from lockstep.distributed.exact import ExactReducer, sum_over_pieces
from lockstep.distributed.reducer import Reducer

if TYPE_CHECKING:
    from lockstep.mixing import MicroBatch, Step
    from lockstep.module import MultiTaskModule
    from lockstep.step.loss import StepLoss


class FusedReducer(Reducer):
    """The ranks exchange the upper layers' gradients while the lower layers still run backwards."""

    def __init__(self, trainer: Trainer, module: MultiTaskModule, passes: FusedPasses) -> None:
        super().__init__(trainer, module)
        self.passes = passes

    def build_optimizer(self) -> Optimizer:
        if self.module.device.type == "cuda":  # DDP may still write, on its own stream, to weights that now move
            torch.cuda.synchronize()
        optimization = copy.copy(self.module.optimization)
        optimization.optimizer = AdamW
        optimizer = optimization.build(self.module.network, self.module.features)
        assert isinstance(optimizer, AdamW)
        self.optimizer, self.flat = optimizer, optimizer.flat
        return optimizer

    def accumulate(self, step: Step, loss_of: StepLoss) -> Tensor:
        exchanges: dict[int, list[dist.Work]] = {}

        def exchange(part: int) -> None:
            if self.trainer.world_size > 1 and part not in exchanges:
                exchanges[part] = [dist.all_reduce(each, async_op=True) for each in self._parts[part]]

        with self._step():
            loss_of.look_ahead(list(step), hold_first=True)
            loss = self._add_gradients(list(step), loss_of, after_stage=exchange)
        for part in range(len(self._parts)):  # every rank sends the same parts in the same order
            exchange(part)
        for works in exchanges.values():
            for work in works:
                work.wait()
        return self._for_lightning(loss)

    def clip(self, optimizer: Optimizer, limit: float, by_value: bool, task: str) -> None:
        """The optimizer's kernel clips the norm as it reads the gradients. The idle heads' are zero already."""
        self.optimizer.max_norm = 0.0 if by_value else limit
        if limit and by_value:
            self.flat.attach()
            self.flat.gradients.clamp_(-limit, limit)

    @contextmanager
    def _step(self) -> Iterator[None]:
        self.leave_out_ddp()
        self.optimizer.zero_grad()
        self.passes.begin_step(self.flat)
        try:
            yield
        finally:
            self.passes.end_step()

    def _add_gradients(
        self, micro_batches: Sequence[MicroBatch], loss_of: StepLoss, after_stage: Callable[[int], None] | None = None
    ) -> Tensor:
        """Run each micro-batch forwards and backwards, and return their loss. `after_stage` is for the last."""
        losses = []
        for micro_batch in micro_batches:
            loss = loss_of(micro_batch)
            with torch.autocast(loss.device.type, enabled=False):
                loss.backward()  # through the heads, and to any weight that a feature's loss reads
            self.passes.backward(after_stage if micro_batch is micro_batches[-1] else None)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _for_lightning(self, loss: Tensor) -> Tensor:
        """The gradients are set, so Lightning's own backward pass is given nothing to do."""
        return (loss * self.trainer.world_size).requires_grad_()

    @cached_property
    def _parts(self) -> list[list[Tensor]]:
        """The flat gradient in parts: the matrices of each stage of the backward pass, and then all the rest."""
        parts = [
            [weight for layer in stage for linear in layer.linears for weight in linear.weights]
            for stage in self.passes.stack.stages
        ]
        staged = {weight for part in parts for weight in part}
        parts.append([parameter for parameter in self.flat.parameters if parameter not in staged])
        return [[self.flat.gradients[span] for span in self.flat.spans(part)] for part in parts]


class ExactFusedReducer(FusedReducer, ExactReducer):
    """For `exact=N`. Each piece's gradient starts from zero, and the pieces are added in their order."""

    def setup(self, training: bool) -> None:
        super().setup(training)
        # With deterministic kernels, torch would fill each new tensor, though the kernels write all of it.
        fills = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
        self._pinned.callback(setattr, deterministic, "fill_uninitialized_memory", fills)
        deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def accumulate(self, step: Step, loss_of: StepLoss) -> Tensor:
        gradients, losses = self.flat.gradients, []

        def gradient(piece: list[MicroBatch]) -> list[Tensor]:
            gradients.zero_()
            losses.append(self._add_gradients(piece, loss_of))
            return [gradients]

        with self._step():
            loss_of.look_ahead(list(step), hold_first=False)
            own_pieces = [partial(gradient, piece) for piece in step.pieces]
            (total,) = sum_over_pieces([gradients], own_pieces, self.pieces, self.trainer.world_size)
        gradients.copy_(total)
        return self._for_lightning(torch.stack(losses).sum())
