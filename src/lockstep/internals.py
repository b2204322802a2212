"""Every use of the private parts of torch and `transformers`, and ways round their faults. Check it at an upgrade."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from transformers.utils import cached_file


def is_batch_norm(module: torch.nn.Module) -> bool:
    """The kinds of BatchNorm have no public base class."""
    return isinstance(module, _BatchNorm)


def flash_attention(*arguments: Any, **options: Any) -> torch.Tensor:
    """The operator behind `torch.nn.attention.varlen`. That wrapper has no dropout."""
    return torch.ops.aten._flash_attention_forward(*arguments, **options)[0]


def rows_at_once(indices: torch.Tensor) -> int:
    """How many of these `indices` one call of `embedding_dense_backward` may take.

    Up to 3,072, its CUDA kernel reads them in rounds of 1,024, and in torch 2.13 a warp may begin a round before the
    others have ended the last. That gives a wrong gradient now and then, also in deterministic mode
    (https://github.com/pytorch/pytorch/pull/187687). More indices take another kernel.
    """
    return 1024 if indices.device.type == "cuda" and indices.numel() <= 3072 else indices.numel()


class _Embedding(torch.nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        size, look_up = rows_at_once(input), super().forward
        if input.numel() <= size or not (torch.is_grad_enabled() and self.weight.requires_grad):
            return look_up(input)
        return torch.cat([look_up(part) for part in input.flatten().split(size)]).view(*input.shape, -1)


def avoid_embedding_race(model: torch.nn.Module) -> None:
    """Make each `nn.Embedding` in `model` keep to `rows_at_once`."""
    for module in model.modules():
        if type(module) is torch.nn.Embedding:
            module.__class__ = _Embedding


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The public way to oneDNN converts the tensors to a layout of its own, which costs what it gains."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def processor_name() -> str:
    """Empty with a version of torch that cannot tell."""
    return str(torch.cpu.get_capabilities().get("cpu_name", "")) if hasattr(torch.cpu, "get_capabilities") else ""


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """In a few launches for all."""
    torch._foreach_copy_(list(targets), list(sources))


def add_each(targets: Sequence[torch.Tensor], terms: Sequence[torch.Tensor]) -> None:
    """In one launch for all."""
    torch._foreach_add_(list(targets), list(terms))


def has_output_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook is to see the module's output or its gradient."""
    return bool(module._forward_hooks or module._backward_hooks)


def allow_compiled_shapes(count: int) -> None:
    torch._dynamo.config.recompile_limit = count


def set_default_nccl_timeout(timeout: timedelta) -> None:
    """For a process group that is made without one, as DeepSpeed's copy of the world is."""
    dist.distributed_c10d.default_pg_nccl_timeout = timeout


def attention_of(config: Any) -> str:
    """The name of the function in `AttentionInterface` that a model with this config calls."""
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def forget_hub_kernels(config: Any) -> None:
    """A config may name a hub repository as its kernel, and `transformers` would run that code."""
    for key in ("_attn_implementation", "_experts_implementation"):
        if "/" in str(getattr(config, key, None)):
            setattr(config, key, None)


def optional_file(model: str, file: str) -> str | None:
    """The path of a file of a hub model or a folder, or None if it has none or the hub cannot be reached."""
    return cached_file(
        model, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
