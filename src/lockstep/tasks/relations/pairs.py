"""The head gives each token a vector. Pairs of entities are scored from those, with no further weights.

For each label, an entity's vector holds two queries: one for when it is a link's head, and one for when it is the tail.
A query is multiplied with the other entity's key, and with the pair's *arrangement*: which of the two comes first, how
far apart they are, and which entities lie between them. So one pass of the encoder serves any entities.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

KEY_SIZE = 32
GAPS = (-1, 0, 1, 2, 3, 5, 8, 12, 20, 32)  # the most words between two entities in each class. -1 is an overlap.
MOST_BETWEEN = 3  # more entities between two count as this many
CLASSES = (len(GAPS) + 1, MOST_BETWEEN + 1, 4)  # of each part of an arrangement
ARRANGEMENT_SIZE = 2 * sum(CLASSES)  # once for each order of the two
QUERY_SIZE = KEY_SIZE + ARRANGEMENT_SIZE
ROLES = ("head", "tail")


def output_names(labels: Sequence[str]) -> list[str]:
    keys = [f"{role} key {number}" for role in ROLES for number in range(KEY_SIZE)]
    return keys + [f"{role} query {n} of {label}" for role in ROLES for label in labels for n in range(QUERY_SIZE)]


def new_head(hidden_size: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Dropout(0.1), nn.Linear(hidden_size, outputs))


def arrangements(first: np.ndarray, last: np.ndarray, types: np.ndarray) -> np.ndarray:
    """[heads, tails, ARRANGEMENT_SIZE] of booleans, for entities with these first words, last words and types."""
    gap = np.maximum(first[:, None], first) - np.minimum(last[:, None], last) - 1
    precedes = (last[:, None] < first).astype(np.float32)
    precedes_its_like = precedes * (types[:, None] == types)
    # Products count the entities between a pair, in the order of the text.
    between, like_first, like_last = precedes @ precedes, precedes_its_like @ precedes, precedes @ precedes_its_like
    like_head, like_tail = like_first + like_last.T > 0, like_last + like_first.T > 0
    parts = (np.searchsorted(GAPS, gap), np.minimum(between + between.T, MOST_BETWEEN), like_head + 2 * like_tail)
    head_comes_first = (first[:, None] < first) | ((first[:, None] == first) & (last[:, None] < last))
    one_hot = [
        (part + size * head_comes_first)[..., None] == np.arange(2 * size)
        for part, size in zip(parts, CLASSES, strict=True)
    ]
    return np.concatenate(one_hot, -1)


def pair_logits(vectors: Tensor, arrangement: Tensor) -> Tensor:
    """[heads, tails, labels], from the `vectors` [entities, outputs] of one window's entities."""
    head_key, tail_key, queries = vectors.tensor_split([KEY_SIZE, 2 * KEY_SIZE], 1)
    as_head, as_tail = queries.unflatten(1, (len(ROLES), -1, QUERY_SIZE)).unbind(1)
    arrangement, pairs = arrangement.to(vectors.dtype), (len(vectors), len(vectors), KEY_SIZE)
    asked_by_head = torch.einsum("hlq,htq->htl", as_head, torch.cat([tail_key.expand(pairs), arrangement], -1))
    asked_by_tail = torch.einsum("tlq,htq->htl", as_tail, torch.cat([head_key[:, None].expand(pairs), arrangement], -1))
    return (asked_by_head + asked_by_tail) / KEY_SIZE**0.5
