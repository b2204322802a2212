"""Divide a global batch among ranks and micro-batches. The division never changes the result."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass


def balance(costs: Sequence[int], bins: int, capacity: int) -> list[list[int]]:
    """Deal positions into bins of at most `capacity`, costliest first, each to the lightest bin with room."""
    contents: list[list[int]] = [[] for _ in range(bins)]
    lightest = [(0, index) for index in range(bins)]
    for position in sorted(range(len(costs)), key=lambda position: -costs[position]):
        load, index = heapq.heappop(lightest)
        contents[index].append(position)
        if len(contents[index]) < capacity:
            heapq.heappush(lightest, (load + costs[position], index))
    return [sorted(positions) for positions in contents]


@dataclass(frozen=True)
class Split:
    """One rank's view of the layout."""

    rank: int = 0
    ranks: int = 1
    micro_batches: int = 1
    micro_batch_size: int | None = None

    @classmethod
    def fitting(cls, batch_size: int, rank: int, ranks: int, micro_batch_size: int | None) -> "Split":
        """The split with the fewest micro-batches that holds `batch_size` examples."""
        micro_batches = math.ceil(batch_size / (ranks * (micro_batch_size or batch_size)))
        return cls(rank, ranks, micro_batches, micro_batch_size)

    def __call__(self, costs: Sequence[int]) -> list[list[int]]:
        """This rank's positions in the global batch, per micro-batch. Spare micro-batches are empty."""
        size = self.micro_batch_size or len(costs)
        mine = balance(costs, self.ranks, size * self.micro_batches)[self.rank]
        needed = math.ceil(len(mine) / size)
        parts = balance([costs[position] for position in mine], needed, size)
        return [[mine[i] for i in part] for part in parts] + [[] for _ in range(self.micro_batches - needed)]
