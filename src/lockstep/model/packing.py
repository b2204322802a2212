"""Attention over sequences that lie end to end, with no padding between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from lockstep.model.dropout import attention_weights, current
from lockstep.model.masks import drop_attention
from lockstep.tasks.batch import Batch

ATTENTION = "lockstep_packed"
UNCOMPILED_ATTENTION = "lockstep_packed_outside_graph"  # for compiled layers: its shapes vary too much to compile
FAMILIES = {"bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra", "albert"}
GROUP_COST = 4096  # what one more attention call costs, in pairs of tokens


def similar_lengths(lengths: np.ndarray) -> list[list[int]]:
    """Group sequences, longest first, starting a new group when its padding would cost more than a call."""
    groups: list[list[int]] = []
    waste = longest = 0
    for index in np.argsort(-lengths, kind="stable").tolist():
        waste += longest**2 - int(lengths[index]) ** 2
        if not groups or waste > GROUP_COST:
            groups.append([])
            waste, longest = 0, int(lengths[index])
        groups[-1].append(index)
    return groups


class GroupedAttention:
    """Runs sequences of similar length together. It works on any device and type, with keyed dropout.

    It is built once per forward pass, for the device of `batch` and the `lengths` of the packed sequences.
    Each layer calls it with its queries, keys and values, each [tokens, heads, size].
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

    def __call__(self, qkv: Sequence[Tensor], dropout: float, scale: float | None) -> Tensor:
        sizes = [rows * length for rows, length in self.shapes]
        groups = zip(*(part.index_select(0, self.spread).split(sizes) for part in qkv), strict=True)
        offsets: Sequence[Tensor | None] = [None] * len(sizes)
        if dropout and current.masks is not None:
            offsets = current.masks.next_offsets().flatten().index_select(0, self.spread).split(sizes)
        outputs = []
        for group, shape, mask, starts in zip(groups, self.shapes, self.masks, offsets, strict=True):
            query, key, value = (part.unflatten(0, shape).transpose(1, 2) for part in group)
            if starts is None:
                output = scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
            else:
                output = drop_attention(attention_weights(query, key, mask, scale), starts.view(shape), dropout) @ value
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.gather)


class FlashAttention:
    """One call of the variable-length kernel, for CUDA in 16 bits. It draws its own dropout masks, which are not keyed.

    It is used like `GroupedAttention`.
    It calls the operator behind `torch.nn.attention.varlen`, as that wrapper has no dropout.
    """

    def __init__(self, batch: Batch, lengths: np.ndarray) -> None:
        self.edges = batch.tensor(np.concatenate([[0], np.cumsum(lengths)]), torch.int32)
        self.longest = int(lengths.max())

    def __call__(self, qkv: Sequence[Tensor], dropout: float, scale: float | None) -> Tensor:
        sizes = (self.edges, self.edges, self.longest, self.longest)
        return torch.ops.aten._flash_attention_forward(*qkv, *sizes, dropout, False, False, scale=scale)[0]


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
    **_: Any,
) -> tuple[Tensor, None]:
    """`transformers` gives [1, heads, tokens, size] and takes back [1, tokens, heads, size]."""
    return pack([part.squeeze(0).transpose(0, 1) for part in (query, key, value)], dropout, scaling)[None], None


# On import, so that a packed encoder also runs in a process that unpickles it.
AttentionInterface.register(ATTENTION, _attention)
AttentionInterface.register(UNCOMPILED_ATTENTION, torch.compiler.disable(_attention))


def bucket(tokens: int) -> int:
    """Round up to one of four sizes per doubling, so that compiled code meets few shapes."""
    step = max(64, 1 << max(0, tokens.bit_length() - 3))
    return -(-tokens // step) * step
