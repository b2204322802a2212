"""The variable-length flash kernel in plain products. It has the real one's demands on its input, and no dropout."""

import os
from itertools import pairwise

import torch


def _weights(query, key, scale, left, right):
    scores = torch.einsum("ahd,bhd->hab", query, key) * scale
    seen = torch.ones_like(scores, dtype=torch.bool)
    seen = seen if left is None else seen.triu(-left).tril(right)
    return scores.masked_fill(~seen, -torch.inf).softmax(-1)


def _sequences(edges, *tensors):
    return ([tensor[start:stop].float() for tensor in tensors] for start, stop in pairwise(edges.tolist()))


def forward(query, key, value, edges, _, longest, *__, scale, window_size_left=None, window_size_right=None):
    if os.environ.get("SIMULATE_OLD_GPU"):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1 and query.shape[-1] % 8 == 0
    assert edges.dtype == torch.int32 and edges[-1] == len(query) and edges.diff().max() <= longest
    outputs = [
        torch.einsum("hab,bhd->ahd", _weights(q, k, scale, window_size_left, window_size_right), v)
        for q, k, v in _sequences(edges, query, key, value)
    ]
    state = torch.zeros(2, dtype=torch.uint64)
    return torch.cat(outputs).to(query.dtype), torch.zeros(query.shape[1], len(query)), state, state[0], query[:0]


def backward(gradient, query, key, value, _, __, edges, *___, scale, window_size_left=None, window_size_right=None):
    parts = []
    for g, q, k, v in _sequences(edges, gradient, query, key, value):
        weights, of_weights = (
            _weights(q, k, scale, window_size_left, window_size_right),
            torch.einsum("ahd,bhd->hab", g, v),
        )
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
        of_query = torch.einsum("hab,bhd->ahd", of_scores, k)
        parts.append((of_query, torch.einsum("hab,ahd->bhd", of_scores, q), torch.einsum("hab,ahd->bhd", weights, g)))
    return tuple(torch.cat(each).to(query.dtype) for each in zip(*parts, strict=True))
