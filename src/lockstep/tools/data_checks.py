"""Checks of data that is readable, but may not teach or measure what its owner thinks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from lockstep.data.feeds import TaskFeed
from lockstep.data.prepare import Splits
from lockstep.readers.rows import Row
from lockstep.tasks.base import Task
from lockstep.tasks.survey import STREAM_SAMPLE

OVERLAP_FAULT = 0.2  # share of a validation or test set
TRUNCATION_WARNING = 0.05
RARE_LABEL = 3


class Verdict(NamedTuple):
    level: Literal["ok", "warning", "FAULT"]
    subject: str
    finding: str


def inspect_data(splits: Splits) -> Iterator[Verdict]:
    """A verdict on each task's labels, truncation, and overlap between training and held-out rows."""
    for name, feed in splits["train"].items():
        doubts = feed.task.doubts()
        for doubt in doubts:
            yield Verdict("FAULT" if doubt.grave else "warning", f"{name}: {doubt.subject}", doubt.finding)
        if any(doubt.grave for doubt in doubts):
            continue  # the other checks would only report its effects
        if feed.task.labels and feed.survey.counts:
            yield _labels(feed.task)
        cut = f"{feed.truncated:.1%} of rows are cut at {feed.task.max_length} tokens"
        if feed.truncated > TRUNCATION_WARNING:
            yield Verdict("warning", f"{name}: truncation", f"{cut}; raise tasks.{name}.max_length")
        else:
            yield Verdict("ok", f"{name}: truncation", cut)
        for split in ("val", "test"):
            for key, held in splits[split].items():
                if held.task is feed.task:
                    yield _overlap(f"{key}: {split} overlap", feed, held)


def _labels(task: Task) -> Verdict:
    subject, counts = f"{task.name}: labels", dict(zip(task.labels, task.label_counts(), strict=True))
    spellings = defaultdict(list)
    for label in counts:
        spellings[" ".join(label.casefold().split())].append(label)
    if alike := [labels for labels in spellings.values() if len(labels) > 1]:
        return Verdict("warning", subject, f"{alike[0]} differ only in case or spacing")
    if rare := [label for label, count in counts.items() if count < RARE_LABEL]:
        return Verdict("warning", subject, f"{len(rare)} occur under {RARE_LABEL} times, such as {rare[0]!r}")
    commonest = max(counts.values()) / max(1, sum(counts.values()))
    return Verdict("ok", subject, f"{len(counts)} labels; the commonest has {commonest:.0%}")


def _overlap(subject: str, train: TaskFeed, held: TaskFeed) -> Verdict:
    inputs = len(train.task.input_fields(train.task.spec))

    def keys(feed: TaskFeed) -> Iterator[int]:
        rows: Iterator[Row] = islice(feed.rows, STREAM_SAMPLE if feed.rows.streaming else None)
        return (hash(" ".join(str(row.values[:inputs]).casefold().split())) for row in rows)

    unseen = Counter(keys(held))
    total = unseen.total()
    seen = sum(unseen.pop(key, 0) for key in keys(train))
    finding = f"{seen:,} of {total:,} rows are also in the training data"
    if seen > OVERLAP_FAULT * total:
        return Verdict("FAULT", subject, f"{finding}, so the score would flatter the model")
    return Verdict("warning" if seen else "ok", subject, finding)
