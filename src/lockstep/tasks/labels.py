"""A task's labels, what else a run found in its data, and what it decided. All are saved with the model."""

from __future__ import annotations

import copy
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from lockstep.doc import Doc
from lockstep.errors import InputError, suggest
from lockstep.seeds import seed_for
from lockstep.tasks.spec import TaskSpec, Truncation

if TYPE_CHECKING:
    from lockstep.tasks.base import Task
    from lockstep.tasks.spec import TaskSpec

STREAM_SAMPLE = 100_000  # rows surveyed of a stream that states its own length
ENOUGH_ROWS = 10  # fewer rows prove nothing
UNSEEN = -100  # the target for a label that the model lacks. PyTorch's losses ignore it by default.
NOT_SCORED = -(2**62)  # in place of a row's true class, if the scores leave the row out
NEARLY_ALL = 0.9
MAX_NAMED = 5  # labels in one message

# What spreadsheets, data frames and data sets write where a row has no label.
MISSING = re.compile(r"-1|-9+|-100|#(N/A|[A-Z/0]+[!?])|<NA>|None|(?i:n/?a|nan|null)|\\N|\?")


@dataclass
class Survey:
    """What one read through a set found."""

    fingerprint: str = ""  # of its source
    texts: str = ""  # a hash of every row's first input, by which a file is known after it has grown
    rows: int = 0
    skipped: int = 0  # rows with an empty label, and those in `skipped_for`
    skipped_for: dict[str, int] = field(default_factory=dict)  # how many rows were skipped for each other reason
    remarks: dict[str, int] = field(default_factory=dict)  # how many rows the reader mended, in each way
    counts: dict[str, int] = field(default_factory=dict)  # how often each label occurs
    weighted_counts: dict[str, float] = field(default_factory=dict)  # like `counts`, if rows have weights
    first_seen: dict[str, str] = field(default_factory=dict)  # the first file and line of each label and remark
    shortest_first: list[int] = field(default_factory=list)  # the numbers of many `text` columns, by their length
    categories: list[int] = field(default_factory=list)  # those of them whose long cells repeat, as products' names do
    separator: str = ""  # what joins labels in this data, besides the usual separators
    means: list[float] = field(default_factory=list)  # of each target, for labels that are numbers
    stds: list[float] = field(default_factory=list)
    rows_per_target: list[int] = field(default_factory=list)
    statistics: dict[str, Any] = field(default_factory=dict)  # the fields of the kind's `Statistics`
    inherited: list[str] = field(default_factory=list)  # labels of an earlier model's task that this data lacks
    previous_task: dict[str, Any] | None = None  # that task, as it was saved, if this one has other labels

    @property
    def all_rows(self) -> int:
        return self.rows + self.skipped


@dataclass
class Statistics:
    """What a kind counts in its data. A kind that has a subclass of this as its `Statistics` gets it filled.

    Each field of a subclass is a number, a list, or a mapping that ends in numbers, such as a `Counter`.
    """

    def add(self, doc: Doc) -> None:
        """Count one labelled document."""

    @classmethod
    def of(cls, survey: Survey) -> Self:
        return cls(
            **{each.name: survey.statistics[each.name] for each in fields(cls) if each.name in survey.statistics}
        )


@dataclass
class Decisions:
    """What a run chose for a task, where its keys left a choice. None is a choice that is still to be made.

    A saved model and a resumed run keep these, so they behave alike under a Lockstep with other defaults.
    """

    max_length: int
    truncate: Truncation = False
    metric: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # all of them, with the defaults
    held_out: str = ""  # the rows that a `val` share holds out, as `RowMask.text`
    held_share: float = 0.0  # that share
    prototypes: bool | None = None  # whether the task has a `PrototypeHead`
    name_rows: bool | None = None  # whether its labels' names are training rows too
    filled_in: bool | None = None  # whether the earlier model adds the old labels that its rows lack
    rehearsed: list[dict[str, Any]] | None = None  # for each earlier run's training file, what it takes of that
    pooling: str | None = None  # of a head that reads whole texts
    pretrained_output: bool | None = None  # whether the output layer trains at the rate of pretrained weights
    of_kind: dict[str, Any] = field(default_factory=dict)  # the kind's own, such as where it cuts words

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        return cls(**copy.deepcopy(dict(saved)))


