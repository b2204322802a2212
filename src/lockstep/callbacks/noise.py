"""The noise of a validation: its rows are dealt into parts, and two models are compared on each part."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np
from torch import Tensor

from lockstep.data.holdout import groups_to_split
from lockstep.mixing import MicroBatch
from lockstep.scoring import Scoreboard

PARTS = 10  # of the validation rows
NO_PART = -1
NOISE_FACTOR = 2.5  # standard errors


def exceeds_noise(gain: float, better: Sequence[float], worse: Sequence[float]) -> bool:
    """Whether one model's `gain` over another passes a paired t-test on their scores for each part of the rows.

    Parts can be too small to show a gain, as one of F1 for a rare class. So half of the whole gain may pass too.
    """
    gains = [one - other for one, other in zip(better, worse, strict=True)]
    return gain > 0 and max(fmean(gains), gain / 2) > NOISE_FACTOR * stdev(gains) / math.sqrt(len(gains))


def deal(groups: np.ndarray) -> np.ndarray:
    """Each row's part, given its group. A group stays in one part, unless there are too few groups to compare."""
    names, numbers = np.unique(groups, return_inverse=True)
    if len(names) < PARTS // 2:
        numbers = np.arange(len(groups))
    # Each round starts one part further, or a file whose labels alternate would give a part only one of them.
    return (numbers + numbers // PARTS) % PARTS


def parts_of_rows(module: Any) -> dict[str, np.ndarray]:
    """For each validation set, each row's part. The rows that validation leaves out have `NO_PART`."""
    parts = {}
    for name, feed in module.data.splits["val"].items():
        groups, _ = groups_to_split([(feed.task, feed.docs)], seed=0)
        parts[name] = deal(groups.of_row[[doc.meta.labelled for doc in feed.docs.with_unlabelled()]])
        parts[name][module.seen_rows.get(name, [])] = NO_PART
    return parts


class PartScores:
    """Observes one validation of `module`, and scores each part by itself. All ranks must call each method."""

    def __init__(self, module: Any, parts: dict[str, np.ndarray]) -> None:
        self.module, feeds = module, module.data.splits["val"]
        self.boards = [
            module.scorer.boards(feeds, {name: _Outside(part, of_row) for name, of_row in parts.items()})
            for part in range(PARTS)
        ]
        for board in (board for boards in self.boards for board in boards.values()):
            board.metrics = {name: metric for name, metric in board.metrics.items() if name == board.task.metric}

    def __call__(self, batch: MicroBatch, logits: Tensor) -> None:
        for boards in self.boards:
            boards[batch.task].update(batch, logits)

    def compute(self) -> list[float]:
        """Each part's `val/score`. There are none if no task that has steps has a validation set."""
        scores = [{name: _scores(board) for name, board in boards.items()} for boards in self.boards]
        return [found.score for found in map(self.module.main_score, scores) if found]


@dataclass(frozen=True)
class _Outside:
    """The rows that are not in one `part`."""

    part: int
    of_row: np.ndarray

    def __contains__(self, row: Any) -> bool:
        return bool(self.of_row[row] != self.part)


def _scores(board: Scoreboard) -> dict[str, Any]:
    """A part may hold only one row or one class, which some torchmetrics warn of, or refuse."""
    with warnings.catch_warnings(action="ignore"), suppress(ValueError):
        return board.compute()
    return {}
