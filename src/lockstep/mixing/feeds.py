"""A feed turns a draw into data. It is all that the loader knows about a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from lockstep.mixing.plan import Draw

Cut = Callable[[Sequence[int], int | None, int | None], list[tuple[list[int], Any]]]


class GlobalBatch(NamedTuple):
    """What a rank must know about a whole step before it takes its own part.

    Attributes:
        ids: The examples' numbers.
        costs: The work of each example, which the split evens out.
        weight: What the summed loss is divided by. It may be a mapping, by each task that trains in the step, in
            which None says that the ranks have to add up their own parts.
        collate: Makes the model's input from positions in this batch.
        cut: Optional. Given positions, the most examples and the most cost, it makes (ids, input) pairs within both
            limits. Without it, micro-batches are limited by their number of examples alone.
    """

    ids: list[int]
    costs: Sequence[int]
    weight: float | Mapping[str, float | None]
    collate: Callable[[Sequence[int]], Any]
    cut: Cut | None = None


class Feed(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    def read(self, draw: Draw) -> Any:
        """Do what has to happen in the main process and in order, such as reading a stream. `load` gets the result."""
        return draw

    @abstractmethod
    def load(self, draw: Any) -> GlobalBatch:
        """It runs in a loader worker, if there are any."""


class DatasetFeed(Feed):
    """Any map-style data set, with examples of equal cost and weight."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None = None) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn or default_collate

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, draw: Draw) -> GlobalBatch:
        ids = draw.ids.tolist()

        def collate(positions: Sequence[int]) -> Any:
            return self.collate_fn([self.dataset[ids[position]] for position in positions])

        return GlobalBatch(ids, [1] * len(ids), len(ids), collate)
