"""DeepSpeed's ZeRO stages, on GPUs or on CPU ranks. Every use of DeepSpeed's private parts is here."""

from __future__ import annotations

import copy
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DeepSpeedStrategy, Strategy
from torch import Tensor
from torch.nn.functional import pad
from torch.optim import Optimizer

from lockstep.distributed.allocator import explaining_out_of_memory, trimming_heap
from lockstep.distributed.lightning_internals import callbacks_of
from lockstep.distributed.reducer import Reducer
from lockstep.errors import InputError

if TYPE_CHECKING:
    from lockstep.datamodule import MultiTaskDataModule
    from lockstep.mixing import Step
    from lockstep.module import MultiTaskModule
    from lockstep.step.loss import StepLoss

BUCKET = 20_000_000  # numbers per message; DeepSpeed's default suits models a hundred times larger


def load_deepspeed(cuda: bool) -> None:
    if not cuda:
        os.environ["DS_ACCELERATOR"] = "cpu"
    try:
        import deepspeed
    except ImportError:
        raise InputError('strategy=deepspeed needs its extra: pip install ".[deepspeed]"') from None
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for three minutes


class ZeroReducer(Reducer):
    """DeepSpeed's engine adds up and clips the gradients. It communicates in every pass, so all ranks run as many."""

    def __init__(self, trainer: Trainer, module: MultiTaskModule) -> None:
        super().__init__(trainer, module)
        self.strategy: Any = trainer.strategy
        self.stage = getattr(self.strategy, "stage", 0)
        self.allows_extra_passes = self.stage < 3  # stage 3 also gathers the weights in each pass of the encoder
        self.gets_whole_weights = trainer.is_global_zero

    def problems(self, data: MultiTaskDataModule) -> Iterator[str]:
        if not isinstance(self.strategy, ZeroStrategy):
            yield "strategy: this one's checkpoints fit one layout only. Use lockstep.distributed.zero.ZeroStrategy."
        if self.module.settings.exact:
            yield "exact: DeepSpeed adds gradients in an order of its own. Use strategy=ddp."
        for name, task in self.module.network.tasks.items():
            if task.parameters and self.stage == 3:
                yield f"tasks.{name}.kind: it reads parameters of its own, which stage 3 cuts up. Set strategy.stage=2."
        if self.trainer.state.fn not in (None, "fit"):
            return
        for kind in (WeightAveraging, StochasticWeightAveraging):
            for callback in callbacks_of(self.trainer, kind):
                name = type(callback).__name__
                yield f"{name} cannot be used: it averages whole weights, which DeepSpeed cuts up. Use strategy=ddp."
        if self.stage and not self.module.optimization.is_elementwise():
            name = self.module.settings.optim.target
            yield f"optim._target_: {name} needs whole tensors, which ZeRO cuts up. Use strategy=ddp."

    def missing_passes(self, passes: int) -> int:
        return self.module.ranks.all_reduce_max(passes) - passes

    def accumulate(self, step: Step, loss_of: StepLoss) -> Tensor:
        """Run all micro-batches forwards, and all but the last backwards. Lightning does that with the result."""
        self.trainer.optimizers[0].zero_grad()
        micro_batches = list(step)
        micro_batches += [micro_batches[-1]._replace(scale=0.0)] * self.missing_passes(len(step))
        loss_of.look_ahead(micro_batches, hold_first=True)
        self.strategy.running = ([micro_batch.data for micro_batch in step], loss_of.max_tokens)
        earlier = []
        for number, micro_batch in enumerate(trimming_heap(micro_batches), 1):
            is_last = number == len(micro_batches)
            self.strategy.deepspeed_engine.set_gradient_accumulation_boundary(is_last)
            loss = loss_of(micro_batch) * self.trainer.world_size  # the engine takes the mean over ranks
            if not is_last:
                with torch.autocast(loss.device.type, enabled=False):
                    self.strategy.backward(loss, None)
                earlier.append(loss.detach())
        return loss + sum(earlier)  # the value of the whole step, with the gradient of the last micro-batch

    def clip(self, optimizer: Optimizer, limit: float, by_value: bool, task: str) -> None:
        """Set the next update's limit. The engine reads it at stage 0, and the optimizer at the others."""
        engine = self.strategy.deepspeed_engine
        engine._config.gradient_clipping = engine.optimizer.clip_grad = limit


