"""A long sentence as overlapping windows, each of which tags the words that have the most context in it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from lockstep.tasks.base import Task
from lockstep.tasks.batch import Window
from lockstep.tasks.tokenizer import Tokenizer


def tokens_of_words(tokenizer: Tokenizer, words: Iterable[str], room: int) -> dict[str, list[int]]:
    """The ids of each of `words`: at least one, and at most the `room` of a window."""
    distinct = list(set(words))
    # The space makes byte-level tokenizers treat each word as they would inside a sentence.
    pieces = tokenizer.pieces([f" {word}" for word in distinct])
    return {word: ids[:room] or [tokenizer.unknown] for word, ids in zip(distinct, pieces, strict=True)}


def edge_window(tokenizer: Tokenizer, words: Sequence[Sequence[int]]) -> Window:
    """A window of the words with these ids. It picks each word's first and last token."""
    picks = [pick for start, stop in pairwise(accumulate(map(len, words), initial=0)) for pick in (start, stop - 1)]
    return tokenizer.window([token for word in words for token in word], picks=picks)


def checked_overlap(task: Task, overlap: Any, room: int) -> int:
    """The value of the option `overlap`, limited to half of a window's `room`."""
    if not isinstance(overlap, int) or overlap < 0:
        raise task.error("options.overlap", f"{overlap!r} is not a number of tokens.")
    return min(overlap, room // 2)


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
