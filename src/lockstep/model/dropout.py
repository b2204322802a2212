"""Makes a model's dropout calls use the keyed masks of `masks.py`. Any other dropout uses torch's global generator."""

import copy
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lockstep.model.masks import LEVELS, Masks


class _Current(threading.local):
    """The forward pass that this thread is running. Compiled code can read this, but not a `ContextVar`."""

    def __init__(self) -> None:
        self.masks: Masks | None = None
        self.functions = False


current = _Current()


class KeyedDropout(AbstractContextManager[None]):
    """Within this context, this thread's `Dropout` modules and packed attention use keyed masks.

    Args:
        masks: Where the masks start each time the context is entered. None leaves dropout unkeyed.
        functions: Also key calls of `F.dropout` and `F.scaled_dot_product_attention`. That slows every torch call
            by some microseconds, so the packed encoder does without.
    """

    def __init__(self, masks: Masks | None, functions: bool = True) -> None:
        self.masks, self.functions = copy.copy(masks), functions and masks is not None

    def __enter__(self) -> None:
        self.outer, self.modes = (current.masks, current.functions), ExitStack()
        current.masks, current.functions = copy.copy(self.masks), self.functions
        if self.functions:
            self.modes.enter_context(_KeyedFunctions())

    def __exit__(self, *_: object) -> None:
        self.modes.close()
        current.masks, current.functions = self.outer


def checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """The `context_fn` of gradient checkpointing: a layer's recomputation, in any thread, gets the same masks."""
    return nullcontext(), KeyedDropout(current.masks, current.functions)


class Dropout(nn.Dropout):
    """`nn.Dropout` with keyed masks inside `KeyedDropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return _dropout(input, self.p, self.training)


def replace_dropout(model: nn.Module) -> None:
    """Swap each `nn.Dropout` in `model` for a `Dropout`."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, Dropout(module.p))


class _KeyedFunctions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and p):
        return input
    output = None if current.masks is None else current.masks.drop(input, p)
    if output is None:
        output = dropout(input, p) if _draws_fast(input) else torch.dropout(input, p, True)
    return input.copy_(output) if inplace else output


def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if not dropout_p:
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if is_causal:
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if options.get("enable_gqa"):
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    return _dropout(attention_weights(query, key, attn_mask, options.get("scale")), dropout_p) @ value


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _scaled_dot_product_attention,
}


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """The weights that `F.scaled_dot_product_attention` computes from these arguments, before its dropout.

    Its fused kernels draw their own masks, so attention with keyed dropout cannot use them.
    """
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.transpose(-2, -1)
    if mask is not None and mask.dtype == torch.bool:
        # A finite value, because under a sliding window a padding token may see no key at all.
        mask = torch.zeros_like(mask, dtype=scores.dtype).masked_fill_(~mask, torch.finfo(scores.dtype).min / 2)
    return (scores if mask is None else scores + mask).softmax(-1)


def dropout(values: Tensor, p: float) -> Tensor:
    """Unkeyed dropout for the CPU: zero a share `p` of `values`, and scale the rest up.

    It is faster than torch's, as it cuts each 64-bit draw into four. So `p` is rounded to a multiple of 1 / 65,536.
    """
    dropped = min(round(p * LEVELS), LEVELS - 1)
    if not dropped:
        return values
    draws = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16)[: values.numel()].view(values.shape) >= dropped - LEVELS // 2
    return values * kept.to(values.dtype).mul_(LEVELS / (LEVELS - dropped))


def _draws_fast(values: Tensor) -> bool:
    """In 16 bits `dropout` would round its scale too coarsely, and compiled code has its own kernel."""
    return values.is_cpu and values.element_size() >= 4 and not torch.compiler.is_compiling()
