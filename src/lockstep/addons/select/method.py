"""Which rows to label: one from each cluster of k-means, in which a row weighs more if the model doubts its answer.

It rounds its inputs and clusters on one thread, so that the last bits of a sum never decide between two rows.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from lockstep.model.inference import Result
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task

TOP_K = 10  # the likeliest labels of a multi-label answer that `expected_errors` reads
DECIMALS = 4


def can_select_for(task: Task) -> bool:
    """Whether a row is one thing to label, as it is not where rows share a query or a context."""
    return task.reader(task.spec).annotation in ("label", "labels", "values", "tags", "links")


def expected_errors(result: Result) -> float:
    """How many of a result's classes, tags, spans or links are wrong or missing, by the model's own probabilities."""
    prediction, score = result["prediction"], result.get("score")
    given = [] if score is None else score if isinstance(score, list) else [score]
    others: dict[Any, float] = result.get("scores", {}) if isinstance(prediction, list) else {}
    return sum(1 - each for each in given) + sum(each for label, each in others.items() if label not in prediction)


def direction(vectors: Iterable[np.ndarray]) -> np.ndarray:
    """One unit vector for a row, from those that its tasks have read."""
    total = sum(vectors, np.zeros(1))
    return (total / (np.linalg.norm(total) or 1)).round(DECIMALS).astype(np.float32)


def chosen_rows(vectors: np.ndarray, errors: np.ndarray, count: int, seed: int) -> list[int]:
    """The numbers of `count` rows, in order. If all `errors` are equal, the rows simply cover the data."""
    if len(vectors) <= count:
        return list(range(len(vectors)))
    from sklearn.cluster import KMeans  # it is slow to import, and only rank 0 needs it
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    weights = (errors.round(DECIMALS) + 10**-DECIMALS) ** 2
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        clusters = KMeans(count, random_state=seed_for(seed, "k-means") % 2**32).fit(vectors, sample_weight=weights)
    distances = np.square(vectors - clusters.cluster_centers_[clusters.labels_]).sum(1)
    by_distance = np.argsort(distances, kind="stable")
    nearest = by_distance[np.unique(clusters.labels_[by_distance], return_index=True)[1]]
    # Rows that the encoder cannot tell apart leave some clusters empty.
    further = np.setdiff1d(np.arange(len(vectors)), nearest)[: count - len(nearest)]
    return sorted([*nearest.tolist(), *further.tolist()])
