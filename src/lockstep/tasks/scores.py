"""Scores in float64. The stock torchmetrics compute Matthews' and Spearman's coefficients in float32."""

from typing import Any

import torch
from scipy import stats
from torch import Tensor
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MulticlassConfusionMatrix
from torchmetrics.utilities import dim_zero_cat


class Mean(MeanMetric):
    """The base of scores that are a mean over examples or tokens."""

    higher_is_better: Any = True


class Matthews(MulticlassConfusionMatrix):
    """In float64, and 0 when either side holds one class only."""

    higher_is_better = True

    def compute(self) -> Tensor:
        matrix = self.confmat.double()
        true, predicted, total = matrix.sum(1), matrix.sum(0), matrix.sum()
        spread = (total**2 - true @ true) * (total**2 - predicted @ predicted)
        return (matrix.trace() * total - true @ predicted) / spread.sqrt().clamp(min=1)


class Correlation(Metric):
    """Pearson's, or Spearman's if `ranked`. NaN when either side is constant."""

    higher_is_better = True
    pairs: list[Tensor]

    def __init__(self, ranked: bool = False) -> None:
        super().__init__()
        self.ranked = ranked
        self.add_state("pairs", default=[], dist_reduce_fx="cat")

    def update(self, predicted: Tensor, true: Tensor) -> None:
        self.pairs.append(torch.stack([predicted, true], dim=1))

    def compute(self) -> Tensor:
        sides = dim_zero_cat(self.pairs).T
        if (sides.amax(1) == sides.amin(1)).any():
            return torch.tensor(torch.nan)
        return torch.tensor((stats.spearmanr if self.ranked else stats.pearsonr)(*sides.numpy(force=True)).statistic)
