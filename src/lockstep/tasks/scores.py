"""Scores in float64, with memory that grows in line with the number of classes.

The stock torchmetrics compute in float32, and build a matrix of classes by classes at each update.
Each score here says what every single row adds to its states, so any selection of rows can be scored afterwards.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn.functional import pad
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lockstep.doc import Doc
from lockstep.tasks.labels import NOT_SCORED

# By a state's name: what a row adds at some places of the flattened state, or the items that it appends to a list.
RowStates = dict[str, Any]


def unrounded(value: float) -> Any:
    """Fractions add without rounding, so the order of their sum does not matter."""
    return Fraction(value) if math.isfinite(value) else value


class States:
    """What some rows add to the states of one `Score`. The order in which batches are added has no effect."""

    def __init__(self) -> None:
        self.sums: dict[str, dict[int, Any]] = defaultdict(dict)  # by state, and then by place
        self.lists: dict[str, list[tuple[Any, np.ndarray]]] = defaultdict(list)  # each batch's order, and its items

    def add(self, rows: Iterable[RowStates], order: Any = 0) -> None:
        """Add a batch. `order` sorts its items into the states that are lists."""
        items: dict[str, list[Any]] = defaultdict(list)
        for row in rows:
            for name, added in row.items():
                if isinstance(added, list):
                    items[name] += added
                    continue
                sums = self.sums[name]
                for place, value in added.items():
                    sums[place] = sums.get(place, 0) + (unrounded(value) if isinstance(value, float) else value)
        for name, own in items.items():
            self.lists[name].append((order, np.array(own, np.float64)))

    def join(self, other: "States") -> None:
        self.add([other.sums])
        for name, batches in other.lists.items():
            self.lists[name] += batches

    def add_to(self, score: Metric) -> None:
        for name, sums in self.sums.items():
            state = getattr(score, name)
            added = np.zeros(state.numel())
            added[list(sums)] = list(map(float, sums.values()))
            state += torch.from_numpy(added).to(state).view_as(state)
        for name, batches in self.lists.items():
            items = np.concatenate([own for _, own in sorted(batches, key=itemgetter(0))])
            getattr(score, name).append(torch.from_numpy(items))


class Score(Metric):
    """The base of scores whose states are sums over the rows, or lists that the rows add to."""

    higher_is_better: Any = True
    plot_lower_bound: Any = 0.0  # torchmetrics' names for a score's range, which its interval stays within
    plot_upper_bound: Any = 1.0

    def row_states(self, *inputs: Any) -> Iterator[RowStates]:
        """For each example of a batch. `inputs` are what `Task.metric_inputs` gave."""
        raise NotImplementedError

    def update(self, *inputs: Any) -> None:
        states = States()
        states.add(self.row_states(*inputs))
        states.add_to(self)


class Mean(Score):
    """A mean over examples or tokens. `values` maps one example's part of the metric's inputs to what it adds."""

    mean_value: Tensor  # the sum, under the name that torchmetrics gives it
    weight: Tensor

    def __init__(self, values: Callable[..., Sequence[float]]) -> None:
        super().__init__()
        self.values = values
        for name in ("mean_value", "weight"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def row_states(self, *inputs: Any) -> Iterator[RowStates]:
        for own in map(self.values, *inputs):
            yield {"mean_value": {0: float(sum(own))}, "weight": {0: len(own)}}

    def compute(self) -> Tensor:
        return self.mean_value / self.weight


class Perplexity(Mean):
    higher_is_better = False

    def compute(self) -> Tensor:
        return super().compute().exp()


def _counts(classes: int, right: list[int], predicted: list[int], true: list[int]) -> RowStates:
    counts: dict[int, int] = {}
    for side, numbers in enumerate((right, predicted, true)):
        for place in (side * classes + number for number in numbers if number >= 0):
            counts[place] = counts.get(place, 0) + 1
    unknown = [number for number in true if number < 0]
    return {"counts": counts} | ({"unknown": unknown} if unknown else {})


@lru_cache(4096, typed=True)
def _counts_of_row(classes: int, found: int, wanted: int) -> RowStates:
    """Most rows have one of a few such pairs, and each of a classifier's scores asks for it."""
    return {} if wanted == NOT_SCORED else _counts(classes, [found] if found == wanted else [], [found], [wanted])


