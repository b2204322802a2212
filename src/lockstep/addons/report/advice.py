"""What to fix in a task's data, in a sentence each."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from lockstep.data.feeds import TaskFeed
from lockstep.tasks.base import higher_is_better

NAMED = 5  # labels in one sentence
FEW_ROWS = 20  # of a label in training
WEAK_F1 = 0.7
OFTEN = 3  # times that two labels are confused
WIDE = 0.1  # an interval of a score from 0 to 1


def advice_on(
    title: str,
    feed: TaskFeed,
    interval: list[float] | None,
    labels: dict[str, dict[str, Any]],
    confusions: Counter[tuple[str, str]],
) -> Iterator[str]:
    """From one scored set, with the `interval` of its main score, the scores of its `labels` and their `confusions`."""
    task = feed.task
    if interval and higher_is_better(task) and (width := interval[1] - interval[0]) > WIDE:
        yield (
            f"{title} is small: its {len(feed):,} rows leave {task.metric} uncertain by about ±{width / 2:.2f}. "
            f"Four times as many {'distinct texts' if task.spec.split_by is None else 'values in split_by'} "
            "would halve that."
        )

    counts = task.survey.counts
    weak = sorted((scores["f1"], label) for label, scores in labels.items() if scores["f1"] < WEAK_F1)
    if rare := [f"{_quoted(label)} ({counts[label]})" for _, label in weak if counts.get(label, FEW_ROWS) < FEW_ROWS]:
        yield f"These labels score badly on {title}, and have few training rows. Label more of: {_listed(rare)}."

    pairs = Counter[tuple[str, str]]()
    for (true, predicted), count in sorted(confusions.items()):
        if true != predicted and true in labels and predicted in labels:
            pairs[min(true, predicted), max(true, predicted)] += count
    often = [f"{_quoted(a)} and {_quoted(b)} ({n:,} times)" for (a, b), n in pairs.most_common(NAMED) if n >= OFTEN]
    if often and len(labels) > 2:
        yield f"Check that the data tells these labels apart. On {title}, the model confuses {'; '.join(often)}."


def _quoted(label: str) -> str:
    return f"“{label[:60]}”"


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - NAMED:,} more" if len(items) > NAMED else ""
    return ", ".join(items[:NAMED]) + more
