"""A long sentence as overlapping windows, each of which tags the words that have the most context in it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate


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