class Doubt(NamedTuple):
    """What looks wrong in the data, and the key that settles it. If it is `grave`, scores on this data mean nothing."""

    subject: str
    finding: str
    grave: bool = False


def folded(text: str) -> str:
    """What is left of a text if case and spacing do not count."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def surveyed_rows(spec: TaskSpec, survey: Survey) -> int:
    """How many training rows the labels and statistics were counted in."""
    return min(survey.rows, STREAM_SAMPLE) if spec.rows else survey.rows


class Labels(list[str]):
    """The names, in the order of the outputs.

    Args:
        names: They must differ.
        task: The task's name, for messages.
        by_number: Whether a file may give a label's position, as one does that holds 0 and 1 for named classes.

    Attributes:
        ids: Each name's position.
    """

    def __init__(self, names: Iterable[str] = (), task: str = "", by_number: bool = False) -> None:
        super().__init__(names)
        self.task, self.by_number = task, by_number
        ids = {name: index for index, name in enumerate(self)}
        if len(ids) < len(self):
            raise InputError(f"tasks.{task}.labels: a label is listed twice.")
        # YAML writes these two in lower case, and Python's and pandas' files with a capital.
        self.ids = {name.title(): index for name, index in ids.items() if name in ("true", "false")} | ids
        self._by_folded = {folded(name): name for name in self}

    def lists(self, label: str) -> bool:
        """Whether `label` is one of them, by its exact name or by number."""
        return label in self.ids or (
            self.by_number and label.isdecimal() and len(label) < 10 and int(label) < len(self)
        )

    def name(self, label: str) -> str:
        """The name of a label that a file may give by number, or in other case or spacing. An unknown one stays."""
        if self.lists(label):
            return self[self.ids[label] if label in self.ids else int(label)]
        return self._by_folded.get(folded(label), label)

    def knows(self, label: str) -> bool:
        return self.name(label) in self.ids

    def id(self, label: str, doc: Doc | None = None) -> int:
        """The position of `label`. An unknown one is refused, with the file and line of `doc`."""
        if not self.knows(label):
            where = doc.meta.where if doc else "the training data"
            raise InputError(f"{where}: the label {label[:80]!r} is not in tasks.{self.task}.labels.")
        return self.ids[self.name(label)]

    def class_of(self, label: str) -> int:
        """For scores: the position of `label`, or for an unknown one a negative hash, which a float64 holds exactly."""
        return self.id(label) if self.knows(label) else -1 - seed_for(folded(label)) % 2**52

    def add(self, name: str) -> int:
        """The position of `name`, which is appended if it is new."""
        if name not in self.ids:
            self.ids[name] = len(self)
            self._by_folded.setdefault(folded(name), name)
            self.append(name)
        return self.ids[name]


def labels_of(task: str, spec: TaskSpec, survey: Survey) -> Labels:
    """Those of the key `labels`. Or else those of the training data, and then any that an update keeps."""
    if spec.labels:
        return Labels(spec.labels, task, by_number=not any(name.isdecimal() for name in spec.labels))
    columns = spec.label_column if isinstance(spec.label_column, tuple) else ()
    return Labels([*map(str, columns or _sorted(survey.counts)), *survey.inherited], task)


def _sorted(labels: Iterable[str]) -> list[str]:
    """Whole numbers by value, anything else by name."""
    names = sorted(labels)
    whole = all(name.removeprefix("-").isdecimal() and len(name) < 20 for name in names)
    return sorted(names, key=int) if whole else names


def named_labels(labels: list[str]) -> str:
    """For a message, as in: the label 'a' or 'b' or 7 more."""
    more = f" or {len(labels) - MAX_NAMED:,} more" if len(labels) > MAX_NAMED else ""
    return f"the label {' or '.join(repr(label[:80]) for label in labels[:MAX_NAMED])}{more}"


def _not_listed(task: Task, found: Survey, label: str, noun: str = "label") -> str:
    known = f"tasks.{task.name}.labels" if task.spec.labels else f"{task.name}'s training data"
    return f"{found.first_seen[label]}: the {noun} {label[:80]!r} is not in {known}"


def refuse_unknown_labels(task: Task, found: Survey, among: Iterable[str] | None = None) -> None:
    """Refuse a set with a label that the task lacks. `among` limits that to some of the set's labels."""
    for label in found.counts if among is None else among:
        if not task.labels.lists(label):
            hint = suggest(label, task.labels)
            if MISSING.fullmatch(label):
                hint = f"If it marks an unlabelled row, list it in tasks.{task.name}.skip_labels."
            raise InputError(f"{_not_listed(task, found, label)}. {hint}")


