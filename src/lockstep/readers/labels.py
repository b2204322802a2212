"""Readers for a label and for numbers. Each is about a whole text or pair."""

from typing import Any, ClassVar

from lockstep.doc import Doc
from lockstep.readers.base import DocReader, Record, read_cell
from lockstep.readers.cells import as_label, as_list, as_targets, parsed, show
from lockstep.registry import extensible


@extensible
class LabelReader(DocReader):
    """Fills `Doc.labels` with one label."""

    annotation: ClassVar[str | None] = "label"

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        if (label := read_cell("label", self.label_in, cell)) is not None:
            doc.labels = [label]
        return label is not None

    def label_in(self, cell: Any) -> str | None:
        """A list or a mapping that is printed into a cell is refused, and not taken for the name of a class."""
        if isinstance(cell, str) and cell.lstrip().startswith("[") and as_list(cell) is not None:
            raise ValueError(f"expected one value, but found {show(cell)}.")
        return as_label(cell[0] if isinstance(cell, list) and len(cell) == 1 else parsed(cell))


class ValueReader(DocReader):
    """Fills `Doc.values` with a number, or with one for each of several targets."""

    annotation = "values"
    takes = ("skip_labels", "label_columns")

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        if isinstance(self.spec.label_column, tuple):
            cell = [None if self.is_skipped(each) else each for each in cell]
        doc.values = read_cell("label", as_targets, cell)
        return doc.values is not None
