"""Dropout masks that depend on the example, and not on the batch that it is in.

One long mask is drawn once. Each token has a small random generator of its own, seeded by its example's key, its
window's index and its place in the window. Each dropout call advances all these generators by one step, and gives a
token the slice of the long mask that starts at its number. That costs one copy of the mask, on any device, and
nothing waits for the device.

`KeyedDropout` makes a model's dropout calls use these masks. Any other dropout uses torch's global generator.
"""

import copy
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lockstep.seeds import generator_for, seed_for
from lockstep.tasks.batch import Batch

LEVELS = 2**16  # `p` is rounded to a multiple of 1 / LEVELS
OFFSET_BITS = 22
OFFSETS = 2**OFFSET_BITS  # the places in the long mask where a slice can start
WIDEST = 2**18  # the longest slice
MULTIPLIER = 0xF1357AEA2E62A9C5 - 2**64  # for a 64-bit multiplicative generator (Steele and Vigna, 2022), as an int64


def token_seeds(batch: Batch, scope: str) -> np.ndarray:
    """An odd int64 for each token in `batch.ids`.

    Args:
        batch: An example with no key, such as one built by hand, draws a key from torch's global generator.
        scope: Names the encoder or a head, so that each has other seeds.
    """
    keys, counts = batch.keys.copy(), np.array(batch.windows_per_example)
    for example in np.flatnonzero(keys == 0):
        keys[example] = int(torch.randint(2**62, ()))
    windows = _places(counts) + np.repeat(batch.first_windows, counts)
    window_seeds = _hash(np.repeat(keys ^ np.uint64(seed_for("dropout", scope)), counts), windows)
    return _hash(np.repeat(window_seeds, batch.lengths), _places(batch.lengths)).view(np.int64) | 1


def _places(lengths: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _hash(seeds: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """The `counters`-th numbers of the SplitMix64 generators with these seeds."""
    bits = seeds + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def offsets_of(states: Tensor) -> Tensor:
    """Where in the long mask the slices of generators in these states start."""
    return (states >> (64 - OFFSET_BITS)) & (OFFSETS - 1)


class Masks:
    """The generators of one forward pass.

    Args:
        states: A seed per row of the values that dropout will see: [windows, places] in the padded encoder,
            [1, tokens] in the packed one, and [rows] in a head.
    """

    def __init__(self, states: Tensor) -> None:
        self.states = states  # replaced and never changed in place, so a shallow copy can replay the masks

    def next_offsets(self) -> Tensor:
        """Advance the generators, and return where each row's slice starts."""
        self.states = self.states * MULTIPLIER
        return offsets_of(self.states)

    def drop(self, values: Tensor, p: float) -> Tensor | None:
        """Apply dropout to hidden states or attention weights. Returns None if they have no row per generator."""
        rows = self.states.shape
        if len(rows) == 2 and values.dim() == 4:
            fits = (values.shape[0], *values.shape[2:]) == (*rows, rows[1])
            return drop_attention(values, self.next_offsets(), p) if fits else None
        if values.shape[: len(rows)] != rows or values.shape[len(rows) :].numel() > WIDEST:
            return None
        return drop_rows(values, self.next_offsets(), p)


class RowMasks(Masks):
    """For a head, whose rows are the tokens at these `places` of a batch. Without dropout it never needs the seeds."""

    def __init__(self, batch: Batch, scope: str, places: np.ndarray) -> None:
        self._seeds = lambda: batch.tensor(token_seeds(batch, scope)[places])

    @cached_property
    def states(self) -> Tensor:  # type: ignore[override]
        return self._seeds()


class XLNetMasks(Masks):
    """XLNet's hidden states are [places, windows, size], and it also drops its embeddings of relative positions."""

    def drop(self, values: Tensor, p: float) -> Tensor | None:
        if values.dim() == 4:
            return super().drop(values, p)
        offsets = self.next_offsets().T
        if len(values) == 2 * len(offsets):
            # The rows are for the distances n, n - 1, …, 1 - n. The first is never read. ±d uses token d's generator.
            offsets = torch.cat([offsets[:1], offsets.flip(0), self.next_offsets().T[1:]])
        return drop_rows(values, offsets, p)


def drop_attention(weights: Tensor, offsets: Tensor, p: float) -> Tensor:
    """Dropout for `weights` [windows, heads, queries, keys], given `offsets` [windows, queries].

    The heads' slices are spread evenly over the long mask, so they do not overlap.
    """
    heads = weights.shape[1]
    spacing = OFFSETS // heads
    shifts = torch.arange(0, heads * spacing, spacing, device=offsets.device)
    return drop_rows(weights, (offsets[:, None] + shifts[:, None]) & (OFFSETS - 1), p)


def drop_rows(values: Tensor, offsets: Tensor, p: float) -> Tensor:
    """Dropout with a slice of the long mask per row. `offsets` has the shape of the first dimensions of `values`."""
    scale = boost(p)
    slices = long_mask(p, values.device).unfold(0, values.shape[offsets.dim() :].numel(), 1)
    kept = slices.index_select(0, offsets.flatten()).view(values.shape)
    if values.is_cpu and values.dtype.itemsize >= 4:
        return values * kept.to(values.dtype).mul_(scale)  # the CPU is slow to multiply mixed types
    # A 16-bit mask would round the scale by up to 0.4%, while a Python number is applied in float32.
    return values * kept * scale


def boost(p: float) -> float:
    """What dropout multiplies the values that it keeps by."""
    return LEVELS / max(LEVELS - round(p * LEVELS), 1)


def long_mask(p: float, device: torch.device) -> Tensor:
    return _constant_long_mask(round(p * LEVELS), device)


@torch.compiler.assume_constant_result  # or the compiler would trace the drawing, as it ignores `lru_cache`
def _constant_long_mask(dropped: int, device: torch.device) -> Tensor:
    return _long_mask(dropped, device)


@lru_cache(maxsize=32)
def _long_mask(dropped: int, device: torch.device) -> Tensor:
    """4 MB of bytes, 1 where a value is kept. It is the same in every run, as the examples' keys hold the seed."""
    kept = generator_for("dropout mask").integers(LEVELS, size=OFFSETS + WIDEST, dtype=np.uint16) >= dropped
    return torch.from_numpy(kept.view(np.uint8)).to(device, non_blocking=True)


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
