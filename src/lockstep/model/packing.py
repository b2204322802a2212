"""Attention over sequences that lie end to end, with no padding between them."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from lockstep.internals import flash_attention
from lockstep.model.dropout import attention_weights, current, drop_attention
from lockstep.tasks.batch import Batch

ATTENTION = "lockstep_packed"
UNCOMPILED_ATTENTION = "lockstep_packed_outside_graph"  # for compiled layers: its shapes vary too much to compile
FAMILIES = {"bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra", "albert", "modernbert"}
GROUP_COST = 4096  # what one more attention call costs, in pairs of tokens


class _WithoutCudnn:
    """A context without cuDNN's attention, which builds a plan for each shape, where our passes have hundreds.

    torch has one switch for the whole process. So the last thread to leave puts back what the first one found.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._found = threading.Lock(), 0, True

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._found = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                torch.backends.cuda.enable_cudnn_sdp(self._found)


WITHOUT_CUDNN = _WithoutCudnn()


def similar_lengths(lengths: np.ndarray, call_cost: int = GROUP_COST, power: int = 2) -> list[list[int]]:
    """Group sequences, longest first, so that the padded groups and their calls together cost the least.

    A sequence costs its length to this `power`: 2 in attention, and 1 in a whole encoder.
    """
    order = np.argsort(-lengths, kind="stable")
    costs = lengths[order] ** power
    edges = np.flatnonzero(np.diff(costs, prepend=-1, append=-1))  # where a group may start or end
    # For each edge, the least cost of all before it, and the edge at which the last group then starts.
    least, starts = np.zeros(len(edges)), [0]
    for end in range(1, len(edges)):
        totals = least[:end] + call_cost + costs[edges[:end]] * (edges[end] - edges[:end])
        starts.append(int(totals.argmin()))
        least[end] = totals[starts[end]]
    groups, end = [], len(edges) - 1
    while end:
        groups.append(order[edges[starts[end]] : edges[end]].tolist())
        end = starts[end]
    return groups[::-1]


class GroupedAttention:
    """Runs sequences of similar length together. It works on any device and type, with keyed dropout.

    It is built once per forward pass, for the device of `batch` and the `lengths` of the packed sequences.
    Each layer calls it with its queries, keys and values, each [tokens, heads, size]. With a `window`, a token sees
    only those that are fewer places away than that.
    """

    def __init__(self, batch: Batch, lengths: np.ndarray) -> None:
        starts = np.cumsum(lengths) - lengths
        places, real = [], []
        for group in similar_lengths(lengths):
            columns = np.arange(lengths[group[0]])
            real.append(columns < lengths[group, None])
            places.append(np.where(real[-1], starts[group, None] + columns, 0).ravel())
        self.shapes = [mask.shape for mask in real]
        self.masks = [None if mask.all() else batch.tensor(mask[:, None, None, :]) for mask in real]
        spread, kept = np.concatenate(places), np.flatnonzero(np.concatenate([mask.ravel() for mask in real]))
        self.spread, self.gather = batch.tensor(spread), batch.tensor(kept[np.argsort(spread[kept])])

    def __call__(self, qkv: Sequence[Tensor], dropout: float, scale: float | None, window: int | None) -> Tensor:
        sizes = [rows * length for rows, length in self.shapes]
        groups = zip(*(part.index_select(0, self.spread).split(sizes) for part in qkv), strict=True)
        offsets: Sequence[Tensor | None] = [None] * len(sizes)
        if dropout and current.masks is not None:
            offsets = current.masks.next_offsets().flatten().index_select(0, self.spread).split(sizes)
        outputs = []
        for group, shape, mask, starts in zip(groups, self.shapes, self.masks, offsets, strict=True):
            query, key, value = (part.unflatten(0, shape).transpose(1, 2) for part in group)
            if window and shape[1] > window:
                mask = _within(window, shape[1], mask, query.device)
            if starts is not None:
                output = drop_attention(attention_weights(query, key, mask, scale), starts.view(shape), dropout) @ value
            elif current.masks is not None and query.is_cpu and value.dtype.itemsize == 2:
                output = attention_weights(query, key, mask, scale) @ value  # the fused kernel trains slowly in 16 bits
            else:
                output = scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.gather)


def _within(window: int, length: int, real: Tensor | None, device: torch.device) -> Tensor:
    """The mask of a sliding window. Every token sees itself, so that padding is never left with no key."""
    places = torch.arange(length, device=device)
    distances = (places[:, None] - places).abs()
    return distances < window if real is None else (real & (distances < window)) | (distances == 0)


class FlashAttention:
    """One call of the variable-length kernel, for CUDA in 16 bits. It draws its own dropout masks, which are not keyed.

    It is used like `GroupedAttention`.
    """

    def __init__(self, batch: Batch, lengths: np.ndarray) -> None:
        self.edges = batch.tensor(np.concatenate([[0], np.cumsum(lengths)]), torch.int32)
        self.longest = int(lengths.max())

    def __call__(self, qkv: Sequence[Tensor], dropout: float, scale: float | None, window: int | None) -> Tensor:
        sizes = (self.edges, self.edges, self.longest, self.longest)
        sides = {"window_size_left": window - 1, "window_size_right": window - 1} if window else {}
        qkv = [part.to(qkv[-1].dtype) for part in qkv]  # rotary embeddings can leave queries and keys in float32
        return flash_attention(*qkv, *sizes, dropout, False, False, scale=scale, **sides)


KERNELS = {"grouped": GroupedAttention, "flash": FlashAttention}


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pack: GroupedAttention | FlashAttention,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`transformers` gives [1, heads, tokens, size] and takes back [1, tokens, heads, size]."""
    qkv = [part.squeeze(0).transpose(0, 1) for part in (query, key, value)]
    return pack(qkv, dropout, scaling, sliding_window)[None], None


# On import, so that a packed encoder also runs in a process that unpickles it.
AttentionInterface.register(ATTENTION, _attention)
AttentionInterface.register(UNCOMPILED_ATTENTION, torch.compiler.disable(_attention))


def bucket(tokens: int) -> int:
    """Round up to one of four sizes per doubling, so that compiled code meets few shapes."""
    step = max(64, 1 << max(0, tokens.bit_length() - 3))
    return -(-tokens // step) * step
