"""The table that a threshold for `abstain` is fitted on. A run saves it, so that another accuracy needs no training."""

import math
from pathlib import Path
from typing import NamedTuple, Self
from zipfile import BadZipFile

import numpy as np

from lockstep.addons.confidence.calibration import Threshold
from lockstep.errors import InputError
from lockstep.files import replacing

ANSWERS = "abstaining"  # the tables' folder in a run's
MIN_ROWS = 50  # of validation. A fit to fewer follows their noise.


class Answers(NamedTuple):
    """A task's answers to the validation rows and the out-of-scope texts that are new to the model."""

    confidence: np.ndarray
    right: np.ndarray
    texts: np.ndarray  # a number that copies share
    in_scope: np.ndarray  # false for a text of `out_of_scope`
    sources: np.ndarray  # the fingerprints of the files

    def __str__(self) -> str:
        rows, others = self.in_scope.sum(), (~self.in_scope).sum()
        return f"{rows:,} validation rows" + (f" and {others:,} out-of-scope texts" if others else "")

    def threshold(self, accuracy: float) -> Threshold:
        value, best = fit_threshold(self.confidence, self.right, accuracy, self.texts)
        return Threshold(value, self.sources.tolist(), math.floor(best * 1000) / 1000)

    def save(self, run_dir: Path, task: str) -> None:
        with replacing(run_dir / ANSWERS / f"{task}.npz") as partial, partial.open("wb") as file:
            np.savez(file, **self._asdict())

    @classmethod
    def load(cls, run_dir: Path, task: str) -> Self | None:
        if not (path := run_dir / ANSWERS / f"{task}.npz").exists():
            return None
        try:
            with np.load(path, allow_pickle=False) as saved:
                return cls(**saved)
        except (OSError, EOFError, BadZipFile, TypeError, ValueError):
            raise InputError(f"{path} is damaged. Restore it from a copy.") from None


def rows_needed(accuracy: float) -> int:
    """With fewer validation rows, not even a model that gets them all right can show `accuracy`."""
    return max(MIN_ROWS, math.ceil(accuracy / (1 - accuracy) - 1e-6))


def fit_threshold(
    confidence: np.ndarray, right: np.ndarray, accuracy: float, texts: np.ndarray | None = None
) -> tuple[float, float]:
    """The lowest threshold above which the rows show `accuracy`, or else 1. And the highest accuracy that any shows.

    Rows show the accuracy that is one standard error below their own, by Wilson's formula. Without that margin, the
    threshold would follow their luck, and new rows would miss the accuracy more often than not. For the margin, rows
    with the same number in `texts` count as one.
    """
    texts = np.arange(len(right)) if texts is None else texts
    _, of_row, copies = np.unique(texts, return_inverse=True, return_counts=True)
    counted = confidence > 0
    values, places = np.unique(confidence[counted], return_inverse=True)
    columns = (None, right[counted], 1 / copies[of_row][counted])
    rows, hits, distinct = (np.bincount(places, each)[::-1].cumsum()[::-1] for each in columns)
    hits = hits * distinct / rows
    shown = (hits + 0.5 - np.sqrt(hits * (distinct - hits) / distinct + 0.25)) / (distinct + 1)
    reached = np.flatnonzero(shown >= accuracy - 1e-12)
    if not len(reached):
        return 1.0, float(shown.max(initial=0))
    # If every row is answered, an input that is stranger than all of them still is not.
    below = values[reached[0] - 1] if reached[0] else values[0] * 0.99
    return float(below + values[reached[0]]) / 2, float(shown.max())
