"""The head gives each token a vector. Pairs of entities are scored from those, with no further weights.

For each label, an entity's vector holds two queries: one for when it is a link's head, and one for when it is the tail.
A query is multiplied with three things: the other entity's key; the pair's *arrangement*, which says which of the two
comes first, how far apart they are, and which entities lie between them; and the pair's *context*, which is the maximum
over the words between them, as in SpERT (Eberts and Ulges, 2020). So one pass of the encoder serves any entities.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.addons.raw_text.windows import groups_of
from lockstep.tasks.batch import Batch, Segments

KEY_SIZE = CONTEXT_SIZE = 32
GAPS = (-1, 0, 1, 2, 3, 5, 8, 12, 20, 32)  # the most words between two entities in each class. -1 is an overlap.
MOST_BETWEEN = 3  # more entities between two count as this many
CLASSES = (len(GAPS) + 1, MOST_BETWEEN + 1, 4)  # of each part of an arrangement
ARRANGEMENT_SIZE = 2 * sum(CLASSES)  # once for each order of the two
QUERY_SIZE = KEY_SIZE + ARRANGEMENT_SIZE + CONTEXT_SIZE
UNLABELLED = (CONTEXT_SIZE, KEY_SIZE, KEY_SIZE)  # the outputs before the queries
ROLES = ("head", "tail")
# A logit sums products of the head's outputs, so it would move too fast at the rate that suits a linear head.
# Scaling the outputs slows their learning by as much.
OUTPUT_SCALE = 1 / 3
SIDE_SCALE = KEY_SIZE**-0.25  # of both sides of each product
PAIRS_AT_ONCE = 2**16  # or those of one window, if it has more
FEW = 16  # entities. Windows with up to this many are padded together, and others by powers of two.


def output_names(labels: Sequence[str]) -> list[str]:
    keys = [f"context {number}" for number in range(CONTEXT_SIZE)]
    keys += [f"{role} key {number}" for role in ROLES for number in range(KEY_SIZE)]
    return keys + [f"{role} query {n} of {label}" for role in ROLES for label in labels for n in range(QUERY_SIZE)]


def new_head(hidden_size: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Dropout(0.1), nn.Linear(hidden_size, outputs))


def _one_hot_arrangements() -> np.ndarray:
    """[arrangements, ARRANGEMENT_SIZE]: the vector of each number that `arrangements` gives."""
    head_comes_first, *parts = np.indices((2, *CLASSES)).reshape(1 + len(CLASSES), -1)
    one_hot = [np.eye(2 * size)[part + size * head_comes_first] for part, size in zip(parts, CLASSES, strict=True)]
    return np.concatenate(one_hot, 1)


ARRANGEMENTS = _one_hot_arrangements()


def arrangements(first: np.ndarray, last: np.ndarray, types: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """[windows, heads, tails]: a row of `ARRANGEMENTS` for each pair. The arguments are [windows, entities]."""
    first, last, types, is_real = (each[..., None] for each in (first, last, types, is_real))
    gap = np.maximum(first, first.mT) - np.minimum(last, last.mT) - 1
    precedes = ((last < first.mT) & is_real & is_real.mT).astype(np.float32)
    precedes_its_like = precedes * (types == types.mT)
    # Products count the entities between a pair, in the order of the text.
    between, like_first, like_last = precedes @ precedes, precedes_its_like @ precedes, precedes @ precedes_its_like
    like_head, like_tail = like_first + like_last.mT > 0, like_last + like_first.mT > 0
    between = np.minimum(between + between.mT, MOST_BETWEEN).astype(int)
    head_comes_first = (first < first.mT) | ((first == first.mT) & (last < last.mT))
    parts = (head_comes_first, np.searchsorted(GAPS, gap), between, like_head + 2 * like_tail)
    return np.ravel_multi_index(parts, (2, *CLASSES))


class Contexts(NamedTuple):
    """Where the contexts of a group's pairs are.

    The entities' edges cut the words into pieces. A context is the running maximum over the pieces that follow the
    earlier entity, at the last piece before the later one. So a wide pair costs what a narrow one does.
    """

    following: np.ndarray  # [windows, entities, most pieces]: the pieces after each entity
    places: np.ndarray  # [windows, entities, entities]: each pair's place in the flattened `following`
    exist: np.ndarray  # which pairs have a word between them. The others' context is zeros.

    @classmethod
    def of(cls, start: np.ndarray, stop: np.ndarray, pieces: int) -> "Contexts":
        """From each entity's first piece and the one after its last, as [windows, entities]."""
        entity, start, stop = np.arange(start.size).reshape(*start.shape, 1), start[..., None], stop[..., None]
        between = np.maximum(start, start.mT) - np.minimum(stop, stop.mT)
        most, earlier = max(1, between.max()), np.where(stop < stop.mT, entity, entity.mT)
        return cls((stop + np.arange(most)).clip(max=pieces - 1), earlier * most + (between - 1).clip(0), between > 0)

    def maxima(self, by_piece: Tensor, batch: Batch) -> Tensor:
        """[windows, entities, entities, size], from the maximum of each piece. It is anything where none `exist`."""
        following = by_piece.index_select(0, batch.tensor(self.following.ravel())).unflatten(0, self.following.shape)
        running = following.cummax(2).values.flatten(0, 2)
        return running.index_select(0, batch.tensor(self.places.ravel())).unflatten(0, self.places.shape)


