"""The backward passes of one optimizer step, inside Lightning's `training_step`."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lockstep.distributed import exact
from lockstep.distributed.allocator import trimming_heap
from lockstep.distributed.zero import ZeroStrategy

Loss = Callable[[], Tensor]  # runs one micro-batch forwards, and returns its part of the global batch's loss


def zero_gradients(trainer: Trainer, keep: bool) -> None:
    """Start a step. `keep` gives each gradient lasting memory, since CUDA graphs reuse theirs in the next pass."""
    if not keep or isinstance(trainer.strategy, ZeroStrategy):
        return trainer.optimizers[0].zero_grad()
    for parameter in trainer.lightning_module.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()


def accumulate(trainer: Trainer, losses: Sequence[Loss]) -> Tensor:
    """Run all micro-batches but the last backwards, and return the loss for Lightning to run backwards.

    DDP reduces only after `training_step` has returned, so the ranks exchange their gradients once.
    """
    strategy, earlier = trainer.strategy, []
    for index, compute in enumerate(trimming_heap(losses)):
        last = index == len(losses) - 1
        if isinstance(strategy, ZeroStrategy):
            strategy.deepspeed_engine.set_gradient_accumulation_boundary(last)
        loss = compute() * trainer.world_size  # the strategy takes the mean over ranks
        if not last:
            with torch.autocast(loss.device.type, enabled=False):
                strategy.backward(loss, None)
            earlier.append(loss.detach())
    return loss + sum(earlier)


def accumulate_exactly(trainer: Trainer, own_pieces: Sequence[Sequence[Loss]], pieces: int, threads: int) -> None:
    """Set the gradients with `exact.set_gradients`, in place of DDP's all-reduce."""
    if isinstance(trainer.model, DistributedDataParallel):
        trainer.model.require_backward_grad_sync = False
    parameters = [parameter for parameter in trainer.lightning_module.parameters() if parameter.requires_grad]

    def gradient_of(losses: Sequence[Loss]) -> exact.Gradients:
        with trainer.precision_plugin.train_step_context():  # autocast is per thread
            return exact.gradient_of(losses, parameters)

    computations = [partial(gradient_of, losses) for losses in own_pieces]
    exact.set_gradients(parameters, computations, pieces, trainer.world_size, threads)
