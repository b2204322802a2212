"""A span is a pair of a first and a last word. The head gives each token a vector, and spans are scored from those.

Two questions are asked apart: of every pair in a window, whether it is an entity; and of the entities only, which
types they have. So nothing has the size of pairs times types, and a wide span costs what a narrow one does.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, softplus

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


class Pairs:
    """The scores of the spans in some windows. Words are counted from their window's start.

    Args:
        vectors: [windows, words, 2, outputs], padded: the head's vectors for each word's first and last token.
        words: Each window's number of words.
        windows: Each window's number in its batch.

    Attributes:
        is_entity: The logits [windows, first word, last word]. They are minus infinity where there is no such span.
    """

    def __init__(self, vectors: Tensor, words: Tensor, windows: np.ndarray) -> None:
        self.words, self.windows = words, windows
        types = (vectors.shape[-1] - UNTYPED) // 3
        sizes = [PAIR_SIZE, PAIR_SIZE, 1, 1, 1, types, types, types]
        first_token, last_token = vectors.unbind(2)
        query, _, starts, _, continues, self._starts_type, _, inside = first_token.split(sizes, -1)
        _, key, _, ends, continues_too, _, self._ends_type, inside_too = last_token.split(sizes, -1)
        self._inside = (inside + inside_too) / 2
        self._inside_so_far = _running_sums(self._inside)

        # Each word after a span's first must continue it. The sum over those is a difference of two running sums.
        continued = _running_sums(logsigmoid((continues + continues_too) / 2))
        scores = _rotated(query / math.sqrt(PAIR_SIZE)) @ _rotated(key).mT + (starts - continued)
        places = torch.arange(vectors.shape[1], device=vectors.device)
        no_span = (places < places[:, None]) | (places >= words[:, None, None])
        self.is_entity = (scores + (ends + continued).mT).masked_fill(no_span, -math.inf)

    def has_type(self, window: Tensor, first: Tensor, last: Tensor) -> Tensor:
        """The logits [spans, types], given that these spans are entities. `window` is a place in `windows`."""
        at_first = (self._starts_type, self._inside, self._inside_so_far)
        starts, inside, until_first = (part[window, first] for part in at_first)
        mean_inside = (self._inside_so_far[window, last] - until_first + inside) / (last - first + 1)[:, None]
        return starts + self._ends_type[window, last] + mean_inside

    def _own(self, spans: np.ndarray) -> np.ndarray:
        """Those of a batch's `spans` that are in these windows, with a place in `windows` for the window's number."""
        own = spans[np.isin(spans[:, 0], self.windows)]
        own[:, 0] = np.searchsorted(self.windows, own[:, 0])
        return own

    def losses(self, spans: np.ndarray, batch: Batch) -> Tensor:
        """Each window's binary cross-entropy, summed over its pairs and over its entities' types.

        `spans` are the true ones of the whole batch, as rows of a window's number, a first and last word, and a type.
        """
        own = self._own(spans)
        ranges, entity = np.unique(own[:, :3], axis=0, return_inverse=True)
        window, first, last = batch.tensor(ranges).unbind(1)
        logits = self.has_type(window, first, last)
        types = np.zeros(logits.shape, bool)
        types[entity, own[:, 3]] = True
        of_types = binary_cross_entropy_with_logits(logits, batch.tensor(types, logits.dtype), reduction="none")
        # softplus(x) is the loss of a pair that is no entity, and softplus(x) - x that of an entity.
        of_entities = of_types.sum(1) - self.is_entity[window, first, last]
        return softplus(self.is_entity).sum((1, 2)).index_add(0, window, of_entities)

    def losses_of_absence(self, unmarked: np.ndarray, spans: np.ndarray, batch: Batch) -> Tensor:
        """How much lower `losses` would be, if any pair besides `spans` could be an entity of the `unmarked` types.

        Those are [windows, types]. Such a pair's likelihood would be 1 - P(entity) * (1 - P(its likeliest of them)).
        """
        window, first, last = batch.tensor(self._own(spans)[:, :3]).unbind(1)
        with torch.no_grad():  # or the types would learn to explain away every false entity
            places = torch.arange(self.is_entity.shape[1], device=self.is_entity.device)
            lengths, likeliest = (places - places[:, None] + 1).clamp(min=1), torch.full_like(self.is_entity, -math.inf)
            for label in np.flatnonzero(unmarked.any(0)):  # one at a time, to save memory
                so_far = self._inside_so_far[..., label]
                inside = (so_far[:, None] - (so_far - self._inside[..., label])[..., None]) / lengths
                logits = self._starts_type[..., label, None] + self._ends_type[:, None, :, label] + inside
                likeliest = likeliest.maximum(logits).where(batch.tensor(unmarked[:, label, None, None]), likeliest)
            likeliest[window, first, last] = -math.inf
        return softplus(self.is_entity + logsigmoid(likeliest)).sum((1, 2))

    def probabilities(self, spans: np.ndarray) -> list[float]:
        """Of those of `spans` that are in these windows."""
        window, first, last, label = torch.from_numpy(self._own(spans)).unbind(1)
        has_type = self.has_type(window, first, last)[torch.arange(len(label)), label]
        return (self.is_entity[window, first, last].sigmoid() * has_type.sigmoid()).tolist()

    def above(self, threshold: float) -> Iterator[tuple[int, int, int, int, float]]:
        """Each span and type that is likelier than `threshold`: its window's number, words, type and probability."""
        size = self.is_entity.shape[1]
        logits, pairs = self.is_entity.flatten(1).topk(min(SPANS_PER_WORD, size) * size)
        has_room = torch.arange(pairs.shape[1]) < SPANS_PER_WORD * self.words[:, None]
        window, rank = ((logits.sigmoid() > threshold) & has_room).nonzero(as_tuple=True)
        first, last = pairs[window, rank] // size, pairs[window, rank] % size
        scores = logits[window, rank, None].sigmoid() * self.has_type(window, first, last).sigmoid()
        span, label = (scores > threshold).nonzero(as_tuple=True)
        columns = (self.windows[window[span].numpy()], first[span], last[span], label, scores[span, label])
        return zip(*(column.tolist() for column in columns), strict=True)


