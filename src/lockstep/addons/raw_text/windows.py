"""The windows of a text whose words are each read at their first and their last token."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lockstep.doc import Span
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.tokenizer import Tokenizer


class WordWindows(NamedTuple):
    """A text's words, and the windows that hold them. In an example, each word's first and last token is picked."""

    words: np.ndarray  # [words, 2]: their offsets in the text
    ranges: list[tuple[int, int]]  # for each window, its first word and the one after its last

    @classmethod
    def of(cls, example: Example) -> "WordWindows":
        """Those from which `to_example` made the `example`."""
        picked = np.reshape(example.offsets, (-1, 2))[::2].astype(int)
        if len(example.lengths) == 1:
            return cls(picked, [(0, len(picked))])
        _, firsts, numbers = np.unique(picked[:, 0], return_index=True, return_inverse=True)
        edges = np.searchsorted(example.picks, [0, *accumulate(example.lengths)]) // 2
        starts = np.append(numbers, 0)[edges[:-1]]
        return cls(picked[firsts], list(zip(starts.tolist(), (starts + np.diff(edges)).tolist(), strict=True)))

    def words_of(self, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last word of each of `spans`."""
        first = np.searchsorted(self.words[:, 1], [span.start for span in spans], "right")
        return first, np.searchsorted(self.words[:, 0], [span.end for span in spans]) - 1

    def to_example(self, tokenizer: Tokenizer, tokens: Sequence[Sequence[int]]) -> Example:
        """An example with no target, from each word's `tokens`. Its weight is the number of words in its windows."""
        windows = []
        for start, stop in self.ranges:
            edges = pairwise(accumulate(map(len, tokens[start:stop]), initial=0))
            picks = [pick for first, after in edges for pick in (first, after - 1)]
            windows.append(tokenizer.window([token for word in tokens[start:stop] for token in word], picks=picks))
        example = Example.of(windows, weight=sum(stop - start for start, stop in self.ranges))
        example.offsets = np.concatenate([self.words[start:stop] for start, stop in self.ranges]).repeat(2, 0).ravel()
        return example


class Group(NamedTuple):
    """Windows of a batch whose pairs are scored together. Their items, words or entities, are padded to one length."""

    windows: np.ndarray  # their numbers in the batch
    items: np.ndarray  # [windows, most items]: the items' numbers in the batch. A window's last one pads it.
    is_real: np.ndarray  # which of those are no padding


def groups_of(sizes: np.ndarray, small: int, pairs_at_once: int) -> Iterator[Group]:
    """The windows that have items, in groups of similar size.

    Args:
        sizes: Each window's number of items.
        small: Windows up to this size are padded together, and larger ones by powers of two.
        pairs_at_once: The most pairs in a group, unless one window has more.
    """
    starts = np.cumsum(sizes) - sizes
    bounds = np.where(sizes > 0, np.maximum(small, 2 ** np.ceil(np.log2(sizes.clip(1)))), 0)
    for bound in np.unique(bounds[bounds > 0]):
        alike = np.flatnonzero(bounds == bound)
        at_once = max(1, pairs_at_once // sizes[alike].max() ** 2)
        for windows in (alike[start : start + at_once] for start in range(0, len(alike), at_once)):
            places, own = np.arange(sizes[windows].max()), sizes[windows, None]
            yield Group(windows, starts[windows, None] + np.minimum(places, own - 1), places < own)


def sum_over_windows(parts: Iterable[tuple[np.ndarray, Tensor]], logits: Tensor, batch: Batch) -> Tensor:
    """A batch's loss, from `parts` that each have some windows' numbers and a loss for each number."""
    zeros = losses = logits.new_zeros(len(batch.lengths))
    for windows, own in parts:
        losses = losses.index_add(0, batch.tensor(windows), own)
    if losses is zeros:  # it needs a gradient all the same
        losses = losses + logits[:0].sum()
    return batch.weighted_sum(losses, batch.windows_per_example)
