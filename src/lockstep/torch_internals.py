"""Every use of torch's private parts."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm


def is_batch_norm(module: torch.nn.Module) -> bool:
    """The kinds of BatchNorm have no public base class."""
    return isinstance(module, _BatchNorm)


def flash_attention(*arguments: Any, **options: Any) -> torch.Tensor:
    """The operator behind `torch.nn.attention.varlen`. That wrapper has no dropout."""
    return torch.ops.aten._flash_attention_forward(*arguments, **options)[0]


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
