"""The reader for a list of labels, and how it finds what stands between them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lockstep.addons.multilabel.label_cells import SEPARATORS, Marks, ReadsLabelCells
from lockstep.addons.multilabel.settings import SeparatorKey
from lockstep.doc import Doc
from lockstep.readers.base import DocReader, Record, read_cell
from lockstep.readers.columns import Column
from lockstep.readers.labels import LabelReader
from lockstep.readers.unannotated import ANNOTATOR, by_annotator
from lockstep.tasks.labels import ENOUGH_ROWS, Doubt, Survey, surveyed_rows

if TYPE_CHECKING:
    from lockstep.tasks.base import Task

CERTAIN_SEPARATORS = ("#", "\n", "\t")  # doccano writes the first
POSSIBLE_SEPARATORS = (" / ", " + ", " & ", " - ", "/", "+", "&", " ", "::", ":", "__", "~", "^")


@dataclass(eq=False)
class LabelListReader(LabelReader, ReadsLabelCells):
    """Fills `Doc.labels` with any number of labels."""

    found_separator: str = ""  # one more separator between labels, which the training data showed

    annotation = "labels"
    label_names = ("label", "labels", "tags", "cats", "accept")
    takes = ("skip_labels", "label_columns", "separator")
    marks = "labels"

    @property
    def separators(self) -> tuple[str, ...]:
        stated = SeparatorKey.of(self.spec).separator
        return (stated,) if stated else (*SEPARATORS, *self.found_separator)

    @property
    def key(self) -> str:
        return f"{super().key} {self.separators}"

    def learn_from(self, survey: Survey) -> dict[str, Any]:
        listed = set(self.spec.labels or ())
        found = survey.counts.keys() - listed
        joined = joined_label(found, listed or found, CERTAIN_SEPARATORS)
        return {"separator": joined[1]} if joined and not SeparatorKey.of(self.spec).separator else {}

    def given(self, survey: Survey) -> DocReader:
        return replace(self, found_separator=survey.separator)

    def side_columns(self) -> tuple[list[Column], list[Column]]:
        return [], [ANNOTATOR] if self.labelled and not isinstance(self.spec.label_column, tuple) else []

    def prepared(self, records: Iterator[Record], file: str) -> Iterator[Record]:
        return super().prepared(by_annotator(records) if self.labelled else records, file)

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        labels = read_cell("label", self.cells.several, cell)
        doc.labels, doc.meta.unmarked = list(labels), labels.absent if isinstance(labels, Marks) else None
        return True

    def doubts_about(self, task: Task) -> Iterator[Doubt]:
        key, rows, counts = f"tasks.{task.name}", surveyed_rows(task.spec, task.survey), task.survey.counts
        unlisted = [label for label in counts if label not in (task.spec.labels or ())]
        if rows >= ENOUGH_ROWS and (everywhere := [label for label, count in counts.items() if count == rows]):
            finding = f"every row has the label {everywhere[0][:80]!r}, so its F1 is 1 with nothing learnt"
            yield Doubt("labels", f"{finding}. Check {key}.label and `separator`.", grave=True)
        if joined := joined_label(unlisted, counts, CERTAIN_SEPARATORS + POSSIBLE_SEPARATORS):
            finding = f"the label {joined[0][:80]!r} looks like several labels joined"
            remedy = f"To split it, set {key}.separator: {joined[1]!r}. To keep it, set `labels`."
            yield Doubt("labels", f"{finding}. {remedy}")


def joined_label(
    labels: Collection[str], known: Collection[str], separators: Collection[str]
) -> tuple[str, str] | None:
    """One of `labels` that consists of `known` labels and one of the `separators`, with that separator."""
    for separator in separators:
        for label in labels:
            if separator in label and all(part.strip() in known for part in label.split(separator)):
                return label, separator
    return None
