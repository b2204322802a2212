"""Signs that a task's training data was read as something that its owner cannot have meant."""

from collections.abc import Iterator
from typing import NamedTuple

from lockstep.data.label_fields import CERTAIN_SEPARATORS, POSSIBLE_SEPARATORS, joined_label
from lockstep.data.prepare import STREAM_SAMPLE
from lockstep.readers.rows import Shape
from lockstep.tasks.base import MISSING, Task
from lockstep.tasks.ranking import UNRANKED

ENOUGH_ROWS = 10  # fewer rows prove nothing
ONE_WORD = 1.2  # mean words per sentence
ENDLESS = 1000  # mean words per sentence
LABELS_PER_ROW = 0.8


class Doubt(NamedTuple):
    """What looks wrong, and the key that settles it. If it is `grave`, scores on this data mean nothing."""

    subject: str
    finding: str
    grave: bool = False


def doubts_about(task: Task) -> list[Doubt]:
    """The doubts that the survey of the training data raises. It reads no file."""
    if _rows(task) >= ENOUGH_ROWS and task.survey.traits.get(UNRANKED, 0) > _rows(task) / 2:
        finding = "most queries have one candidate, or only equally relevant ones, so any order is right"
        remedy = f"Put each query's rows next to each other, and check tasks.{task.name}.group"
        return [Doubt("candidates", f"{finding}. {remedy}.", grave=True)]
    if task.label_shape is Shape.TAGS:
        return list(_about_tags(task))
    return list(_about_labels(task)) if task.label_shape in (Shape.LABEL, Shape.LABELS) else []


def _rows(task: Task) -> int:
    """How many rows the labels were counted in."""
    return min(task.survey.rows, STREAM_SAMPLE) if task.spec.rows else task.survey.rows


def _about_labels(task: Task) -> Iterator[Doubt]:
    key, rows, counts = f"tasks.{task.name}", _rows(task), task.survey.counts
    unlisted = [label for label in counts if label not in (task.spec.labels or ())]
    if missing := [label for label in unlisted if MISSING.fullmatch(label)]:
        yield Doubt(
            "labels",
            f"{sum(counts[label] for label in missing):,} rows have the label {' or '.join(map(repr, missing))}. "
            f"If that means unlabelled, set {key}.skip_labels: {missing}. If it is a class, list it in `labels`.",
        )
    if rows >= ENOUGH_ROWS and len(unlisted) > LABELS_PER_ROW * rows and sum(counts.values()) < 1.5 * len(counts):
        finding = f"{len(counts):,} labels in {rows:,} rows, so nearly every row has its own"
        yield Doubt("labels", f"{finding}. Check {key}.label, or for numbers set `kind: regression`.", grave=True)
    if task.label_shape is not Shape.LABELS:
        return
    if rows >= ENOUGH_ROWS and (everywhere := [label for label, count in counts.items() if count == rows]):
        finding = f"every row has the label {everywhere[0][:80]!r}, so its F1 is 1 with nothing learnt"
        yield Doubt("labels", f"{finding}. Check {key}.label and `separator`.", grave=True)
    if joined := joined_label(unlisted, counts, CERTAIN_SEPARATORS + POSSIBLE_SEPARATORS):
        finding = f"the label {joined[0][:80]!r} looks like several labels joined"
        yield Doubt("labels", f"{finding}. To split it, set {key}.separator: {joined[1]!r}. To keep it, set `labels`.")


def _about_tags(task: Task) -> Iterator[Doubt]:
    key, rows, counts = f"tasks.{task.name}", _rows(task), task.survey.counts
    words = sum(counts.values())
    if rows >= ENOUGH_ROWS and words < ONE_WORD * rows:
        remedy = f"If each row is one word, set {key}.group to the column that names its sentence"
        yield Doubt("sentences", f"nearly all {rows:,} sentences have one word. {remedy}.", grave=True)
    elif words > ENDLESS * rows:
        remedy = f"If the file does not mark their ends with blank lines, set {key}.group"
        yield Doubt("sentences", f"the sentences have {words // rows:,} words on average. {remedy}.")
    if all(label.lstrip("-").isdecimal() for label in task.labels):
        remedy = f"For entity F1, give their names in order, as in {key}.labels: [O, B-PER, I-PER]"
        yield Doubt("labels", f"the tags are numbers, so they are scored word by word. {remedy}.")
    if rows >= ENOUGH_ROWS and len(counts) == 1:
        yield Doubt("labels", f"every word has the tag {next(iter(counts))[:80]!r}. Check {key}.label.", grave=True)
    elif words >= 10 * ENOUGH_ROWS and len(counts) > words / 4:
        finding = f"{len(counts):,} tags on {words:,} words"
        yield Doubt("labels", f"{finding}. Check that {key}.label names the tags and not the words.", grave=True)
