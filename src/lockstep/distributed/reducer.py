"""A reducer adds up a step's gradients over micro-batches and ranks, and clips them. The module never asks which."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lockstep.distributed import lightning_internals
from lockstep.distributed.allocator import trimming_heap

if TYPE_CHECKING:
    from lockstep.datamodule import MultiTaskDataModule
    from lockstep.mixing import Step
    from lockstep.module import MultiTaskModule
    from lockstep.step.loss import StepLoss

log = logging.getLogger(__name__)


def reducer_for(trainer: Trainer, module: MultiTaskModule) -> Reducer:
    """The first of these that applies, or else the base class."""
    applies = {
        "lockstep.distributed.zero:ZeroReducer": isinstance(trainer.strategy, DeepSpeedStrategy),
        "lockstep.distributed.exact:ExactReducer": module.settings.exact,
    }
    for path in applies:
        if applies[path]:
            return pkgutil.resolve_name(path)(trainer, module)
    return Reducer(trainer, module)


class Reducer:
    """For one process, and for DDP, which exchanges the gradients once, in the last backward pass of a step.

    Attributes:
        allows_extra_passes: Whether a rank may run the encoder more often than the others do.
        gets_whole_weights: Whether the strategy's state dict holds the weights on this rank.
    """

    allows_extra_passes = True
    gets_whole_weights = True

    def __init__(self, trainer: Trainer, module: MultiTaskModule) -> None:
        self.trainer, self.module = trainer, module

    def missing_parts(self, passes: int) -> int:
        """As `missing_passes`, for the passes that one micro-batch of a long example takes in training."""
        return 0 if self.allows_extra_passes else self.missing_passes(passes)

    def problems(self, data: MultiTaskDataModule) -> Iterator[str]:
        """A message for each setting or callback that this reducer cannot work with."""
        return iter(())

    def setup(self, training: bool) -> None:
        """The network is on its device, and the strategy has not wrapped it yet."""
        lightning_internals.find_unused_parameters(self.trainer)
        lightning_internals.allow_ddps_side_stream()
        if training:
            self.check_dropout()

    def check_dropout(self) -> None:
        if gap := self.module.network.encoder.keyed_dropout_gap():
            log.warning(f"dropout masks depend on the layout here: {gap}")

    def teardown(self) -> None:
        """Undo what `setup` did to the process."""

    def build_optimizer(self) -> Optimizer:
        module = self.module
        fused = module.optimization.is_fused(module.device, self.trainer.precision)
        return module.optimization.build(module.network, module.features, fused)

    def missing_passes(self, passes: int) -> int:
        """How many dummy passes a rank must add to its own `passes`. All ranks call it."""
        return 0

    def accumulate(self, step: Step, loss_of: StepLoss) -> Tensor:
        """Run all micro-batches forwards, and all but the last backwards. Lightning does that with the result.

        This runs inside DDP's `forward`, and DDP arms its exchange only when that returns. So the earlier backward
        passes stay on this rank with no need for `no_sync`.
        """
        self.zero_gradients()
        micro_batches = list(step)
        dummy = micro_batches[-1]._replace(scale=0.0)
        micro_batches += [dummy] * self.missing_passes(len(step))
        loss_of.look_ahead(micro_batches, hold_first=True)  # only a loss over the whole batch needs this
        earlier = []
        for number, micro_batch in enumerate(trimming_heap(micro_batches), 1):
            is_last = number == len(micro_batches)
            self.before_micro_batch(is_last)
            loss = loss_of(micro_batch) * self.trainer.world_size  # the strategy takes the mean over ranks
            if not is_last:
                with torch.autocast(loss.device.type, enabled=False):
                    self.trainer.strategy.backward(loss, None)
                earlier.append(loss.detach())
        return loss + sum(earlier)  # the value of the whole step, with the gradient of the last micro-batch

    def before_micro_batch(self, is_last: bool) -> None:
        """For a strategy that has to be told when to exchange."""

    def leave_out_ddp(self) -> None:
        """For a reducer that exchanges the gradients itself. Call it in each step."""
        if isinstance(self.trainer.model, DistributedDataParallel):
            self.trainer.model.require_backward_grad_sync = False

    def zero_gradients(self) -> None:
        if not self.module.network.encoder.graphed:
            return self.trainer.optimizers[0].zero_grad()
        # CUDA graphs reuse their gradients' memory in the next pass, so each weight needs a gradient of its own.
        for parameter in self.module.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()

    def clip(self, optimizer: Optimizer, limit: float, by_value: bool, task: str) -> None:
        """Make the summed gradients of a step of `task` ready for the optimizer. A `limit` of 0 is none."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if limit and by_value:
            nn.utils.clip_grad_value_(parameters, limit)
        elif limit:
            nn.utils.clip_grad_norm_(parameters, limit)
        # The heads that sat out get a zero gradient rather than none, because DeepSpeed can do nothing else.
        for parameter in self.module.network.idle_parameters(task):
            if parameter.grad is None and parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
