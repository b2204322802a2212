"""DeepSpeed's ZeRO stages, on GPUs or on CPU ranks. Every use of DeepSpeed's private parts is here."""

import logging
import os
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor
from torch.nn.functional import pad

from lockstep.distributed.state import MOMENTS, TrainingState
from lockstep.errors import InputError

BUCKET = 20_000_000  # numbers per message; DeepSpeed's default suits models a hundred times larger


def load_deepspeed(cuda: bool) -> None:
    if not cuda:
        os.environ["DS_ACCELERATOR"] = "cpu"
    try:
        import deepspeed
    except ImportError:
        raise InputError('strategy=deepspeed needs its extra: pip install ".[deepspeed]"') from None
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for three minutes


class ZeroStrategy(DeepSpeedStrategy):
    """Lightning's strategy without its demand for CUDA, on a process group that already exists."""

    def __init__(self, stage: int, half: bool, **options: Any) -> None:
        stage = max(stage, half)  # stage 0 hides its float32 copy of 16-bit weights; stage 1 computes the same
        zero = {"stage": stage, "reduce_bucket_size": BUCKET, "allgather_bucket_size": BUCKET, "overlap_comm": False}
        if stage == 3:
            # The order of modules changes with the task, so there is nothing to prefetch by.
            zero |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
        config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "train_micro_batch_size_per_gpu": 1}
        super().__init__(config=config, logging_level=logging.ERROR, **options)

    @property
    def root_device(self) -> torch.device:
        device = super().root_device
        return torch.device(device.type, device.index or 0)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Lightning has divided the loss by the number of micro-batches, and DeepSpeed would do so again."""
        return super().backward(closure_loss, *args, scale_wrt_gas=False, **kwargs)

    def clip_at(self, norm: float) -> None:
        """Set the next update's limit. The engine reads it at stage 0, and the optimizer at the others."""
        engine: Any = self.deepspeed_engine
        engine._config.gradient_clipping = engine.optimizer.clip_grad = norm

    def setup_environment(self) -> None:
        super(DeepSpeedStrategy, self).setup_environment()

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self._init_deepspeed_distributed()


class ZeroState(TrainingState):
    """Gathers the ranks' float32 partitions into whole tensors, and deals them out again."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.adam = self.optimizer.optimizer
        self.stage_3 = hasattr(self.optimizer, "fp32_partitioned_groups_flat")

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True) if self.first else torch.empty(0)

    def weights(self) -> dict[str, Tensor]:
        from deepspeed.utils import safe_get_full_fp32_param

        return {name: self._whole(safe_get_full_fp32_param(weight)) for name, weight in self.parameters.items()}

    def moments(self) -> dict[str, dict[str, Tensor]]:
        from deepspeed.utils import safe_get_full_optimizer_state

        if not self.adam.state:  # fp16 has skipped every step so far
            return {}
        self._link_moments()
        step = {"step": next(iter(self.adam.state.values()))["step"].cpu()}
        return {
            name: step | {key: self._whole(safe_get_full_optimizer_state(weight, key)) for key in MOMENTS}
            for name, weight in self.parameters.items()
        }

    def restore(self, weights: dict[str, Tensor], moments: dict[str, dict[str, Tensor]]) -> None:
        device = next(iter(self.parameters.values())).device
        step = max((state["step"] for state in moments.values()), default=torch.zeros(()))
        groups = self.adam.param_groups
        for flat in self.optimizer.fp32_partitioned_groups_flat if self.stage_3 else (g["params"][0] for g in groups):
            zeros = {key: torch.zeros_like(flat) for key in MOMENTS}
            self.adam.state[flat] = zeros | {"step": step.to(device if groups[0]["fused"] else "cpu", copy=True)}
        self._link_moments()
        for name, parameter in self.parameters.items():
            self._deal(parameter, weights[name].to(device), None)
            for key in MOMENTS if name in moments else ():
                self._deal(parameter, moments[name][key].to(device), key)

    def _link_moments(self) -> None:
        """Stages 1 and 2 link parameters to their moments when only the first group has any."""
        if not self.stage_3:
            self.optimizer._relink_hp_params_optimizer_state()

    def _deal(self, parameter: Any, whole: Tensor, moment: str | None) -> None:
        if not self.stage_3:
            return parameter.set_full_hp_param(whole, moment)
        # Stage 3's own setter fails on a size that the ranks do not divide.
        size, ranks = parameter.ds_tensor.numel(), dist.get_world_size()
        parts = pad(whole.flatten(), (0, size * ranks - whole.numel())).view(ranks, size)
        self.optimizer.set_local_hp_param(parts[dist.get_rank()], parameter, moment)


def zero_state(network: torch.nn.Module, optimizer: Any, first: bool) -> TrainingState:
    """Stage 0 in float32 partitions nothing, and keeps the plain optimizer."""
    return (ZeroState if hasattr(optimizer, "optimizer") else TrainingState)(network, optimizer, first)
