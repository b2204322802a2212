"""The template's reducers, for gradients that the fused kernels add to the optimizer's flat buffer."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.utils import deterministic

from lockstep.addons.kernels.adamw import AdamW
from lockstep.addons.kernels.passes import FusedPasses
from lockstep.distributed.exact import ExactReducer, sum_over_pieces
from lockstep.distributed.reducer import AfterStage, Reducer

if TYPE_CHECKING:
    from lockstep.mixing import MicroBatch, Step
    from lockstep.module import MultiTaskModule
    from lockstep.step.loss import StepLoss


class FusedReducer(Reducer):
    """Autograd runs backwards through the heads, and `passes` through the encoder."""

    def __init__(self, trainer: Trainer, module: MultiTaskModule, passes: FusedPasses) -> None:
        super().__init__(trainer, module)
        self.passes = passes

    def build_optimizer(self) -> Optimizer:
        optimization = copy.copy(self.module.optimization)
        optimization.optimizer = AdamW
        optimizer = optimization.build(self.module.network, self.module.features)
        assert isinstance(optimizer, AdamW)
        self.optimizer, self.flat = optimizer, optimizer.flat
        return optimizer

    def accumulate(self, step: Step, loss_of: StepLoss) -> Tensor:
        with self._step():
            return super().accumulate(step, loss_of)

    def zero_gradients(self) -> None:
        self.optimizer.zero_grad()

    def backward(self, loss: Tensor, after_stage: AfterStage) -> None:
        loss.backward()  # through the heads, and to any weight that a feature's loss reads
        self.passes.backward(after_stage)

    def clip(self, optimizer: Optimizer, limit: float, by_value: bool, task: str) -> None:
        """The optimizer's kernel clips the norm as it reads the gradients. The idle heads' are zero already."""
        self.optimizer.max_norm = 0.0 if by_value else limit
        if limit and by_value:
            self.flat.attach()
            self.flat.gradients.clamp_(-limit, limit)

    @contextmanager
    def _step(self) -> Iterator[None]:
        self.passes.begin_step(self.flat)
        try:
            yield
        finally:
            self.passes.end_step()

    @cached_property
    def messages(self) -> list[list[Tensor]]:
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
        self.zero_gradients()
        gradients, losses = self.flat.gradients, []

        def gradient(piece: list[MicroBatch]) -> list[Tensor]:
            gradients.zero_()
            losses.extend(self.add_gradients(piece, loss_of))
            return [gradients]

        with self._step():
            loss_of.look_ahead(list(step), hold_first=False)
            own_pieces = [partial(gradient, piece) for piece in step.pieces]
            (total,) = sum_over_pieces([gradients], own_pieces, self.pieces, self.trainer.world_size)
        gradients.copy_(total)
        return self.for_lightning(losses)