class ClassCounts(Score):
    """The base of scores that follow from how often each class was right, predicted and true.

    A true class may be a negative number, from `Labels.class_of`. The model lacks such a class, so it is never right.
    """

    counts: Tensor
    unknown: list[Tensor]  # those numbers, each as often as it was true

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.classes = num_classes
        self.add_state("counts", torch.zeros(3, num_classes, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("unknown", default=[], dist_reduce_fx="cat")

    def row_states(self, predicted: Tensor, true: Tensor) -> Iterator[RowStates]:
        """Each holds a class's number per row. `predicted` may instead hold a row of logits."""
        if predicted.dim() > true.dim():
            predicted = predicted.argmax(1)
        pairs = zip(predicted.flatten().tolist(), true.flatten().tolist(), strict=True)
        return (_counts_of_row(self.classes, found, wanted) for found, wanted in pairs)

    def by_class(self) -> Tensor:
        """[3, classes]: how often each was right, predicted and true. Any unknown classes follow the model's."""
        if not len(self.unknown):
            return self.counts.double()
        true = dim_zero_cat(self.unknown).unique(return_counts=True)[1]
        return torch.cat([self.counts, pad(true[None], (0, 0, 2, 0))], dim=1).double()


class Accuracy(ClassCounts):
    def compute(self) -> Tensor:
        right, _, true = self.by_class().sum(1)
        return right / true


class F1(ClassCounts):
    """The `positive` class's for two classes, and otherwise the mean over those that are true or predicted."""

    def __init__(self, num_classes: int, positive: int = 1) -> None:
        super().__init__(num_classes)
        self.positive = positive

    def compute(self) -> Tensor:
        right, predicted, true = self.by_class()
        scores = 2 * right / (predicted + true)
        return scores[self.positive].nan_to_num() if self.classes == 2 else scores.nanmean()


class SetF1(ClassCounts):
    """F1 of the things that are to be found in each document, such as entities or links.

    Args:
        items: Gives a document's things, each as the number of its class and whatever else must be right.
        num_classes: The score is the mean over those that are true or predicted. With one class it is micro F1.
        positive: The only class to score, if there is one.
    """

    def __init__(
        self, items: Callable[[Doc], set[tuple[int, Hashable]]], num_classes: int = 1, positive: int | None = None
    ) -> None:
        super().__init__(num_classes)
        self.items, self.positive = items, positive

    def row_states(self, predicted: Sequence[Doc], true: Sequence[Doc], *_: Any) -> Iterator[RowStates]:  # type: ignore[override]
        for found, wanted in zip(map(self.items, predicted), map(self.items, true), strict=True):
            sides = (sorted(number for number, _ in side) for side in (found & wanted, found, wanted))
            yield _counts(self.classes, *sides)

    def compute(self) -> Tensor:
        right, predicted, true = self.by_class()
        scores = 2 * right / (predicted + true)
        return scores.nanmean() if self.positive is None else scores[self.positive]


class Matthews(ClassCounts):
    """It is 0 when either side holds one class only."""

    plot_lower_bound = -1.0

    def compute(self) -> Tensor:
        right, predicted, true = self.by_class()
        total = true.sum()
        spread = (total**2 - true @ true) * (total**2 - predicted @ predicted)
        return (right.sum() * total - true @ predicted) / spread.sqrt().clamp(min=1)


class Correlation(Score):
    """Pearson's, or Spearman's if `ranked`. NaN when either side is constant."""

    plot_lower_bound = -1.0
    pairs: list[Tensor]

    def __init__(self, ranked: bool = False) -> None:
        super().__init__()
        self.ranked = ranked
        self.add_state("pairs", default=[], dist_reduce_fx="cat")

    def paired(self, predicted: Tensor, true: Tensor) -> Tensor:
        return torch.stack([predicted, true], dim=-1)

    def row_states(self, predicted: Tensor, true: Tensor) -> Iterator[RowStates]:
        return ({"pairs": [pair]} for pair in self.paired(predicted, true).tolist())

    def score(self, pairs: Tensor) -> float:
        predicted, true = pairs.T
        return correlation(predicted, true, self.ranked)

    def compute(self) -> Tensor:
        return torch.tensor(self.score(dim_zero_cat(self.pairs)) if self.pairs else math.nan, dtype=torch.float64)


class SquaredError(Score):
    """The mean. Its states have the names that torchmetrics gives them."""

    higher_is_better, plot_upper_bound = False, None
    sum_squared_error: Tensor
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("sum_squared_error", "total"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def compute(self) -> Tensor:
        return self.sum_squared_error / self.total

    def row_states(self, predicted: Tensor, true: Tensor) -> Iterator[RowStates]:
        return ({"sum_squared_error": {0: error}, "total": {0: 1}} for error in (predicted - true).square().tolist())


class TargetScore(Correlation):
    """The mean over some `targets` of "pearson", "spearman" or "mse", each on the rows that have that target."""

    def __init__(self, name: str, targets: Sequence[int]) -> None:
        super().__init__(ranked=name == "spearman")
        self.name, self.targets = name, list(targets)

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return self.name != "mse"

    def paired(self, predicted: Tensor, true: Tensor) -> Tensor:
        return super().paired(predicted, true)[:, self.targets]

    def score(self, pairs: Tensor) -> float:
        scores = []
        for of_target in pairs.unbind(1):
            predicted, true = of_target[~of_target[:, 1].isnan()].T
            error = float((predicted - true).square().mean())
            scores.append(error if self.name == "mse" else correlation(predicted, true, self.ranked))
        return float(np.mean(scores))


def correlation(predicted: Tensor, true: Tensor, ranked: bool) -> float:
    if not len(true) or any(side.max() == side.min() for side in (predicted, true)):
        return np.nan
    sides = [side.numpy(force=True) for side in (predicted, true)]
    return float(np.corrcoef(*(map(stats.rankdata, sides) if ranked else sides))[0, 1])
