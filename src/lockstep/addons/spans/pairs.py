"""A span is a pair of a first and a last word. The head gives each token a vector, and spans are scored from those.

Two questions are asked apart: of every pair in a window, whether it is an entity; and of the entities only, which
types they have. So nothing has the size of pairs times types, and a wide span costs what a narrow one does.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, softplus

from lockstep.addons.raw_text.windows import Group, groups_of
from lockstep.tasks.batch import Batch

PAIR_SIZE = 32  # of the two vectors whose dot product says whether a first and a last word belong together
UNTYPED = 2 * PAIR_SIZE + 3  # the outputs that are for no type
PAIRS_AT_ONCE = 2**20  # or those of one window, if it has more
SHORT = 32  # words. Windows up to this length are padded together, and longer ones by powers of two.
SPANS_PER_WORD = 4  # the most ranges that a window can be found to have


def output_names(labels: Sequence[str]) -> list[str]:
    untyped = [f"{side} {number}" for side in ("query", "key") for number in range(PAIR_SIZE)]
    typed = [f"{part} {label}" for part in ("starts", "ends", "is inside") for label in labels]
    return [*untyped, "starts", "ends", "continues", *typed]


def new_head(hidden_size: int, types: int) -> nn.Module:
    """It starts out finding nothing, as most pairs are no entity, and most types are not an entity's."""
    layer = nn.Linear(hidden_size, UNTYPED + 3 * types)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    nn.init.constant_(layer.bias[2 * PAIR_SIZE : 2 * PAIR_SIZE + 2], -1.0)
    nn.init.constant_(layer.bias[UNTYPED:], -math.log(types) / 3)
    return nn.Sequential(layer)


