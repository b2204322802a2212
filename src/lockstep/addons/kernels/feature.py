"""The fused kernels under a `Trainer`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from lightning.pytorch.strategies import DeepSpeedStrategy

from lockstep.addons.kernels.choosing import DTYPES, attach, choose_kernels, keyed
from lockstep.datamodule import MultiTaskDataModule
from lockstep.distributed.reducer import Reducer
from lockstep.feature import Feature
from lockstep.mixing.steps import Split, load_steps
from lockstep.model.encoder import Encoder
from lockstep.module import MultiTaskModule
from lockstep.registry import import_path
from lockstep.settings import ADAMW
from lockstep.tasks.batch import Batch, forward_passes

if TYPE_CHECKING:
    from lockstep.addons.kernels.passes import FusedPasses

TRIAL_TOKENS = 1024


class FusedKernels(Feature):
    """For `model.kernels=auto` and `fused`."""

    def __init__(self) -> None:
        self._passes: list[FusedPasses] = []  # the module's own encoder's come first

    def choose_kernels(self, module: MultiTaskModule, encoder: Encoder) -> None:
        if encoder is not module.network.encoder:
            if self._passes:  # a model that this one is compared with has to round in the same way
                self._passes.append(attach(encoder, self._passes[0].dtype))
            return
        training = module.trainer.state.fn == "fit"
        passes = choose_kernels(
            encoder,
            module.settings.model,
            module.trainer.precision,
            module.ranks,
            trial_batch=lambda: _first_rows(module.data),
            training=training,
            obstacle=next(_trainer_obstacles(module, training), None),
            max_tokens=module.settings.data.max_tokens,
        )
        self._passes = [passes] if passes else []

    def reducer(self, module: MultiTaskModule) -> Reducer | None:
        if not (self._passes and module.trainer.state.fn == "fit"):
            return None
        from lockstep.addons.kernels.reducer import ExactFusedReducer, FusedReducer
        from lockstep.addons.kernels.stack import pack_ahead

        encoder = module.network.encoder
        module.data.prepare_for_encoder = partial(pack_ahead, encoder.pretrained, encoder.uses_types)
        kind = ExactFusedReducer if module.settings.exact else FusedReducer
        return kind(module.trainer, module, self._passes[0])

    def teardown(self) -> None:
        for passes in self._passes:
            passes.close()
        self._passes = []


def _trainer_obstacles(module: MultiTaskModule, training: bool) -> Iterator[str]:
    if isinstance(module.trainer.strategy, DeepSpeedStrategy):
        yield "they do not cover strategy=deepspeed"
    if not training or module.trainer.precision not in DTYPES:
        return
    optimizer, optim = import_path(module.optimization.optimizer), module.settings.optim
    if optimizer not in (ADAMW, import_path(torch.optim.AdamW)):
        yield f"they do not cover optim._target_={optimizer}"
    for key in optim.arguments.keys() - {"betas", "eps"}:
        yield f"they do not cover optim.{key}"
    if any(parameter.dtype != torch.float32 for parameter in module.network.heads.parameters()):
        yield "they do not cover weights other than float32"
    if optim.fused is False:
        yield "they do not cover optim.fused=false"
    if type(module).configure_optimizers is not MultiTaskModule.configure_optimizers:
        yield f"they do not cover {type(module).__name__}.configure_optimizers"


def _first_rows(data: MultiTaskDataModule) -> Batch:
    """The first rows of the plan's first step, which are the same on every rank."""
    (step,) = load_steps(data.training_feeds, [(0, data.plan()[0])], Split(micro_batch_cost=TRIAL_TOKENS))
    return keyed(forward_passes(next(iter(step)).data, TRIAL_TOKENS)[0].examples)
