"""What one read through a task's data found, and signs that it was read as something its owner cannot have meant."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from lockstep.readers.unannotated import EMPTY_STRETCH, IF_UNANNOTATED

if TYPE_CHECKING:
    from lockstep.tasks.base import Task

STREAM_SAMPLE = 100_000  # rows surveyed of a stream that states its own length
# What spreadsheets, data frames and data sets write where a row has no label.
MISSING = re.compile(r"-1|-9+|-100|#(N/A|[A-Z/0]+[!?])|<NA>|None|(?i:n/?a|nan|null)|\\N|\?")
CERTAIN_SEPARATORS = ("#", "\n", "\t")  # doccano writes the first
POSSIBLE_SEPARATORS = (" / ", " + ", " & ", " - ", "/", "+", "&", " ", "::", ":", "__", "~", "^")

NO_SPANS = "has an empty list of spans"  # a trait

ENOUGH_ROWS = 10  # fewer rows prove nothing
ONE_WORD = 1.2  # mean words per sentence
ENDLESS = 1000  # mean words per sentence
LABELS_PER_ROW = 0.8


@dataclass
class Survey:
    """What one read through a source found. The training source's survey is saved with the model."""

    fingerprint: str = ""
    rows: int = 0
    skipped: int = 0  # rows with an empty label, and those in `skipped_for`
    counts: dict[str, int] = field(default_factory=dict)  # how often each label occurs
    first_seen: dict[str, str] = field(default_factory=dict)  # each label's first file and line
    traits: dict[str, int] = field(default_factory=dict)  # how many rows have each of the kind's traits
    mean: float = 0.0  # of labels that are numbers
    std: float = 0.0
    means: list[float] = field(default_factory=list)  # in their place, if a label has several targets
    stds: list[float] = field(default_factory=list)
    rows_per_target: list[int] = field(default_factory=list)
    grades: list[float] = field(default_factory=list)  # the lowest and the highest relevance of a candidate
    weighted_counts: dict[str, float] = field(default_factory=dict)  # like `counts`, if rows have weights
    remarks: dict[str, int] = field(default_factory=dict)  # how many rows the reader mended, in each way
    separator: str = ""  # what joins labels in this data, besides the usual separators
    seed: int | None = None  # of the run that held out a `val` share, if that was an earlier one
    skipped_for: dict[str, int] = field(default_factory=dict)  # how many rows were skipped for each other reason
    texts: str = ""  # a hash of every row's first input, by which a file is known after it has grown
    held_out: str = ""  # the rows that a `val` share holds out, as `HeldOutRows.text`
    held_share: float = 0.0  # that share
    inherited: list[str] = field(default_factory=list)  # labels of an earlier model's task that this data lacks
    forerunner: dict[str, Any] | None = None  # that task, as it was saved, if this one has other labels
    prototypes: bool = False  # whether the task has a `PrototypeHead`, as one with few rows for each label gets


class Doubt(NamedTuple):
    """What looks wrong, and the key that settles it. If it is `grave`, scores on this data mean nothing."""

    subject: str
    finding: str
    grave: bool = False


def folded(text: str) -> str:
    """What is left of a text if case and spacing do not count."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def surveyed_rows(task: "Task") -> int:
    """How many rows the labels and traits were counted in."""
    return min(task.survey.rows, STREAM_SAMPLE) if task.spec.rows else task.survey.rows


def doubts_about_spellings(task: "Task") -> Iterator[Doubt]:
    """Reading merges such labels where a cell is a name or a list of names. Tags and columns are left to the user."""
    spellings: dict[str, str] = {}
    for label in () if task.spec.labels else task.labels:
        if (other := spellings.setdefault(folded(label), label)) != label:
            finding = f"the labels {other[:80]!r} and {label[:80]!r} differ only in case or spacing"
            yield Doubt("labels", f"{finding}. Spell them alike, or list both in tasks.{task.name}.labels.", grave=True)
            return


def doubts_about_labels(task: "Task") -> Iterator[Doubt]:
    key, rows, counts = f"tasks.{task.name}", surveyed_rows(task), task.survey.counts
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


def doubts_about_label_lists(task: "Task") -> Iterator[Doubt]:
    key, rows, counts = f"tasks.{task.name}", surveyed_rows(task), task.survey.counts
    unlisted = [label for label in counts if label not in (task.spec.labels or ())]
    if rows >= ENOUGH_ROWS and (everywhere := [label for label, count in counts.items() if count == rows]):
        finding = f"every row has the label {everywhere[0][:80]!r}, so its F1 is 1 with nothing learnt"
        yield Doubt("labels", f"{finding}. Check {key}.label and `separator`.", grave=True)
    if joined := joined_label(unlisted, counts, CERTAIN_SEPARATORS + POSSIBLE_SEPARATORS):
        finding = f"the label {joined[0][:80]!r} looks like several labels joined"
        yield Doubt("labels", f"{finding}. To split it, set {key}.separator: {joined[1]!r}. To keep it, set `labels`.")


def doubts_about_tags(task: "Task") -> Iterator[Doubt]:
    key, rows, counts = f"tasks.{task.name}", surveyed_rows(task), task.survey.counts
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


def doubts_about_empty_rows(task: "Task") -> Iterator[Doubt]:
    empty, rows = task.survey.traits.get(NO_SPANS, 0), surveyed_rows(task)
    if empty >= ENOUGH_ROWS and empty > rows / 2 and EMPTY_STRETCH not in task.survey.remarks:
        yield Doubt("labels", f"{empty:,} of {rows:,} rows have no entity. {IF_UNANNOTATED}.")


def joined_label(
    labels: Collection[str], known: Collection[str], separators: Collection[str]
) -> tuple[str, str] | None:
    """One of `labels` that consists of `known` labels and one of the `separators`, with that separator."""
    for separator in separators:
        for label in labels:
            if separator in label and all(part.strip() in known for part in label.split(separator)):
                return label, separator
    return None
