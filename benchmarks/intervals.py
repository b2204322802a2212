"""How often the 95% intervals cover the truth, on simulated sets whose true score is known.

python -m benchmarks.intervals --sets 200
"""

import argparse
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

from lockstep.addons.analysis.intervals import interval, units_for
from lockstep.addons.analysis.statistics import RowStatistics, Tally
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.scores import F1, Correlation

Draw = Callable[[np.random.Generator, int], np.ndarray]  # rows of a prediction and its truth


def classes(shares: list[float], right: float) -> Draw:
    """A model that is right that often, and otherwise gives any class."""

    def draw(generator: np.random.Generator, rows: int) -> np.ndarray:
        true = generator.choice(len(shares), rows, p=np.array(shares) / sum(shares))
        return np.c_[np.where(generator.random(rows) < right, true, generator.integers(len(shares), size=rows)), true]

    return draw


def correlated(strength: float) -> Draw:
    return lambda generator, rows: generator.multivariate_normal([0, 0], [[1, strength], [strength, 1]], rows)


CASES: dict[str, tuple[Callable[[], Metric], Draw]] = {
    "F1 of a class with a fifth of the rows": (lambda: F1(2), classes([4, 1], 0.8)),
    "Macro F1 of ten unequal classes": (lambda: F1(10), classes(list(range(3, 13)), 0.8)),
    "Pearson, at 0.3": (Correlation, correlated(0.3)),
    "Pearson, at 0.85": (Correlation, correlated(0.85)),
}


def coverage(new_metric: Callable[[], Metric], draw: Draw, rows: int, sets: int) -> float:
    generator = np.random.default_rng(rows)
    truth = float(new_metric()(*torch.from_numpy(draw(generator, 2_000_000)).T))
    task: Any = SimpleNamespace(metrics=lambda: {"score": new_metric()}, metric_inputs=lambda rows, _: [*rows.T])
    statistics, covered = RowStatistics(task), 0
    batch = Batch([Example.of([Window([0], [0])])] * rows)
    for _ in range(sets):
        texts = [json.dumps(row) for row in statistics.of(torch.from_numpy(draw(generator, rows)), batch)]
        tally = Tally(task, [texts], units_for(np.ones(rows, bool)))
        low, high = interval(tally, "score", tally.score("score"), rows // 5)
        covered += low <= truth <= high
    return covered / sets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--rows", type=int, nargs="+", default=[40, 200])
    options = parser.parse_args()
    print("| Score |", *(f"{rows:,} rows |" for rows in options.rows))
    print("| --- |", *("---: |" for _ in options.rows))
    for name, case in CASES.items():
        print(f"| {name} |", *(f"{coverage(*case, rows, options.sets):.1%} |" for rows in options.rows), flush=True)


if __name__ == "__main__":
    main()
