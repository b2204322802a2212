"""Signs that a task's training data was read as something that its owner cannot have meant."""

from collections.abc import Collection, Iterator
from typing import Protocol, runtime_checkable

from lockstep.tasks.base import Task
from lockstep.tasks.labels import MISSING
from lockstep.tasks.survey import ENOUGH_ROWS, Doubt, folded, surveyed_rows

CERTAIN_SEPARATORS = ("#", "\n", "\t")  # doccano writes the first
POSSIBLE_SEPARATORS = (" / ", " + ", " & ", " - ", "/", "+", "&", " ", "::", ":", "__", "~", "^")
LABELS_PER_ROW = 0.8


@runtime_checkable
class HasDoubts(Protocol):
    def doubts(self) -> list[Doubt]:
        """What else looks wrong in the survey of the training data."""


def doubts_about(task: Task) -> list[Doubt]:
    """`doctor` lists them, and a grave one stops `train`."""
    annotation = task.reader(task.spec).annotation
    doubts = task.doubts() if isinstance(task, HasDoubts) else []
    if annotation in ("label", "labels"):
        doubts += _about_labels(task)
    if annotation == "labels":
        doubts += _about_label_lists(task)
    if annotation != "values":
        doubts += _about_spellings(task)
    return doubts


def _about_spellings(task: Task) -> Iterator[Doubt]:
    """Reading merges such labels where a cell is a name or a list of names. Tags and columns are left to the user."""
    spellings: dict[str, str] = {}
    for label in () if task.spec.labels else task.labels:
        if (other := spellings.setdefault(folded(label), label)) != label:
            finding = f"the labels {other[:80]!r} and {label[:80]!r} differ only in case or spacing"
            yield Doubt("labels", f"{finding}. Spell them alike, or list both in tasks.{task.name}.labels.", grave=True)
            return


def _about_labels(task: Task) -> Iterator[Doubt]:
    key, rows, counts = f"tasks.{task.name}", surveyed_rows(task.spec, task.survey), task.survey.counts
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


def _about_label_lists(task: Task) -> Iterator[Doubt]:
    key, rows, counts = f"tasks.{task.name}", surveyed_rows(task.spec, task.survey), task.survey.counts
    unlisted = [label for label in counts if label not in (task.spec.labels or ())]
    if rows >= ENOUGH_ROWS and (everywhere := [label for label, count in counts.items() if count == rows]):
        finding = f"every row has the label {everywhere[0][:80]!r}, so its F1 is 1 with nothing learnt"
        yield Doubt("labels", f"{finding}. Check {key}.label and `separator`.", grave=True)
    if joined := joined_label(unlisted, counts, CERTAIN_SEPARATORS + POSSIBLE_SEPARATORS):
        finding = f"the label {joined[0][:80]!r} looks like several labels joined"
        yield Doubt("labels", f"{finding}. To split it, set {key}.separator: {joined[1]!r}. To keep it, set `labels`.")


def joined_label(
    labels: Collection[str], known: Collection[str], separators: Collection[str]
) -> tuple[str, str] | None:
    """One of `labels` that consists of `known` labels and one of the `separators`, with that separator."""
    for separator in separators:
        for label in labels:
            if separator in label and all(part.strip() in known for part in label.split(separator)):
                return label, separator
    return None
