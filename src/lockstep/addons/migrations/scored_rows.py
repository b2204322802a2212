"""The rows of a fold's table. Up to release 3, a multi-label task's `statistics` were states of stock torchmetrics."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from torchmetrics import Metric

from lockstep.scoring import new_metrics
from lockstep.tasks.base import Task
from lockstep.tasks.scores import ClassCounts, Mean

SIDES = {"tp": (0, 1, 2), "fp": (1,), "fn": (2,), "tn": ()}  # of `ClassCounts.counts`: right, predicted and true
MEAN_STATES = {"correct": "mean_value", "total": "weight"}


def upgraded_rows(rows: Iterator[dict[str, Any]], task: Task) -> Iterator[dict[str, Any]]:
    """Rows that are in today's form stay as they are."""
    metrics = new_metrics(task)
    for row in rows:
        yield row | {"statistics": json.dumps([_upgraded(metrics, *each) for each in json.loads(row["statistics"])])}


def _upgraded(metrics: Mapping[str, Metric], score: str, state: str, places: Any, values: list[Any]) -> list[Any]:
    metric = metrics.get(score)
    if isinstance(metric, ClassCounts) and state in SIDES:
        classes = places if metric.classes > 1 else [0] * len(places)  # micro F1 counts all labels as one
        places = [side * metric.classes + number for side in SIDES[state] for number in classes]
        return [score, "counts", places, values * len(SIDES[state])]
    return [score, MEAN_STATES.get(state, state) if isinstance(metric, Mean) else state, places, values]