class Pairs(NamedTuple):
    """The pairs in one group of windows. The first three are as in a `Group`, whose items are entities."""

    windows: np.ndarray
    entities: np.ndarray
    is_real: np.ndarray
    contexts: Contexts
    arrangements: np.ndarray


class Entities:
    """The entities in a batch's windows.

    Args:
        sizes: How many each window has. The next arguments list them, window by window.
        first: Each entity's first word, counted through the whole batch.
        last: Each entity's last word.
        types: A number for each entity's type.
        words: How many the batch has.
    """

    def __init__(self, sizes: np.ndarray, first: np.ndarray, last: np.ndarray, types: np.ndarray, words: int) -> None:
        self.first, self.last, self.types = first, last, types
        self._groups = list(groups_of(sizes, FEW, PAIRS_AT_ONCE))
        self._edges = np.unique(np.concatenate([[0, words], first, last + 1]))  # of the pieces

    def pairs(self) -> Iterator[Pairs]:
        for windows, own, is_real in self._groups:
            first, last = self.first[own], self.last[own]
            start, stop = np.searchsorted(self._edges, [first, last + 1])
            contexts = Contexts.of(start, stop, len(self._edges) - 1)
            yield Pairs(windows, own, is_real, contexts, arrangements(first, last, self.types[own], is_real))

    def scored(self, groups: Iterable[Pairs], outputs: Tensor, batch: Batch) -> Iterator[tuple[Pairs, Tensor]]:
        """Each of the `groups` that `pairs` gave, with its logits [windows, heads, tails, labels].

        `outputs` are the head's vectors for each word's first and last token.
        """
        if not self._groups:
            return
        padded = np.concatenate([group.items.ravel() for group in self._groups])
        tokens = batch.tensor(np.concatenate([2 * self.first[padded], 2 * self.last[padded] + 1]))
        vectors = outputs.index_select(0, tokens).unflatten(0, (2, -1)).sum(0) * (OUTPUT_SCALE * SIDE_SCALE / 2)
        by_word = outputs.reshape(-1, 2 * outputs.shape[1])[:, :CONTEXT_SIZE]
        by_piece = Segments(np.diff(self._edges), batch).max(by_word)
        for pairs, own in zip(groups, vectors.split([group.items.size for group in self._groups]), strict=True):
            yield pairs, _logits(pairs, own, by_piece, batch)


def _logits(pairs: Pairs, vectors: Tensor, by_piece: Tensor, batch: Batch) -> Tensor:
    """One product multiplies each entity's queries, for both of its roles, with what it sees of each other entity."""
    windows, size = pairs.entities.shape
    shape = (windows, size, len(ROLES), size, -1)
    _, head_key, tail_key, queries = vectors.split([*UNLABELLED, vectors.shape[1] - sum(UNLABELLED)], 1)
    key = torch.stack([tail_key, head_key]).view(len(ROLES), windows, 1, size, KEY_SIZE).movedim(0, 2)
    by_role = batch.tensor(np.stack([pairs.arrangements, pairs.arrangements.mT], 2).ravel())
    arrangement = batch.tensor(ARRANGEMENTS * SIDE_SCALE, vectors.dtype).index_select(0, by_role)
    factors = batch.tensor(pairs.contexts.exist[..., None] * (OUTPUT_SCALE * SIDE_SCALE), vectors.dtype)
    context = pairs.contexts.maxima(by_piece, batch) * factors
    features = torch.cat([key.expand(shape), arrangement.view(shape), context[:, :, None].expand(shape)], -1)
    products = features.flatten(0, 2).bmm(queries.reshape(windows * size * len(ROLES), -1, QUERY_SIZE).mT)
    as_head, as_tail = products.to(vectors.dtype).view(shape).unbind(2)
    return as_head + as_tail.transpose(1, 2)


class LabelsByPair:
    """Which labels each pair of numbers has, given `triples` of a head's number, a tail's and a label's."""

    def __init__(self, triples: Sequence[tuple[int, int, int]], labels: int) -> None:
        heads, tails, marked = np.array(triples, np.int64).reshape(-1, 3).T
        pairs, rows = np.unique(heads << 32 | tails, return_inverse=True)
        self._pairs = np.append(pairs, np.iinfo(np.int64).max)
        self._table = np.zeros((len(self._pairs), labels), bool)  # its last row is for any other pair
        self._table[rows, marked] = True

    def among(self, numbers: np.ndarray) -> np.ndarray:
        """[windows, heads, tails, labels], for `numbers` [windows, entities]."""
        pairs = numbers[..., None] << 32 | numbers[:, None]
        rows = np.searchsorted(self._pairs, pairs)
        return self._table[np.where(self._pairs[rows] == pairs, rows, -1)]
