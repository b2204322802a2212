"""What lies between a layer's matrix products: dropout, the residual, LayerNorm, and the gradients of biases and GELU.

A sum over tokens is written to `parts`, one row per program, and the caller adds the rows up. `STRIDE` is their
distance. In the kernels, `HIDDEN` is a token's size and `WIDTH` the power of two that holds it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from lockstep.addons.kernels.launching import OPTIONS, Drop, Tiles


@triton.jit
def add_norm(
    branch: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rounded: tl.tensor,
    normed: tl.tensor,
    inverse_stds: tl.tensor,
    mask: tl.tensor,
    offsets: tl.tensor,
    boost: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """LayerNorm(dropout(branch) + residual), to `out` in float32 and to `rounded` in the type of the products."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    real, at = columns < HIDDEN, rows * HIDDEN + columns
    values = tl.load(branch + at, real, 0.0).to(tl.float32)
    if mask is not None:
        values = tl.where(tl.load(mask + tl.load(offsets + rows) + columns, real, 0) != 0, values * boost, 0.0)
    values += tl.load(residual + at, real, 0.0)
    values = tl.where(real, values - tl.sum(values, 1)[:, None] / HIDDEN, 0.0)
    inverse_std = tl.rsqrt(tl.sum(values * values, 1)[:, None] / HIDDEN + eps)
    values *= inverse_std
    result = values * tl.load(gain + columns, real, 0.0) + tl.load(bias + columns, real, 0.0)
    tl.store(inverse_stds + rows, inverse_std)
    tl.store(normed + at, values, real)
    tl.store(out + at, result, real)
    tl.store(rounded + at, result, real)


@triton.jit
def add_norm_gradient(
    d_out: tl.tensor,
    d_rounded: tl.tensor,
    normed: tl.tensor,
    inverse_stds: tl.tensor,
    gain: tl.tensor,
    d_residual: tl.tensor,
    d_branch: tl.tensor,
    parts: tl.tensor,
    mask: tl.tensor,
    offsets: tl.tensor,
    boost: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The gradients of `add_norm`'s inputs. `parts` gets those of the branch's bias, the gain and the norm's bias."""
    columns = tl.arange(0, WIDTH)[None, :]
    real = columns < HIDDEN
    gains = tl.load(gain + columns, real, 0.0)
    d_branch_bias = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    d_gain = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    d_bias = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        at = rows * HIDDEN + columns
        d_result = tl.load(d_out + at, real, 0.0) + tl.load(d_rounded + at, real, 0.0).to(tl.float32)
        values = tl.load(normed + at, real, 0.0).to(tl.float32)
        d_gain += d_result * values
        d_bias += d_result
        d_values = d_result * gains
        along = tl.sum(d_values, 1)[:, None] + values * tl.sum(d_values * values, 1)[:, None]
        d_sum = (d_values - along / HIDDEN) * tl.load(inverse_stds + rows)
        tl.store(d_residual + at, d_sum, real)
        if mask is not None:
            d_sum = tl.where(tl.load(mask + tl.load(offsets + rows) + columns, real, 0) != 0, d_sum * boost, 0.0)
        tl.store(d_branch + at, d_sum, real)
        d_branch_bias += d_sum
    part = parts + tl.program_id(0) * STRIDE + columns
    tl.store(part, tl.sum(d_branch_bias, 0)[None, :], real)
    tl.store(part + HIDDEN, tl.sum(d_gain, 0)[None, :], real)
    tl.store(part + 2 * HIDDEN, tl.sum(d_bias, 0)[None, :], real)


@triton.jit
def bias_gradient(
    d_out: tl.tensor,
    before_gelu: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The column sums of `d_out`. If a GELU follows the bias, `d_out` first becomes the gradient of its input."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = columns < OUTPUTS
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        at = (first + tl.arange(0, ROWS)[:, None]) * OUTPUTS + columns
        gradient = tl.load(d_out + at, real, 0.0).to(tl.float32)
        if before_gelu is not None:
            x = tl.load(before_gelu + at, real, 0.0).to(tl.float32)
            cumulative = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # of the normal distribution
            density = tl.exp(-0.5 * x * x) * 0.3989422804014327
            gradient *= cumulative + x * density
            tl.store(d_out + at, gradient, real)
        total += gradient
    tl.store(parts + tl.program_id(0) * STRIDE + columns, tl.sum(total, 0)[None, :], real)


class States(NamedTuple):
    """Hidden states, [tokens, hidden]. A gradient comes in the same two parts, which add up to it."""

    full: Tensor  # in float32, for the residuals
    rounded: Tensor  # in the type of the matrix products


class Normed(NamedTuple):
    """What the gradient of a LayerNorm needs."""

    values: Tensor
    inverse_stds: Tensor


def add_and_norm(
    branch: Tensor, residual: Tensor, norm: nn.LayerNorm, drop: Drop, tiles: Tiles
) -> tuple[States, Normed]:
    """`norm(dropout(branch) + residual)`."""
    tokens, hidden = branch.shape
    out = States(torch.empty_like(residual), torch.empty_like(branch))
    normed = Normed(torch.empty_like(branch), residual.new_empty(tokens))
    sizes = {"HIDDEN": hidden, "WIDTH": triton.next_power_of_2(hidden), "ROWS": tiles.norm_rows}
    grid = (tokens // tiles.norm_rows,)
    add_norm[grid](branch, residual, norm.weight, norm.bias, *out, *normed, *drop, norm.eps, **sizes, **OPTIONS)
    return out, normed


def add_and_norm_backward(
    d_out: States, normed: Normed, norm: nn.LayerNorm, drop: Drop, parts: Tensor, tiles: Tiles
) -> tuple[Tensor, Tensor]:
    """The gradients of the residual and of the branch. `parts` is [any number, 3 * hidden]."""
    tokens, hidden = d_out.full.shape
    d_residual, d_branch = torch.empty_like(d_out.full), torch.empty_like(d_out.rounded)
    sizes = {"HIDDEN": hidden, "WIDTH": triton.next_power_of_2(hidden), "ROWS": tiles.norm_rows}
    add_norm_gradient[(len(parts),)](
        *d_out,
        *normed,
        norm.weight,
        d_residual,
        d_branch,
        parts,
        *drop,
        tokens,
        STRIDE=parts.stride(0),
        **sizes,
        **OPTIONS,
    )
    return d_residual, d_branch


def bias_backward(d_out: Tensor, parts: Tensor, tiles: Tiles, before_gelu: Tensor | None = None) -> None:
    """Fill `parts`, [any number, outputs]. With `before_gelu`, `d_out` is changed in place."""
    tokens, outputs = d_out.shape
    sizes = {"STRIDE": parts.stride(0), "OUTPUTS": outputs, "COLUMNS": tiles.bias_columns, "ROWS": tiles.bias_rows}
    bias_gradient[(len(parts), triton.cdiv(outputs, tiles.bias_columns))](
        d_out, before_gelu, parts, tokens, **sizes, **OPTIONS
    )
