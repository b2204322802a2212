"""Find a `text` column that gives the label away. The model would score well by it, and fail on new rows."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from lockstep.data.feeds import TaskFeed
from lockstep.data.surveying import ROWS_PER_CATEGORY
from lockstep.doc import Doc
from lockstep.tasks.labels import ENOUGH_ROWS, Doubt
from lockstep.tasks.sequence import SequenceTask

SAMPLE = 2000  # rows
AGREEMENT = 0.95  # the correlation between the labels of rows with the same value
CHANCE = 1e-6  # below this probability, a pattern of empty cells is no accident


def doubts(feed: TaskFeed) -> Iterator[Doubt]:
    """One for each such column, in a sample of the training rows."""
    task, docs = feed.task, feed.docs
    if not isinstance(task, SequenceTask) or len(task.spec.text_columns) < 2:
        return
    step = math.ceil(feed.survey.rows / SAMPLE)
    sample = islice(docs, SAMPLE) if docs.table is None else (docs[at] for at in range(0, len(docs.rows), step))
    rows = list({doc.texts: doc for doc in sample}.values())  # copies of a row agree, whatever its columns hold
    targets, has_numbers = list(_targets(rows)), rows[0].values is not None
    for name, cells in zip(task.spec.text_columns, zip(*(doc.texts for doc in rows), strict=True), strict=False):
        neighbours, filled = _neighbours(cells, has_numbers), np.array([bool(cell.strip()) for cell in cells])
        for subject, target in targets:
            if sign := _sign(target, neighbours, filled):
                remedy = f"Unless it is known before the label is, take it out of tasks.{task.name}.text"
                yield Doubt("columns", f"the column {name!r} gives the label away: {sign} {subject}. {remedy}.")
                break


def _targets(rows: list[Doc]) -> Iterator[tuple[str, np.ndarray]]:
    """For each label, whether each row has it. For each number to predict, its ranks, or -1 if empty."""
    for values in np.array([doc.values or [] for doc in rows], float).T:
        yield "the number to predict", np.where(np.isnan(values), -1, np.unique(values, return_inverse=True)[1])
    for label in sorted({label for doc in rows for label in doc.labels or ()}):
        if (marks := np.array([label in (doc.labels or ()) for doc in rows])).sum() >= ENOUGH_ROWS:
            yield f"the label {label[:80]!r}", marks


def _neighbours(cells: tuple[str, ...], has_numbers: bool) -> np.ndarray:
    """Pairs of rows with the same category, or with adjacent numbers. Ids and free texts have none."""
    distinct: dict[str, int] = {}
    codes = np.array([distinct.setdefault(cell, len(distinct)) for cell in cells])
    shuffled = np.random.default_rng(0).permutation(len(cells))  # the file may be sorted by its label
    if len(distinct) * ROWS_PER_CATEGORY <= len(cells):
        order = shuffled[np.argsort(codes[shuffled], kind="stable")]
        return np.stack([order[:-1], order[1:]])[:, np.diff(codes[order]) == 0]
    try:
        numbers = np.array([float(cell or "nan") for cell in cells])
    except ValueError:
        return np.zeros((2, 0), int)
    order = shuffled[np.argsort(numbers[shuffled], kind="stable")][: np.isfinite(numbers).sum()]
    are_whole = (numbers[order] % 1 == 0).all()
    follow_the_file = abs(np.sign(np.diff(order)).sum()) > len(order) / 2
    if are_whole and (follow_the_file or not has_numbers):  # ids, counted along a sorted file or dealt label by label
        return np.zeros((2, 0), int)
    return np.stack([order[:-1], order[1:]])


def _sign(target: np.ndarray, neighbours: np.ndarray, filled: np.ndarray) -> str:
    """How a column shows `target`, in words that its name follows. Empty if it does not."""
    for state, rows in (("filled", filled), ("empty", ~filled)):
        if target.dtype == bool and target[rows].all() and target.mean() ** rows.sum() < CHANCE:
            return f"it is {state} only in rows with"
    pairs = target[neighbours][:, (target[neighbours] >= 0).all(0)]
    is_tested = pairs.shape[1] >= 2 * ENOUGH_ROWS and pairs.std(1).all()
    return "it alone all but settles" if is_tested and np.corrcoef(pairs)[0, 1] >= AGREEMENT else ""
