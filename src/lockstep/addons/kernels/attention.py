"""Attention over a pack, and its gradient, with keyed dropout. The attention weights are never stored.

`qkv` is [tokens, 3 * hidden]: each token's query, key and value. A token sees those from its `start` up to its `end`.
In the kernels, `SIZE` is a head's size and `WIDTH` the power of two that holds it. A program takes `TILE` tokens,
and goes through those that they see `STEP` at a time. Scores are in base 2.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.addons.kernels.launching import OPTIONS, Drop, Tiles
from lockstep.model.dropout import OFFSETS

LOG2E = tl.constexpr(1.4426950408889634)
MASK_OFFSETS = tl.constexpr(OFFSETS)


@triton.jit
def _kept(
    mask: tl.tensor, offsets: tl.tensor, queries: tl.tensor, places: tl.tensor, seen: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """Whether dropout keeps the weight that each query gives to a place in its sequence, as in `drop_attention`."""
    first = (tl.load(offsets + queries) + tl.program_id(1) * (MASK_OFFSETS // HEADS)) & (MASK_OFFSETS - 1)
    return tl.load(mask + first + places, seen, 0) != 0


@triton.jit
def attend(
    qkv: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    mask: tl.tensor,
    offsets: tl.tensor,
    boost: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A tile of one head's queries, against the keys that any of them sees, with a running softmax.

    `log_sums` [heads, tokens] gets the logarithm of each softmax's denominator, for the gradient.
    """
    HIDDEN: tl.constexpr = HEADS * SIZE
    SCALE: tl.constexpr = SIZE**-0.5
    first, head, tokens = tl.program_id(0) * TILE, tl.program_id(1), tl.num_programs(0) * TILE
    rows = first + tl.arange(0, TILE)
    columns = head * SIZE + tl.arange(0, WIDTH)[None, :]
    real = tl.arange(0, WIDTH)[None, :] < SIZE
    query = tl.load(qkv + rows[:, None] * (3 * HIDDEN) + columns, real, 0.0)
    start, end = tl.load(starts + rows)[:, None], tl.load(ends + rows)[:, None]

    top = tl.full([TILE], -1e30, tl.float32)  # finite, because a query may see no key of the first tiles
    total = tl.full([TILE], 0.0, tl.float32)
    result = tl.full([TILE, WIDTH], 0.0, tl.float32)
    for at in range(tl.load(starts + first) // STEP * STEP, tl.load(ends + first + TILE - 1), STEP):
        keys = at + tl.arange(0, STEP)
        key = tl.load(qkv + keys[:, None] * (3 * HIDDEN) + HIDDEN + columns, real, 0.0)
        value = tl.load(qkv + keys[:, None] * (3 * HIDDEN) + 2 * HIDDEN + columns, real, 0.0)
        seen = (keys[None, :] >= start) & (keys[None, :] < end)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (SCALE * LOG2E)
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top = new_top
        total = total * shrink + tl.sum(weights, 1)
        if mask is not None:
            weights = tl.where(_kept(mask, offsets, rows[:, None], keys[None, :] - start, seen, HEADS), weights, 0.0)
        result = tl.dot(weights.to(value.dtype), value, result * shrink[:, None], input_precision="ieee")
    tl.store(out + rows[:, None] * HIDDEN + columns, result * (boost / total)[:, None], real)
    tl.store(log_sums + head * tokens + rows, top + tl.log2(total))


@triton.jit
def query_gradient(
    qkv: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    d_qkv: tl.tensor,
    log_sums: tl.tensor,
    dots: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    mask: tl.tensor,
    offsets: tl.tensor,
    boost: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The gradient of a tile of one head's queries.

    `dots` [heads, tokens] gets the product of each output with its gradient, which `key_value_gradient` reads.
    """
    HIDDEN: tl.constexpr = HEADS * SIZE
    SCALE: tl.constexpr = SIZE**-0.5
    first, head, tokens = tl.program_id(0) * TILE, tl.program_id(1), tl.num_programs(0) * TILE
    rows = first + tl.arange(0, TILE)
    columns = head * SIZE + tl.arange(0, WIDTH)[None, :]
    real = tl.arange(0, WIDTH)[None, :] < SIZE
    query = tl.load(qkv + rows[:, None] * (3 * HIDDEN) + columns, real, 0.0)
    result = tl.load(out + rows[:, None] * HIDDEN + columns, real, 0.0)
    d_result = tl.load(d_out + rows[:, None] * HIDDEN + columns, real, 0.0)
    dot = tl.sum(d_result.to(tl.float32) * result.to(tl.float32), 1)
    tl.store(dots + head * tokens + rows, dot)
    log_sum = tl.load(log_sums + head * tokens + rows)[:, None]
    start, end = tl.load(starts + rows)[:, None], tl.load(ends + rows)[:, None]

    d_query = tl.full([TILE, WIDTH], 0.0, tl.float32)
    for at in range(tl.load(starts + first) // STEP * STEP, tl.load(ends + first + TILE - 1), STEP):
        keys = at + tl.arange(0, STEP)
        key = tl.load(qkv + keys[:, None] * (3 * HIDDEN) + HIDDEN + columns, real, 0.0)
        value = tl.load(qkv + keys[:, None] * (3 * HIDDEN) + 2 * HIDDEN + columns, real, 0.0)
        seen = (keys[None, :] >= start) & (keys[None, :] < end)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (SCALE * LOG2E)
        weights = tl.exp2(tl.where(seen, scores - log_sum, float("-inf")))
        d_weights = tl.dot(d_result, tl.trans(value), input_precision="ieee")
        if mask is not None:
            kept = _kept(mask, offsets, rows[:, None], keys[None, :] - start, seen, HEADS)
            d_weights = tl.where(kept, d_weights * boost, 0.0)
        d_scores = weights * (d_weights - dot[:, None])
        d_query = tl.dot(d_scores.to(key.dtype), key, d_query, input_precision="ieee")
    tl.store(d_qkv + rows[:, None] * (3 * HIDDEN) + columns, d_query * SCALE, real)


@triton.jit
def key_value_gradient(
    qkv: tl.tensor,
    d_out: tl.tensor,
    d_qkv: tl.tensor,
    log_sums: tl.tensor,
    dots: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    mask: tl.tensor,
    offsets: tl.tensor,
    boost: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The gradients of a tile of one head's keys and values. A key is seen by exactly the tokens that it sees.

    Its scores are transposed: a row per key, and a column per query.
    """
    HIDDEN: tl.constexpr = HEADS * SIZE
    SCALE: tl.constexpr = SIZE**-0.5
    first, head, tokens = tl.program_id(0) * TILE, tl.program_id(1), tl.num_programs(0) * TILE
    rows = first + tl.arange(0, TILE)
    columns = head * SIZE + tl.arange(0, WIDTH)[None, :]
    real = tl.arange(0, WIDTH)[None, :] < SIZE
    key = tl.load(qkv + rows[:, None] * (3 * HIDDEN) + HIDDEN + columns, real, 0.0)
    value = tl.load(qkv + rows[:, None] * (3 * HIDDEN) + 2 * HIDDEN + columns, real, 0.0)
    start, end = tl.load(starts + rows)[:, None], tl.load(ends + rows)[:, None]

    d_key = tl.full([TILE, WIDTH], 0.0, tl.float32)
    d_value = tl.full([TILE, WIDTH], 0.0, tl.float32)
    for at in range(tl.load(starts + first) // STEP * STEP, tl.load(ends + first + TILE - 1), STEP):
        queries = at + tl.arange(0, STEP)
        query = tl.load(qkv + queries[:, None] * (3 * HIDDEN) + columns, real, 0.0)
        d_result = tl.load(d_out + queries[:, None] * HIDDEN + columns, real, 0.0)
        log_sum = tl.load(log_sums + head * tokens + queries)[None, :]
        dot = tl.load(dots + head * tokens + queries)[None, :]
        seen = (queries[None, :] >= start) & (queries[None, :] < end)
        scores = tl.dot(key, tl.trans(query), input_precision="ieee") * (SCALE * LOG2E)
        weights = tl.exp2(tl.where(seen, scores - log_sum, float("-inf")))
        d_weights = tl.dot(value, tl.trans(d_result), input_precision="ieee")
        used = weights
        if mask is not None:
            kept = _kept(mask, offsets, queries[None, :], rows[:, None] - start, seen, HEADS)
            used = tl.where(kept, weights, 0.0)
            d_weights = tl.where(kept, d_weights * boost, 0.0)
        d_scores = weights * (d_weights - dot)
        d_value = tl.dot(used.to(d_result.dtype), d_result, d_value, input_precision="ieee")
        d_key = tl.dot(d_scores.to(query.dtype), query, d_key, input_precision="ieee")
    tl.store(d_qkv + rows[:, None] * (3 * HIDDEN) + HIDDEN + columns, d_key * SCALE, real)
    tl.store(d_qkv + rows[:, None] * (3 * HIDDEN) + 2 * HIDDEN + columns, d_value * boost, real)


class Attention(NamedTuple):
    """Launches the kernels for one pack. `starts` and `ends` hold the range of tokens that each token sees."""

    starts: Tensor
    ends: Tensor
    heads: int
    tiles: Tiles

    def forward(self, qkv: Tensor, drop: Drop) -> tuple[Tensor, Tensor]:
        """The attended values, [tokens, hidden], and the `log_sums` that `backward` needs."""
        out = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
        log_sums = qkv.new_empty(self.heads, len(qkv), dtype=torch.float32)
        self._launch(attend, drop, qkv, out, log_sums)
        return out, log_sums

    def backward(self, d_out: Tensor, qkv: Tensor, out: Tensor, log_sums: Tensor, drop: Drop) -> Tensor:
        """The gradient of `qkv`."""
        d_qkv, dots = torch.empty_like(qkv), torch.empty_like(log_sums)
        self._launch(query_gradient, drop, qkv, out, d_out, d_qkv, log_sums, dots)
        self._launch(key_value_gradient, drop, qkv, d_out, d_qkv, log_sums, dots)
        return d_qkv

    def _launch(self, kernel: Any, drop: Drop, qkv: Tensor, *tensors: Tensor) -> None:
        size = qkv.shape[1] // 3 // self.heads
        width = max(16, triton.next_power_of_2(size))  # `tl.dot` takes nothing narrower
        tile, step = self.tiles.attention, self.tiles.attention_step
        sizes = {"HEADS": self.heads, "SIZE": size, "WIDTH": width, "TILE": tile, "STEP": step}
        grid = (len(qkv) // tile, self.heads)
        kernel[grid](qkv, *tensors, self.starts, self.ends, *drop, **sizes, **OPTIONS, num_warps=4, num_stages=2)
