"""The noise of a validation: its rows are dealt into parts, and two models are compared on each part."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from lockstep.data.holdout import groups_of_rows
from lockstep.data.loading import Feeds
from lockstep.scoring import PARTS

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


def parts_of_rows(feeds: Feeds) -> dict[str, np.ndarray]:
    """For each set, each row's part."""
    return {name: deal(groups_of_rows(feed)) for name, feed in feeds.items()}
