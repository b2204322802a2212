"""95% intervals, from the jackknife: how far a score moves when each example is left out in turn."""

import math
from collections.abc import Callable

import numpy as np
from scipy import stats
from torchmetrics import Metric

from lockstep.addons.analysis.statistics import LEFT_OUT, Tally
from lockstep.seeds import generator_for

LEVEL = 0.95
MAX_UNITS = 400  # a larger set is left out in that many random groups, which estimates the same variance
LARGE_SET, UNITS_OF_LARGE_SET = 50_000, 50  # its interval is narrow, and each of its scores is slow

Interval = tuple[float, float]


def units_for(counted: np.ndarray) -> np.ndarray:
    """For each row, the unit that it is left out with. `counted` is false for a row that is no part of the score."""
    units, rows = np.full(len(counted), LEFT_OUT), int(counted.sum())
    units[counted] = generator_for("units").permutation(rows) % (UNITS_OF_LARGE_SET if rows > LARGE_SET else MAX_UNITS)
    return units


def margin(score: Callable[[np.ndarray], float], units: int) -> float:
    """Half the width of a symmetric interval, or NaN if it cannot be told. `score` gets a mask of the units to use."""
    values = np.array([score(kept) for kept in ~np.eye(units, dtype=bool)])
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return math.nan
    return float(values.std() * math.sqrt(units - 1) * stats.t.ppf((1 + LEVEL) / 2, units - 1))


def wilson(share: float, cases: float) -> Interval:
    """Wilson's interval for a share of `cases`, which need not be a whole number."""
    spread = stats.norm.ppf((1 + LEVEL) / 2) ** 2 / cases
    half = math.sqrt(share * (1 - share) * spread + spread**2 / 4)
    low, high = ((share + spread / 2 + side * half) / (1 + spread) for side in (-1, 1))
    return float(max(0.0, min(low, share))), float(min(1.0, max(high, share)))


def interval(tally: Tally, name: str, value: float, cases: int) -> Interval | None:
    """The interval of the score `name`, which is `value`. None if the rows are too few to tell.

    A score with two bounds gets Wilson's interval for the number of cases that would give its standard error. So the
    interval stays within the bounds, and is wider away from them. An error, such as a loss, gets a log-normal one.

    `cases` is how many chances the model had to fail. It counts if the score is at a bound, and so cannot vary.
    """
    half = margin(lambda kept: tally.score(name, kept), len(tally.rows))
    metric = tally.metrics.get(name)
    if (lowest := _lowest(metric)) is not None and lowest - 1e-9 <= value <= 1 + 1e-9:
        width = 1 - lowest
        share = min(1.0, max(0.0, (value - lowest) / width))
        variance = share * (1 - share)
        if variance > 1e-9 and half > 1e-9:
            low, high = wilson(share, variance * (stats.norm.ppf((1 + LEVEL) / 2) * width / half) ** 2)
        else:
            low, high = wilson(share, cases)
        return min(value, lowest + low * width), max(value, lowest + high * width)
    if not half > 0:
        return None
    if value > 0 and half < 10 * value and (metric is None or metric.higher_is_better is False):
        return value * math.exp(-half / value), value * math.exp(half / value)
    return value - half, value + half


def _lowest(metric: Metric | None) -> float | None:
    """The worst value of a score whose best is 1, or None for any other score."""
    if metric is None or metric.plot_upper_bound != 1 or metric.higher_is_better is False:
        return None
    return metric.plot_lower_bound
