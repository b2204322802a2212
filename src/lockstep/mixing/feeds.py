"""A feed turns a draw into data. It is all that the loader knows about a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from lockstep.mixing.plan import Draw


class GlobalBatch(NamedTuple):
    """What a rank must know about a whole step before it takes its own part."""

    ids: list[int]
    costs: Sequence[int]  # work per example, which the split evens out
    weight: float  # what the summed loss is divided by
    collate: Callable[[Sequence[int]], Any]  # positions in this batch -> the model's input


class Feed(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, draw: Draw) -> GlobalBatch: ...


class DatasetFeed(Feed):
    """Any map-style data set, with examples of equal cost and weight."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None = None) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn or default_collate

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, draw: Draw) -> GlobalBatch:
        ids = draw.ids.tolist()
        return GlobalBatch(
            ids, [1] * len(ids), len(ids), lambda part: self.collate_fn([self.dataset[ids[p]] for p in part])
        )
