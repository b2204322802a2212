"""The windows of a text whose words are each read at their first and their last token."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from lockstep.doc import Span
from lockstep.tasks.batch import Example
from lockstep.tasks.tokenizer import Tokenizer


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