def _running_sums(values: Tensor) -> Tensor:
    """Over the words of [windows, words, outputs]. Torch's `cumsum` is not deterministic on a GPU, as `exact` needs."""
    with torch.autocast(values.device.type, enabled=False):  # 16 bits would lose the difference of two large sums
        return values.new_ones(values.shape[1], values.shape[1]).tril() @ values


def _rotated(vectors: Tensor) -> Tensor:
    """Rotary positions (Su et al., 2021), by which a dot product also knows how far apart its two words are."""
    half, count_to = PAIR_SIZE // 2, partial(torch.arange, dtype=vectors.dtype, device=vectors.device)
    angles = count_to(vectors.shape[1])[:, None] * 10_000 ** (-count_to(half) / half)
    (x, y), cos, sin = vectors.split(half, -1), angles.cos(), angles.sin()
    return torch.cat([x * cos - y * sin, x * sin + y * cos], -1)


def pairs_in(logits: Tensor, batch: Batch) -> Iterator[Pairs]:
    """The batch's windows, in groups of similar length. Its picks are each word's first and last token."""
    words, by_word = np.array(batch.picks_per_window) // 2, logits.unflatten(0, (-1, 2))
    edges = np.cumsum(words) - words
    bounds = np.maximum(SHORT, 2 ** np.ceil(np.log2(words.clip(1)))).astype(int)
    for bound in np.unique(bounds[words > 0]):
        alike, at_once = np.flatnonzero((bounds == bound) & (words > 0)), max(1, PAIRS_AT_ONCE // bound**2)
        for windows in np.split(alike, range(at_once, len(alike), at_once)):
            rows = edges[windows, None] + np.minimum(np.arange(words[windows].max()), words[windows, None] - 1)
            vectors = by_word.index_select(0, batch.tensor(rows.ravel(), torch.long)).unflatten(0, rows.shape)
            yield Pairs(vectors, batch.tensor(words[windows]), windows)
