"""What a set's table of rows shows: what is confused, the worst errors, and how far the confidence can be trusted."""

import heapq
from collections import Counter
from typing import NamedTuple

import numpy as np

from lockstep.evaluation.explainer import explainer_of
from lockstep.evaluation.table import Table
from lockstep.storage.table_files import Record
from lockstep.tasks.base import Task

WORST = 10
CURVE_POINTS = 100
MIN_CURVE_ROWS = 20


class Findings(NamedTuple):
    confusions: Counter[tuple[str, str]]  # by true and predicted label
    worst: list[Record]  # the wrong rows with the highest loss, as `Table.explained_rows` gives them


def findings_in(table: Table, task: Task) -> Findings:
    explainer, confusions = explainer_of(task), Counter[tuple[str, str]]()
    for row in table.explained_rows() if task.labels else ():
        if "truth" in row:
            confusions.update(explainer.confusions(row["truth"], row["prediction"]))
    wrong = (row for row in table.explained_rows() if row["wrong"])
    return Findings(confusions, heapq.nlargest(WORST, wrong, key=lambda row: row["loss"] or 0.0))


def accuracy_by_share(table: Table) -> list[tuple[float, float]]:
    """For a task with a `confidence`: if it answers only its surest rows, their share and the accuracy on them."""
    if "confidence" not in table.columns or len(table) < MIN_CURVE_ROWS:
        return []
    confidence = np.array([*table.cells("confidence")], float)
    right = ~np.fromiter(table.cells("wrong"), bool)[np.argsort(-confidence, kind="stable")]
    answered = np.unique(np.linspace(0, len(right), CURVE_POINTS + 1).round().astype(int))
    answered = answered[answered >= MIN_CURVE_ROWS / 2]
    return list(zip((answered / len(right)).tolist(), (right.cumsum()[answered - 1] / answered).tolist(), strict=True))
