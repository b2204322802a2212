"""Scores in float64, with memory that grows in line with the number of classes.

The stock torchmetrics compute in float32, and build a matrix of classes by classes at each update.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torchmetrics import MeanMetric, Metric
from torchmetrics.utilities import dim_zero_cat

from lockstep.errors import suggest

if TYPE_CHECKING:
    from lockstep.tasks.base import Task


class Mean(MeanMetric):
    """The base of scores that are a mean over examples or tokens."""

    higher_is_better: Any = True
    plot_lower_bound: Any = 0.0  # torchmetrics' names for a score's range, which its interval stays within
    plot_upper_bound: Any = 1.0


class ClassCounts(Metric):
    """The base of scores that follow from how often each class was right, predicted and true."""

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = 0.0, 1.0
    counts: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(3, num_classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, true: Tensor) -> None:
        """Each holds a class's number per row. `predicted` may instead hold a row of logits."""
        predicted = predicted.argmax(1) if predicted.dim() > true.dim() else predicted
        for row, classes in zip(self.counts, (true[predicted == true], predicted, true), strict=True):
            row += classes.flatten().bincount(minlength=len(row))


class Accuracy(ClassCounts):
    def compute(self) -> Tensor:
        right, _, true = self.counts.double().sum(1)
        return right / true


class F1(ClassCounts):
    """The `positive` class's for two classes, and otherwise the mean over those that are true or predicted."""

    def __init__(self, num_classes: int, positive: int = 1) -> None:
        super().__init__(num_classes)
        self.positive = positive

    def compute(self) -> Tensor:
        right, predicted, true = self.counts.double()
        scores = 2 * right / (predicted + true)
        return scores[self.positive].nan_to_num() if len(scores) == 2 else scores.nanmean()


def positive_class(task: "Task", binary: bool) -> int:
    """The class whose F1 a `binary` task reports: the option `positive`, or else the rarer one in training.

    The commoner one's would be high for a model that always gives the same answer. Release 2 took the last.
    """
    if (given := task.options.get("positive")) is not None:
        if not binary:
            raise task.error("options.positive", "it chooses between two classes, and this task's f1 covers all.")
        if str(given) not in task.label_ids:
            raise task.error("options.positive", f"{given!r:.60} is no label. {suggest(given, task.labels)}")
        return task.label_ids[str(given)]
    if not binary or task.spec.release == 2:
        return 1
    task.check_labels(task.survey)
    first, last = task.label_counts()
    return 0 if first < last else 1


def note_on_positive_class(task: "Task", positive: int) -> str:
    key = f"tasks.{task.name}.options.positive"
    return f"The f1 of {task.name} is that of the label {task.labels[positive]!r}. {key} chooses the label."


class Matthews(ClassCounts):
    """It is 0 when either side holds one class only."""

    plot_lower_bound = -1.0

    def compute(self) -> Tensor:
        right, predicted, true = self.counts.double()
        total = true.sum()
        spread = (total**2 - true @ true) * (total**2 - predicted @ predicted)
        return (right.sum() * total - true @ predicted) / spread.sqrt().clamp(min=1)


class Correlation(Metric):
    """Pearson's, or Spearman's if `ranked`. NaN when either side is constant."""

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = -1.0, 1.0
    pairs: list[Tensor]

    def __init__(self, ranked: bool = False) -> None:
        super().__init__()
        self.ranked = ranked
        self.add_state("pairs", default=[], dist_reduce_fx="cat")

    def update(self, predicted: Tensor, true: Tensor) -> None:
        self.pairs.append(torch.stack([predicted, true], dim=1))

    def compute(self) -> Tensor:
        predicted, true = dim_zero_cat(self.pairs).T
        return torch.tensor(correlation(predicted, true, self.ranked), dtype=torch.float64)


def correlation(predicted: Tensor, true: Tensor, ranked: bool) -> float:
    if not len(true) or any(side.max() == side.min() for side in (predicted, true)):
        return np.nan
    sides = [side.numpy(force=True) for side in (predicted, true)]
    return float(np.corrcoef(*(map(stats.rankdata, sides) if ranked else sides))[0, 1])


def ranks_of(relevant: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The ranks, from 1 and in order, of the items with the scores `relevant` among those with the scores `others`.

    A tie counts against the relevant item.
    """
    return np.arange(1, len(relevant) + 1) + np.array([(~(others < score)).sum() for score in -np.sort(-relevant)])


def score_of(name: str, scores: np.ndarray, grades: np.ndarray, depth: float = np.inf) -> float:
    """One query's score as `trec_eval` defines it. Items with a grade above 0 are relevant, and nDCG gains that grade.

    A tie counts against the higher grade. Items ranked below `depth` are missed.
    """
    relevant = grades > 0
    if not relevant.any():
        return 0.0
    ranks = ranks_of(scores[relevant], scores[~relevant])
    gains = grades[relevant][np.lexsort((grades[relevant], -scores[relevant]))]
    found, best = ranks[ranks <= depth], np.arange(1, min(len(ranks), depth) + 1)
    ideal = (np.sort(gains)[::-1][: len(best)] / np.log2(best + 1)).sum()
    by_name = {
        "ndcg": (gains[ranks <= depth] / np.log2(found + 1)).sum() / ideal,
        "mrr": (1 / found[:1]).sum(),
        "map": (np.arange(1, len(found) + 1) / found).sum() / len(ranks),
        "recall": len(found) / len(ranks),
        "accuracy": ranks[0] == 1,
    }
    return float(by_name[name])
