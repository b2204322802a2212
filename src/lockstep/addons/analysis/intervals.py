"""95% intervals, from the jackknife: how far a score moves when each unit of rows is left out in turn."""

import math
from collections.abc import Callable

import numpy as np
from scipy import stats
from torchmetrics import Metric

from lockstep.addons.analysis.statistics import LEFT_OUT, Tally
from lockstep.addons.analysis.units import Units, effective_number

LEVEL = 0.95
Z = float(stats.norm.ppf((1 + LEVEL) / 2))
TINY = 1e-9  # less is rounding

Interval = tuple[float, float]


def wilson(share: float, cases: float) -> Interval:
    """Wilson's interval for a share of `cases`, which need not be a whole number."""
    spread = Z**2 / cases
    half = math.sqrt(share * (1 - share) * spread + spread**2 / 4)
    low, high = ((share + spread / 2 + side * half) / (1 + spread) for side in (-1, 1))
    return float(max(0.0, min(low, share))), float(min(1.0, max(high, share)))


def share_interval(right: np.ndarray, units: Units) -> Interval:
    """For the share of the rows in `units` that are true in `right`. It is Wilson's, or wider if there are groups."""
    counted, rows = units.of_row != LEFT_OUT, int(units.rows.sum())
    hits = np.bincount(units.of_row[counted], right[counted])
    share = float(hits.sum() / rows)
    if not units.are_grouped or len(units) == 1:
        return wilson(share, units.groups)
    half = _margin((hits.sum() - hits) / (rows - units.rows) - share, units)
    return wilson(share, min(rows, _cases(share, half, units.independent(rows), rows - int(hits.sum()))))


def interval(tally: Tally, units: Units, name: str, chances: int, mistakes: int) -> Interval | None:
    """The interval of the score `name`. None if the rows are too few to tell.

    A score with two bounds gets Wilson's interval for the number of cases that would give its standard error. So the
    interval stays within the bounds, and is wider away from them. An error, such as a loss, gets a log-normal one.

    The model had that many `chances` to fail, and `mistakes` is the number of its wrong rows.
    """
    value, metric = tally.score(name), tally.metrics.get(name)
    half = _margin(_shifts(lambda kept: tally.score(name, kept), units), units)
    if (lowest := _lowest(metric, value)) is not None:
        width = 1 - lowest
        share = min(1.0, max(0.0, (value - lowest) / width))
        low, high = wilson(share, _cases(share, half / width, units.independent(chances), mistakes))
        return lowest + low * width, lowest + high * width
    if not half > 0:
        return None
    if value > 0 and half < 10 * value and (metric is None or metric.higher_is_better is False):
        return value * math.exp(-half / value), value * math.exp(half / value)
    return value - half, value + half


def change_interval(
    before: Tally, after: Tally, units: Units, name: str, chances: int, changed: int
) -> Interval | None:
    """The interval of the score `name` in `after` minus that in `before`. None if the rows are too few to tell.

    `changed` is the number of units whose part of the score differs. A few of them say little about how many more
    there may be, so the variance is that of one more (Agresti and Min, 2005).
    """

    def change(kept: np.ndarray | None) -> float:
        return after.score(name, kept) - before.score(name, kept)

    value, half = change(None), _margin(_shifts(change, units), units) * math.sqrt(1 + 1 / max(1, changed))
    if math.isnan(half):
        return None
    lowest = _lowest(after.metrics.get(name), before.score(name), after.score(name))
    if lowest is None:
        return value - half, value + half
    most = 1 - lowest  # that the score can rise or fall
    share = min(1.0, max(0.0, (1 + value / most) / 2))
    if half > TINY and share * (1 - share) > TINY:
        low, high = wilson(share, share * (1 - share) * (2 * most * Z / half) ** 2)
        return most * (2 * low - 1), most * (2 * high - 1)
    reach = most * wilson(0, units.independent(chances))[1]  # all rows agree, and that share of others may not
    return max(-most, value - reach), min(most, value + reach)


def _shifts(score: Callable[[np.ndarray], float], units: Units) -> np.ndarray:
    """For each unit, how far a score moves without it. `score` gets a mask of the units to use."""
    return np.array([score(kept) for kept in ~np.eye(len(units), dtype=bool)]) - score(np.ones(len(units), bool))


def _margin(shifts: np.ndarray, units: Units) -> float:
    """Half the width of a symmetric interval, or NaN if it cannot be told."""
    known = np.isfinite(shifts)
    if known.sum() < 2:
        return math.nan
    count, rest = len(units), 1 - units.rows / units.rows.sum()
    observed = count * np.mean((rest * shifts**2)[known])
    # A few texts with many copies may all be right by luck. They could have gone wrong as the other texts do.
    of_one_row = np.mean(((rest * shifts) ** 2 / units.squared_copies)[known])
    expected = of_one_row * units.squared_copies.sum() * count / (count - 1)
    freedom = max(1.0, effective_number(units.texts) - 1)
    return float(math.sqrt(max(observed, expected)) * stats.t.ppf((1 + LEVEL) / 2, freedom))


def _cases(share: float, half: float, fewest: float, mistakes: int) -> float:
    """The number of independent cases that would give `share` the margin `half`.

    A model with no `mistakes` does not show whether rows fail together, so it gets only the `fewest` that the set can
    be worth. That caution fades over the first few mistakes.
    """
    if not (half > TINY and share * (1 - share) > TINY):
        return fewest
    cases, caution = share * (1 - share) * (Z / half) ** 2, 1 / (1 + mistakes) ** 2
    return min(cases, 1 / ((1 - caution) / cases + caution / fewest))


def _lowest(metric: Metric | None, *values: float) -> float | None:
    """The worst value of a score whose best is 1. None for any other score, or if one of `values` is out of range."""
    if metric is None or metric.plot_upper_bound != 1 or metric.higher_is_better is False:
        return None
    lowest = metric.plot_lower_bound
    return lowest if lowest is not None and all(lowest - TINY <= value <= 1 + TINY for value in values) else None