def check_unknown_labels(task: Task, found: Survey, noun: str = "label") -> list[str]:
    """The `check_set` of a kind that scores a label that it lacks as a miss. It counts them in one warning.

    A set is still refused if nearly all its labels are unknown, or if one may mean that a row has no label.
    """
    unknown = [label for label, count in found.counts.items() if count and not task.labels.knows(label)]
    if not unknown:
        return []
    refuse_unknown_labels(task, found, among=filter(MISSING.fullmatch, unknown))
    count, total = sum(found.counts[label] for label in unknown), sum(found.counts.values())
    finding = _not_listed(task, found, unknown[0], noun)
    if others := [repr(label[:80]) for label in unknown[1:MAX_NAMED]]:
        more = f" or {len(unknown) - MAX_NAMED:,} more" if len(unknown) > MAX_NAMED else ""
        finding += f", nor is {' or '.join(others)}{more}"
    is_per_row = task.reader(task.spec).annotation == "label"
    finding += f". {count:,} of {total:,} " + ("rows have such a label" if is_per_row else f"{noun}s are unknown")
    if count >= NEARLY_ALL * total:
        remedy = f"Check that tasks.{task.name}.label names the right column"
        if all(label.isdecimal() for label in unknown):
            remedy += ", and write the labels' names in place of their numbers"
        raise InputError(f"{finding}, so the scores would mean nothing. {remedy}. {suggest(unknown[0], task.labels)}")
    if task.is_out_of_scope(unknown[0]):
        return [f"{finding}. They are out of scope: the scores and the loss leave them out, and rejections count them."]
    return [f"{finding}. They count as wrong, and the loss leaves them out."]


def label_counts(task: Task, weighted: bool = False) -> np.ndarray:
    """How often training has each label. If `weighted`, a row counts by its weight."""
    counts, survey = np.zeros(len(task.labels)), task.survey
    for label, count in (survey.weighted_counts if weighted and survey.weighted_counts else survey.counts).items():
        counts[task.labels.id(label)] += count
    return counts


def class_weights(task: Task) -> np.ndarray:
    """A weight per label, from the task key `class_weights`."""
    given, labels = task.spec.class_weights, task.labels
    if given is None:
        return np.ones(len(labels))
    if isinstance(given, str):
        counts = label_counts(task, weighted=True)
        return counts.sum() / (len(counts) * np.where(counts > 0, counts, 1))
    if isinstance(given, dict):
        for label in given.keys() - labels.ids.keys():
            raise task.error("class_weights", f"{label!r} is no label. {suggest(label, labels)}")
        given = [given.get(label, 1.0) for label in labels]
    if len(given) != len(labels):
        raise task.error("class_weights", f"{len(given)} weights for {len(labels)} labels.")
    return np.array(given)


def positive_class(task: Task, binary: bool) -> int:
    """The class whose F1 a `binary` task reports: the option `positive`, or else the rarer one in training.

    The commoner one's F1 would be high for a model that always gives the same answer.
    """
    if (given := task.options.positive) is not None:
        if not binary:
            raise task.error("options.positive", "it chooses between two classes, and this task's f1 covers all.")
        if str(given) not in task.labels.ids:
            raise task.error("options.positive", f"{given!r:.60} is no label. {suggest(given, task.labels)}")
        return task.labels.ids[str(given)]
    if not binary:
        return 1
    refuse_unknown_labels(task, task.survey)
    first, last = label_counts(task)
    return task.decided.of_kind.setdefault("positive", 0 if first < last else 1)


def note_on_positive_class(task: Task, positive: int) -> str:
    key = f"tasks.{task.name}.options.positive"
    return f"The f1 of {task.name} is that of the label {task.labels[positive]!r}. {key} chooses the label."