def word_groups(batch: Batch) -> Iterator[Group]:
    """The batch's windows, in groups of similar length. Its picks are each word's first and last token."""
    return groups_of(np.array(batch.picks_per_window) // 2, SHORT, PAIRS_AT_ONCE)


class Entities(NamedTuple):
    """The true spans in a group of windows."""

    ranges: np.ndarray  # [entities, 3]: a place in the group's windows, and a first and a last word in that window
    types: np.ndarray  # [entities, types]: which each has

    @classmethod
    def of(cls, spans: np.ndarray, group: Group, types: int) -> "Entities":
        """`spans` are those of the whole batch, as rows of a window's number, a first and a last word, and a type."""
        window, first, last, label = spans[np.isin(spans[:, 0], group.windows)].T
        shape = (*group.items.shape, group.items.shape[1])
        places = np.ravel_multi_index((np.searchsorted(group.windows, window), first, last), shape)
        pairs, entity = np.unique(places, return_inverse=True)
        marks = np.zeros((len(pairs), types), bool)
        marks[entity, label] = True
        return cls(np.column_stack(np.unravel_index(pairs, shape)), marks)


class Pairs:
    """The scores of the spans in one `group` of the windows of `batch`. Words are counted from their window's start.

    Attributes:
        is_entity: The logits [windows, first word, last word]. They are minus infinity where there is no such span.
    """

    def __init__(self, logits: Tensor, group: Group, batch: Batch) -> None:
        self.group, self.batch, size = group, batch, group.items.shape[1]
        types = (logits.shape[1] - UNTYPED) // 3
        words = logits.reshape(-1, 2 * logits.shape[1]).index_select(0, batch.tensor(group.items.ravel()))
        words = words.index_select(1, batch.tensor(_columns(types))).unflatten(0, group.items.shape)
        query_and_key, starts, ends, at_edges, at_both = words.split(
            [2 * PAIR_SIZE, 1, 1, 2 * types, 2 + 2 * types], -1
        )
        continues, inside = at_both.unflatten(-1, (2, -1)).mean(-2).split([1, types], -1)

        # Running sums. Torch's `cumsum` is not deterministic on a GPU, as `exact` needs.
        so_far = words.new_ones(size, size).tril_().expand(len(words), -1, -1)
        with torch.autocast(words.device.type, enabled=False):  # 16 bits would lose the difference of two large sums
            continued, inside_so_far = so_far.bmm(logsigmoid(continues)), so_far.bmm(inside)
        self._typed = torch.cat([at_edges, inside, inside_so_far], -1).unflatten(-1, (4, types))

        rotated = query_and_key.unflatten(-1, (2, 1, 2, -1)) * batch.tensor(_rotations(size), words.dtype)
        query, key = rotated.sum(-2).flatten(-2).unbind(2)
        # Each word after a span's first must continue it. The sum over those is a difference of two running sums.
        scores = query.bmm(key.mT) + (starts - continued) + (ends + continued).mT
        places = batch.tensor(np.vstack([np.arange(size), np.where(group.is_real, np.arange(size), -1)]))
        self.is_entity = scores.masked_fill(places[0, :, None] > places[1:, None], -math.inf)

    def _are_entities(self, ranges: np.ndarray) -> Tensor:
        return self.is_entity.flatten().index_select(0, self._flat(ranges))

    def _flat(self, ranges: np.ndarray) -> Tensor:
        return self.batch.tensor(np.ravel_multi_index(tuple(ranges.T), self.is_entity.shape))

    def has_type(self, ranges: np.ndarray) -> Tensor:
        """The logits [spans, types], given that these `ranges`, which are like those of `Entities`, are entities.

        A logit is the sum of the first word's "starts", the last word's "ends", and the mean of all words' "is inside".
        """
        window, first, last = ranges.T
        one, share = np.ones(len(ranges)), 1 / (last - first + 1)
        parts, words, factors = [0, 1, 2, 3, 3], [first, last, first, last, first], [one, one, share, share, -share]
        rows = np.ravel_multi_index((window, np.stack(words), np.array(parts)[:, None]), self._typed.shape[:3])
        terms = self._typed.flatten(0, 2).index_select(0, self.batch.tensor(rows.ravel())).unflatten(0, rows.shape)
        return (terms * self.batch.tensor(np.stack(factors)[..., None], terms.dtype)).sum(0)

    def losses(self, true: Entities) -> Iterator[tuple[np.ndarray, Tensor]]:
        """For `sum_over_windows`: the binary cross-entropy of all pairs, and of the entities' types."""
        logits = self.has_type(true.ranges)
        types = self.batch.tensor(true.types, logits.dtype)
        of_types = binary_cross_entropy_with_logits(logits, types, reduction="none").sum(1)
        # softplus(x) is the loss of a pair that is no entity, and softplus(x) - x that of an entity.
        yield self.group.windows, softplus(self.is_entity).sum((1, 2))
        yield self.group.windows[true.ranges[:, 0]], of_types - self._are_entities(true.ranges)

    def losses_of_absence(self, unmarked: np.ndarray, true: Entities) -> Tensor:
        """How much lower each window's loss would be, if any other pair could be an entity of the `unmarked` types.

        Those are [windows, types]. Such a pair's likelihood would be 1 - P(entity) * (1 - P(its likeliest of them)).
        """
        with torch.no_grad():  # or the types would learn to explain away every false entity
            places = torch.arange(self.is_entity.shape[1], device=self.is_entity.device)
            lengths, likeliest = (places - places[:, None] + 1).clamp(min=1), torch.full_like(self.is_entity, -math.inf)
            applies = self.batch.tensor(unmarked[..., None, None])
            for label in np.flatnonzero(unmarked.any(0)):  # one at a time, to save memory
                starts, ends, inside, so_far = self._typed[..., label].unbind(2)
                mean_inside = (so_far[:, None] - (so_far - inside)[..., None]) / lengths
                logits = starts[..., None] + ends[:, None] + mean_inside
                likeliest = likeliest.maximum(logits).where(applies[:, label], likeliest)
            likeliest.view(-1).index_fill_(0, self._flat(true.ranges), -math.inf)
        return softplus(self.is_entity + logsigmoid(likeliest)).sum((1, 2))

    def probabilities(self, true: Entities) -> list[float]:
        """Of each type that each entity has."""
        scores = self._are_entities(true.ranges)[:, None].sigmoid() * self.has_type(true.ranges).sigmoid()
        return scores.numpy()[true.types].tolist()

    def above(self, threshold: float) -> Iterator[tuple[int, int, int, int, float]]:
        """Each span and type that is likelier than `threshold`: its window's number, words, type and probability."""
        size = self.is_entity.shape[1]
        logits, pairs = self.is_entity.flatten(1).topk(min(SPANS_PER_WORD, size) * size)
        has_room = np.arange(pairs.shape[1]) < SPANS_PER_WORD * self.group.is_real.sum(1, keepdims=True)
        of_entities = logits.sigmoid().numpy()
        window, rank = np.nonzero((of_entities > threshold) & has_room)
        first, last = np.divmod(pairs.numpy()[window, rank], size)
        has_type = self.has_type(np.column_stack([window, first, last])).sigmoid().numpy()
        scores = of_entities[window, rank, None] * has_type
        span, label = np.nonzero(scores > threshold)
        columns = (self.group.windows[window[span]], first[span], last[span], label, scores[span, label])
        return zip(*(column.tolist() for column in columns), strict=True)


@lru_cache
def _columns(types: int) -> np.ndarray:
    """Where a word's two rows of outputs, side by side, have those that `Pairs` reads."""
    sizes = [PAIR_SIZE, PAIR_SIZE, 1, 1, 1, types, types]
    query, key, starts, ends, continues, starts_type, ends_type, inside = np.split(
        np.arange(UNTYPED + 3 * types), np.cumsum(sizes)
    )
    last, both = UNTYPED + 3 * types, np.concatenate([continues, inside])
    return np.concatenate([query, last + key, starts, last + ends, starts_type, last + ends_type, both, last + both])


def _rotations(words: int) -> np.ndarray:
    """Rotary positions (Su et al., 2021), by which a dot product also knows how far apart its two words are.

    They are matrices [words, 1, 2, 2, PAIR_SIZE / 2], which also scale the product of two vectors by PAIR_SIZE ** -0.5.
    """
    half = PAIR_SIZE // 2
    angles = np.arange(words)[:, None] * 10_000 ** (-np.arange(half) / half)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, -sin, sin, cos], 1).reshape(words, 1, 2, 2, half) * PAIR_SIZE**-0.25
