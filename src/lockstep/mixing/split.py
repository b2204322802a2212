"""Deal a global batch into pieces of about equal cost. The division changes only the rounding."""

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
    """One rank's view of the layout.

    Attributes:
        rank: This rank's number.
        ranks: How many there are.
        micro_batch_size: The most examples in a micro-batch.
        micro_batch_cost: The most cost in a micro-batch, for feeds that can `cut` by it.
        pieces: A number of pieces that does not depend on `ranks`. The default is one piece per rank.
    """

    rank: int = 0
    ranks: int = 1
    micro_batch_size: int | None = None
    micro_batch_cost: int | None = None
    pieces: int | None = None

    def own_pieces(self, costs: Sequence[int]) -> dict[int, list[int]]:
        """The positions in each of this rank's pieces, by the piece's number. A piece may be empty."""
        count = self.pieces or self.ranks
        even_share = math.ceil(len(costs) / count)
        if self.pieces:
            capacity = even_share
        elif self.micro_batch_size:  # a piece may grow as long as it needs no further micro-batch
            capacity = math.ceil(even_share / self.micro_batch_size) * self.micro_batch_size
        else:
            capacity = len(costs)
        dealt = balance(costs, count, capacity)
        return {number: dealt[number] for number in range(self.rank, count, self.ranks)}
