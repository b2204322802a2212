"""A long sentence as overlapping windows, each of which answers for the words that have the most context in it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from lockstep.doc import Span
from lockstep.tasks.batch import Example
from lockstep.tasks.tokenizer import Tokenizer


def tokens_of_words(tokenizer: Tokenizer, words: Iterable[str], room: int) -> dict[str, list[int]]:
    """The ids of each of `words`: at least one, and at most the `room` of a window."""
    distinct = list(set(words))
    # The space makes byte-level tokenizers treat each word as they would inside a sentence.
    pieces = tokenizer.pieces([f" {word}" for word in distinct])
    return {word: ids[:room] or [tokenizer.unknown] for word, ids in zip(distinct, pieces, strict=True)}


def overlapping(sizes: Sequence[int], room: int, overlap: int) -> Iterator[tuple[range, range]]:
    """For each window, the words that it holds and those that it tags. Each word is tagged once.

    Args:
        sizes: Each word's number of tokens, from 1 to `room`.
        room: The most tokens in a window.
        overlap: The most tokens that a window shares with the next. They part the shared words in the middle.
    """
    edges = [0, *accumulate(sizes)]
    start = first = 0
    while (stop := bisect_right(edges, edges[start] + room) - 1) < len(sizes):
        following = bisect_left(edges, max(edges[stop] - overlap, edges[stop + 1] - room))
        middle = bisect_left(edges, (edges[following] + edges[stop]) / 2)
        if middle > first:
            yield range(start, stop), range(first, middle)
        start, first = following, middle
    yield range(start, stop), range(first, stop)


class WordWindows(NamedTuple):
    """A text's words, and the windows that hold them. In an example, each word's first and last token is picked."""

    words: np.ndarray  # [words, 2]: their offsets in the text
    ranges: list[tuple[int, int]]  # for each window, its first word and the one after its last

    @classmethod
    def of(cls, example: Example) -> "WordWindows":
        """Those from which `to_example` made the `example`."""
        picked = np.reshape(example.offsets, (-1, 2))[::2].astype(int)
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