class ZeroStrategy(DeepSpeedStrategy):
    """Lightning's DeepSpeed strategy, with two changes: it also runs on the CPU, and it writes ordinary checkpoints.

    A checkpoint is one file with whole tensors, which any strategy and any number of ranks can resume.

    Args:
        stage: The ZeRO stage, from 0 to 3.
        half: Whether the precision is 16 bits.
        options: Further arguments of `DeepSpeedStrategy`.
    """

    restore_checkpoint_after_setup = False  # the weights are loaded whole, before DeepSpeed partitions them
    lightning_restore_optimizer = True
    running: tuple[Any, ...] = ()  # the step's inputs and the token budget, since its last backward pass is Lightning's
    save_checkpoint = Strategy.save_checkpoint
    load_checkpoint = Strategy.load_checkpoint

    def __init__(self, stage: int = 2, half: bool = False, **options: Any) -> None:
        # Stage 0 hides its float32 copy of 16-bit weights. Stage 1 computes the same.
        self.stage = 1 if half and stage == 0 else stage
        zero = {"stage": self.stage, "reduce_bucket_size": BUCKET, "allgather_bucket_size": BUCKET}
        zero |= {"overlap_comm": False}
        if stage == 3:
            # The order of modules changes with the task, so there is nothing to prefetch by.
            zero |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
        config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "train_micro_batch_size_per_gpu": 1}
        super().__init__(config=config, logging_level=logging.ERROR, **options)
        self._groups: list[list[Any]] = []  # the optimizer's parameters, before ZeRO replaces them with flat tensors
        self._frozen: dict[int, Tensor] = {}  # whole copies, from before ZeRO cuts them up or rounds them to 16 bits

    def backward(self, *arguments: Any, **options: Any) -> Tensor:
        with explaining_out_of_memory(*self.running):
            return super().backward(*arguments, **options)

    @property
    def root_device(self) -> torch.device:
        device = super().root_device
        return torch.device(device.type, device.index or 0)

    def setup_environment(self) -> None:
        super(DeepSpeedStrategy, self).setup_environment()

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def setup(self, trainer: Trainer) -> None:
        assert self.lightning_module
        frozen = (weight for weight in self.lightning_module.parameters() if not weight.requires_grad)
        self._frozen = {id(weight): self._kept(weight) for weight in frozen} | self._frozen
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Since DeepSpeed handles gradient clipping")  # see `ZeroReducer.clip`
            super().setup(trainer)

    def _init_optimizers(self) -> Any:
        optimizer, scheduler = super()._init_optimizers()
        self._groups = [list(group["params"]) for group in optimizer.param_groups]
        return optimizer, scheduler

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """All ranks call it, and rank 0 gets the whole float32 weights."""
        from deepspeed.utils import safe_get_full_fp32_param

        assert self.lightning_module
        if not (self.stage and self.optimizers):
            return self.lightning_module.state_dict()
        whole = {id(weight): self._kept(safe_get_full_fp32_param(weight)) for weight in self._parameters()}
        whole |= self._frozen
        state = self.lightning_module.state_dict(keep_vars=True)
        return {name: whole.get(id(tensor), tensor) for name, tensor in state.items()}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        Strategy.load_model_state_dict(self, checkpoint, strict)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """The state that the plain optimizer would have. All ranks call it, and rank 0 gets the whole tensors."""
        from deepspeed.utils import safe_get_full_optimizer_state

        if not self.stage:
            return optimizer.state_dict()
        state: dict[int, dict[str, Any]] = {}
        plain, groups = self._relinked(), []
        for number, (group, parameters) in enumerate(zip(plain.param_groups, self._groups, strict=True)):
            flat = self._flat_tensors(number)[0]
            start = sum(map(len, self._groups[:number]))
            indices = list(range(start, start + len(parameters)))
            groups.append(group | {"params": indices})
            for index, parameter in zip(indices, parameters, strict=True):
                state[index] = {}
                for key, value in plain.state.get(flat, {}).items():
                    if torch.is_tensor(value) and value.shape == flat.shape:
                        state[index][key] = self._kept(safe_get_full_optimizer_state(parameter, key))
                    else:  # such as the count of steps
                        state[index][key] = copy.deepcopy(value)
        return {"state": {index: each for index, each in state.items() if each}, "param_groups": groups}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not self.stage:
            return Strategy.load_optimizer_state_dict(self, checkpoint)
        (saved,), plain, device = checkpoint["optimizer_states"], self._relinked(), self.root_device
        for number, (group, saved_group) in enumerate(zip(plain.param_groups, saved["param_groups"], strict=True)):
            group["lr"] = saved_group["lr"]
            state: dict[str, Any] = next(
                (saved["state"][index] for index in saved_group["params"] if index in saved["state"]), {}
            )
            for flat in self._flat_tensors(number) if state else ():
                plain.state[flat] = {key: _like(value, flat, group.get("fused")) for key, value in state.items()}
        self._relinked()
        assert self.lightning_module
        names = {id(weight): name for name, weight in self.lightning_module.named_parameters()}
        for index, parameter in enumerate(self._parameters()):
            self._scatter(parameter, checkpoint["state_dict"][names[id(parameter)]].to(device), None)
            for key, value in saved["state"].get(index, {}).items():
                if torch.is_tensor(value) and value.dim():
                    self._scatter(parameter, value.to(device), key)

    def _parameters(self) -> list[Any]:
        return [parameter for group in self._groups for parameter in group]

    def _kept(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True) if self.is_global_zero else torch.empty(0)

    def _flat_tensors(self, group: int) -> list[Tensor]:
        """This rank's float32 partitions of a parameter group. The plain optimizer keeps its state under them."""
        zero: Any = self.optimizers[0]
        if self.stage < 3:
            return [zero.single_partition_of_fp32_groups[group]]
        return [
            flat for i, flat in enumerate(zero.fp32_partitioned_groups_flat) if zero.sub_group_to_group_id[i] == group
        ]

    def _relinked(self) -> Any:
        """The plain optimizer. Stages 1 and 2 link parameters to its state too early, so this links them again."""
        zero: Any = self.optimizers[0]
        if self.stage < 3:
            zero._relink_hp_params_optimizer_state()
        return zero.optimizer

    def _scatter(self, parameter: Any, whole: Tensor, state_key: str | None) -> None:
        """Keep this rank's part of a weight, or of one of its optimizer's tensors."""
        if self.stage < 3:
            return parameter.set_full_hp_param(whole, state_key)
        # Stage 3's own setter fails on a size that the ranks do not divide.
        size, ranks = parameter.ds_tensor.numel(), dist.get_world_size()
        parts = pad(whole.flatten(), (0, size * ranks - whole.numel())).view(ranks, size)
        zero: Any = self.optimizers[0]
        zero.set_local_hp_param(parts[dist.get_rank()], parameter, state_key)


def _like(value: Any, flat: Tensor, fused: bool | None) -> Any:
    """A saved entry of an optimizer's state, for a flat partition: zeros to be filled in, or a copy of a scalar."""
    if not torch.is_tensor(value):
        return value
    return torch.zeros_like(flat) if value.dim() else value.to(flat.device if fused else "cpu", copy=True)
