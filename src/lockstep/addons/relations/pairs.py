"""The head gives each token a vector. Pairs of entities are scored from those, with no further weights.

For each label, an entity's vector holds two queries: one for when it is a link's head, and one for when it is the tail.
A query is multiplied with three things: the other entity's key; the pair's *arrangement*, which says which of the two
comes first, how far apart they are, and which entities lie between them; and the pair's *context*, which is the maximum
over the words between them, as in SpERT (Eberts and Ulges, 2020). So one pass of the encoder serves any entities.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.tasks.batch import Batch

KEY_SIZE = CONTEXT_SIZE = 32
GAPS = (-1, 0, 1, 2, 3, 5, 8, 12, 20, 32)  # the most words between two entities in each class. -1 is an overlap.
MOST_BETWEEN = 3  # more entities between two count as this many
CLASSES = (len(GAPS) + 1, MOST_BETWEEN + 1, 4)  # of each part of an arrangement
ARRANGEMENT_SIZE = 2 * sum(CLASSES)  # once for each order of the two
QUERY_SIZE = KEY_SIZE + ARRANGEMENT_SIZE + CONTEXT_SIZE
ROLES = ("head", "tail")
# A logit sums products of the head's outputs, so it would move too fast at the rate that suits a linear head.
# Scaling the outputs slows their learning by as much.
OUTPUT_SCALE = 1 / 3


def output_names(labels: Sequence[str]) -> list[str]:
    keys = [f"context {number}" for number in range(CONTEXT_SIZE)]
    keys += [f"{role} key {number}" for role in ROLES for number in range(KEY_SIZE)]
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


def contexts(words: Tensor, first: np.ndarray, last: np.ndarray, batch: Batch) -> Tensor:
    """[heads, tails, size]: the maximum of `words` [words, size] between two entities, or zeros if no word is there.

    Each range is the union of two whose length is a power of two, so a wide pair costs what a narrow one does.
    """
    start, stop = np.minimum(last[:, None], last) + 1, np.maximum(first[:, None], first)
    level = np.log2((stop - start).clip(1)).astype(int)
    maxima = [words]  # at each level, of the 2 ** level words from each word on
    for below in range(level.max()):
        maxima.append(torch.maximum(maxima[-1], maxima[-1].roll(-(2**below), 0)))
    table = torch.cat([*maxima, torch.zeros_like(words[:1])])
    rows = np.where(start < stop, level * len(words) + np.stack([start, stop - 2**level]), len(table) - 1)
    return table.index_select(0, batch.tensor(rows.ravel())).unflatten(0, rows.shape).amax(0)


def pair_logits(words: Tensor, first: np.ndarray, last: np.ndarray, types: np.ndarray, batch: Batch) -> Tensor:
    """[heads, tails, labels] for one window's entities.

    Args:
        words: [words, 2, outputs]: the head's vectors for each word's first and last token.
        first: Each entity's first word.
        last: Each entity's last word.
        types: A number for each entity's type.
        batch: Only its device is used.
    """
    rows = batch.tensor(np.concatenate([2 * first, 2 * last + 1]))
    entities = (words.flatten(0, 1).index_select(0, rows) * OUTPUT_SCALE).unflatten(0, (2, -1)).mean(0)
    _, head_key, tail_key, queries = entities.tensor_split(np.cumsum([CONTEXT_SIZE, KEY_SIZE, KEY_SIZE]).tolist(), 1)
    as_head, as_tail = queries.unflatten(1, (len(ROLES), -1, QUERY_SIZE)).unbind(1)
    arrangement = batch.tensor(arrangements(first, last, types)).to(words.dtype)
    pairs = torch.cat([arrangement, contexts(words[:, 0, :CONTEXT_SIZE] * OUTPUT_SCALE, first, last, batch)], -1)
    logits = (
        torch.einsum("hlq,tq->htl", as_head[..., :KEY_SIZE], tail_key)
        + torch.einsum("tlq,hq->htl", as_tail[..., :KEY_SIZE], head_key)
        + torch.einsum("hlq,htq->htl", as_head[..., KEY_SIZE:], pairs)
        + torch.einsum("tlq,htq->htl", as_tail[..., KEY_SIZE:], pairs)
    )
    return logits / KEY_SIZE**0.5
