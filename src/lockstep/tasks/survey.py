"""What a run found in a task's data, and what it decided. Both are saved with the model."""

import copy
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

from lockstep.doc import Doc
from lockstep.tasks.spec import TaskSpec, Truncation

STREAM_SAMPLE = 100_000  # rows surveyed of a stream that states its own length
ENOUGH_ROWS = 10  # fewer rows prove nothing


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
