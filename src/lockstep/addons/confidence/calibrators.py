"""Fit a temperature or thresholds to validation logits.

A calibrator keeps integer totals over a fixed grid of candidates. So its memory does not grow with the rows, and
its result does not depend on their order or on which rank saw them.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from lockstep.addons.confidence.calibration import Calibration
from lockstep.tasks.base import Task
from lockstep.tasks.classification import Classification

TEMPERATURES = np.geomspace(0.1, 10, 65)
THRESHOLDS = np.round(1 / (1 + np.exp(-np.arange(-60, 61) / 10)), 4)  # from 0.0025 to 0.9975
DEFAULT_THRESHOLD = 0.5
MIN_CASES = 5  # rows with a label, and rows without it, that a threshold of its own needs
MIN_SKILL = 0.1  # share of the way from the F1 of always saying yes to an F1 of 1
FIXED_POINT = 2**24


class Calibrator(ABC):
    """Sees each validation row once. Calibrators that saw different rows are joined by adding their `totals`."""

    totals: Tensor

    @abstractmethod
    def update(self, logits: Tensor, targets: Sequence[Sequence[float]]) -> None:
        """Count some rows: their float64 logits, and for each the numbers of those true labels that the model has."""

    @abstractmethod
    def fit(self) -> Calibration:
        """The best calibration for the rows that were counted."""


@runtime_checkable
class Calibrated(Protocol):
    """A kind with one logit for each label, whose predictions gain by a temperature or by thresholds."""

    def calibrator(self) -> Calibrator | None:
        """A new calibrator for this task's validation rows, or None to leave the task as it was trained."""


def calibrator_of(task: Task) -> Calibrator | None:
    """The kind's own choice, or else a temperature for a classifier, which never changes which label wins."""
    if isinstance(task, Calibrated):
        return task.calibrator()
    return TemperatureScaling() if isinstance(task, Classification) else None


class TemperatureScaling(Calibrator):
    """Finds the temperature with the lowest cross-entropy (Guo et al., 2017), between 0.1 and 10.

    As in Platt scaling, a target gives 1 / (rows + 2) of its weight to the other classes. Without that, a validation
    set with no errors would drive the temperature to 0.
    """

    def __init__(self) -> None:
        # A gap is a logit minus that of the true class. Summed over rows: the expected gap at each temperature,
        # the mean gap of the other classes, and 1.
        self.totals = torch.zeros(len(TEMPERATURES) + 2, dtype=torch.long)

    def update(self, logits: Tensor, targets: Sequence[Sequence[float]]) -> None:
        logits = logits[[len(target) > 0 for target in targets]]
        gaps = logits - logits.gather(1, torch.tensor([target[0] for target in targets if len(target)]).long()[:, None])
        gaps = gaps[gaps.isfinite().all(1)]
        expected = [((gaps / temperature).softmax(1) * gaps).sum(1) for temperature in TEMPERATURES]
        terms = torch.stack([*expected, gaps.sum(1) / (gaps.shape[1] - 1), gaps.new_ones(len(gaps))])
        self.totals += (terms * FIXED_POINT).round().long().sum(1)

    def fit(self) -> Calibration:
        *expected, others, rows = self.totals.numpy() / FIXED_POINT
        # The loss's slope in 1 / temperature. It falls as the temperature rises, and is 0 at the best one.
        slopes = np.array(expected) - others / (rows + 2)
        if slopes[0] == slopes[-1]:  # all classes have equal logits
            return Calibration()
        best = np.exp(np.interp(0, -slopes, np.log(TEMPERATURES)))
        return Calibration(temperature=float(f"{best:.3g}"))


class ThresholdTuning(Calibrator):
    """Finds each label's threshold with the highest F1.

    A label that is too rare, or that the model has not learnt, gets the one threshold with the highest micro F1.

    Args:
        labels: All of the task's labels, in the order of the logits.
        fixed: Those whose thresholds the user has set. They are left out.
        shared: Give every label the one threshold with the highest micro F1.
    """

    def __init__(self, labels: Sequence[str], fixed: Container[str] = (), shared: bool = False) -> None:
        self.free = {label: index for index, label in enumerate(labels) if label not in fixed}
        self.shared = shared
        # Rows by whether they have the label, by label, and by how many of the candidates they exceed.
        self.totals = torch.zeros(2, len(labels), len(THRESHOLDS) + 1, dtype=torch.long)

    def update(self, logits: Tensor, targets: Sequence[Sequence[float]]) -> None:
        marks = torch.zeros_like(logits, dtype=torch.long)
        for row, target in zip(marks, targets, strict=True):
            row[torch.tensor(target).long()] = 1
        exceeded = torch.bucketize(logits.contiguous(), torch.tensor(THRESHOLDS).logit())
        self.totals.index_put_((marks, torch.arange(logits.shape[1]), exceeded), torch.tensor(1), accumulate=True)

    def fit(self) -> Calibration:
        counts = self.totals.numpy()[:, list(self.free.values())]
        shared = _best_threshold(counts.sum(1), DEFAULT_THRESHOLD)
        found = [shared if self.shared else _best_threshold(own, shared) for own in counts.swapaxes(0, 1)]
        return Calibration(thresholds=dict(zip(self.free, found, strict=True)))


def _best_threshold(counts: np.ndarray, fallback: float) -> float:
    """The candidate with the highest F1. Of equally good ones it is 0.5 if that is one, or else the middle one."""
    negatives, positives = counts.sum(1)
    if min(negatives, positives) < MIN_CASES:
        return fallback
    wrong, right = counts.sum(1, keepdims=True) - counts.cumsum(1)[:, :-1]  # predicted at each candidate
    f1 = 2 * right / (right + wrong + positives)
    always_yes = 2 * positives / (2 * positives + negatives)
    if f1.max() < always_yes + MIN_SKILL * (1 - always_yes):
        return fallback
    best = THRESHOLDS[f1 == f1.max()]
    return DEFAULT_THRESHOLD if DEFAULT_THRESHOLD in best else float(best[len(best) // 2])
