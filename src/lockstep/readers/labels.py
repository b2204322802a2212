"""Readers for a label, a list of labels, and numbers. Each is about a whole text or pair."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from lockstep.doc import Doc
from lockstep.readers.base import ANNOTATOR, DocReader, Record, by_annotator, read_cell
from lockstep.readers.cells import UNLABELLED, as_targets
from lockstep.readers.columns import Annotation, Column
from lockstep.readers.label_cells import LabelCells, Marks
from lockstep.readers.lines import peek

SEPARATORS = (",", ";", "|")


class LabelReader(DocReader):
    """Fills `Doc.labels` with one label."""

    annotation: ClassVar[Annotation | None] = "label"
    label_names: ClassVar[tuple[str, ...]] = ("label", "cats", "accept")
    takes: ClassVar[tuple[str, ...]] = ("skip_labels", "label_columns")

    @property
    def separators(self) -> tuple[str, ...]:
        return SEPARATORS

    def prepared(self, records: Iterator[Record], file: str) -> Iterator[Record]:
        if not self.labelled:
            return records
        if isinstance(self.spec.label_column, tuple):
            records = self._with_marks(records, list(map(str, self.spec.label_column)))
        head, records = peek(records)
        cells = [record.label for record in head if not self.is_skipped(record.label)]
        self.cells = LabelCells(cells, self.spec.labels or (), self.separators, several=self.annotation == "labels")
        return records

    def _with_marks(self, records: Iterator[Record], columns: list[str]) -> Iterator[Record]:
        """With a column per label, a row's cells become one, which maps each label to its mark."""
        names = self.spec.labels or ()
        if len(names) != len(columns) or set(names) == set(columns):
            names = columns
        for record in records:
            is_skipped = any(map(self.is_skipped, record.label))
            record.label = UNLABELLED if is_skipped else dict(zip(names, record.label, strict=True))
            yield record

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        if (label := read_cell("label", self.cells.one, cell)) is not None:
            doc.labels = [label]
        return label is not None


@dataclass(eq=False)
class LabelListReader(LabelReader):
    """Fills `Doc.labels` with any number of labels."""

    found_separator: str = ""  # one more separator between labels, which the training data showed

    annotation = "labels"
    label_names = ("label", "labels", "tags", "cats", "accept")
    takes = ("skip_labels", "label_columns", "separator")
    marks = "labels"

    @property
    def separators(self) -> tuple[str, ...]:
        return (self.spec.separator,) if self.spec.separator else (*SEPARATORS, *self.found_separator)

    @property
    def key(self) -> str:
        return super().key + self.found_separator

    def side_columns(self) -> tuple[list[Column], list[Column]]:
        return [], [ANNOTATOR] if self.labelled and not isinstance(self.spec.label_column, tuple) else []

    def prepared(self, records: Iterator[Record], file: str) -> Iterator[Record]:
        return super().prepared(by_annotator(records) if self.labelled else records, file)

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        labels = read_cell("label", self.cells.several, cell)
        doc.labels, doc.meta.unmarked = list(labels), labels.absent if isinstance(labels, Marks) else None
        return True


class ValueReader(DocReader):
    """Fills `Doc.values` with a number, or with one for each of several targets."""

    annotation = "values"
    takes = ("skip_labels", "label_columns")

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        if isinstance(self.spec.label_column, tuple):
            cell = [None if self.is_skipped(each) else each for each in cell]
        doc.values = read_cell("label", as_targets, cell)
        return doc.values is not None
