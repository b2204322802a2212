"""Label cells: names, lists of names, 0/1 vectors and mappings from names to 0 or 1."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from lockstep import registry
from lockstep.readers.base import DocReader, Record
from lockstep.readers.cells import UNLABELLED, as_label, as_list, is_scalar, parsed, show
from lockstep.readers.columns import peek

SEPARATORS = (",", ";", "|")
_BITS = {"1": True, "1.": True, "1.0": True, "true": True, "0": False, "0.": False, "0.0": False, "false": False}
_MARKS = _BITS | {"yes": True, "y": True, "x": True, "no": False, "n": False, "": False}
_EMPTY: tuple[Any, ...] = (None, "", [], "[]")


class ReadsLabelCells(DocReader):
    """Extends `LabelReader`, so that a single class may be written in these ways too, or have a column of its own."""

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

    def label_in(self, cell: Any) -> str | None:
        return self.cells.one(cell)


class Marks(list[str]):
    """The labels that a row has, from a cell that also lists the `absent` ones."""

    def __init__(self, marks: dict[str, bool]) -> None:
        super().__init__(label for label, marked in marks.items() if marked)
        self.absent = [label for label, marked in marks.items() if not marked]


class LabelCells:
    """Reads one file's label column.

    `[0, 1]` may be a vector or two label numbers, so the column's first cells, `head`, decide which it holds.
    `names` are the task's `labels`, which name the positions of a vector. `several` allows several labels in a row.
    """

    def __init__(self, head: Sequence[Any], names: Sequence[str], separators: Sequence[str], several: bool) -> None:
        self.names, self.allows_several = names, several
        self.separator = re.compile("|".join(map(re.escape, separators)))
        self.width = self._vector_width([cell for cell in head if cell not in _EMPTY])

    def _vector_width(self, cells: list[Any]) -> int:
        """The length of the column's 0/1 vectors, or 0 if it holds none."""
        vectors = {_bits(cell) for cell in cells}
        widths = {len(vector) for vector in vectors}
        if len(widths) != 1 or widths == {0}:
            return 0
        (width,) = widths
        return width if self._are_vectors(cells, vectors, width) else 0

    def _are_vectors(self, cells: list[Any], vectors: set[tuple[bool, ...]], width: int) -> bool:
        if any(isinstance(cell, str) and cell.strip().isdecimal() for cell in cells):
            # 100 and 101 may be the codes of labels, but a code does not start with 0, as 011 does.
            return self.allows_several and not all(vector[0] for vector in vectors)
        if not all(sum(vector) == 1 for vector in vectors):
            return self.allows_several
        if width == 2:  # [0, 1] may be the labels 0 and 1
            return len(self.names or vectors) == 2
        return True

    def several(self, cell: Any) -> list[str]:
        """A cell's labels."""
        cell = parsed(cell)
        if not is_scalar(cell) and "formats" in registry.addons():
            from lockstep.addons.formats.annotation_tools import taxonomy_labels

            cell = taxonomy_labels(cell) or cell
        if isinstance(cell, dict):
            return self.several(cell["choices"]) if isinstance(cell.get("choices"), list) else _marked(cell)
        if self.width and cell not in _EMPTY:
            return self._vector(cell)
        if (items := as_list(cell)) is None:
            text = as_label(cell) or ""
            if text[:1] + text[-1:] in ("[]", "{}"):
                text = text[1:-1]
            items = self.separator.split(text)
        labels = [label for label in map(as_label, items) if label]
        if _looks_like_a_vector(labels):
            raise ValueError(f"{show(cell)} looks like a vector. Then every row needs one of 0s and 1s, of one length.")
        return list(dict.fromkeys(labels))

    def one(self, cell: Any) -> str | None:
        """A cell's only label, or None if it has none."""
        cell = parsed(cell)
        printed = isinstance(cell, str) and cell.lstrip().startswith(("['", '["', "[]")) and as_list(cell) is not None
        if is_scalar(cell) and not (self.width or printed):
            return as_label(cell)
        if len(labels := self.several(cell)) > 1:
            raise ValueError(
                f"expected one value, but found {show(list(labels))}. For several, set `kind: multilabel`."
            )
        return labels[0] if labels else None

    def _vector(self, cell: Any) -> Marks:
        if len(bits := _bits(cell)) != self.width:
            raise ValueError(f"expected a vector of {self.width} 0s and 1s, as above, but found {show(cell)}.")
        names = self.names or tuple(map(str, range(self.width)))
        if len(names) != self.width:
            raise ValueError(f"the vector has {self.width} places, and `labels` has {len(names)} names.")
        return Marks(dict(zip(names, bits, strict=True)))


def _bits(cell: Any) -> tuple[bool, ...]:
    """A vector of two or more 0s and 1s, in any spelling. Empty for any other cell."""
    if isinstance(cell, str):
        text = cell.strip()
        if len(text) > 2 and not text.strip("01"):
            cell = list(text)
        else:
            with suppress(ValueError):
                cell = as_list(text) or re.split(r"[\s,;|]+", text.strip("[](){} "))
    if not isinstance(cell, list | tuple) or len(cell) < 2:
        return ()
    items = [str(item).strip().lower() for item in cell]
    return tuple(_BITS[item] for item in items) if all(item in _BITS for item in items) else ()


def _looks_like_a_vector(labels: list[str]) -> bool:
    """Whether these are marks or probabilities by position, which would be misread as label numbers."""
    if len(labels) < 2 or not all(re.fullmatch(r"-?[01](\.\d*)?", label) for label in labels):
        return False
    return any(label.startswith("0.") for label in labels) or len(labels) > max(2, len(set(labels)))


def _marked(cell: dict[Any, Any]) -> Marks:
    marks = {}
    for name, value in cell.items():
        if (mark := (as_label(value) or "").lower()) not in _MARKS:
            raise ValueError(f"{show(name)} is {show(value)}, and should be 0 or 1.")
        marks[str(name).strip()] = _MARKS[mark]
    return Marks(marks)
