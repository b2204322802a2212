"""The columns and rows of a source that a split really uses, and the survey of them."""

import base64
import hashlib
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from lockstep.data.screening import EMPTY_TEXT, TOTALS, as_one_text, respelled, without_blanks_and_totals
from lockstep.errors import InputError
from lockstep.readers import read
from lockstep.readers.cells import as_label
from lockstep.readers.limits import MAX_LABELS
from lockstep.readers.lookups import LISTS, with_corpus
from lockstep.readers.rows import Field, Marks, OwnShape, Row, Shape
from lockstep.readers.sources import Source
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task, kind_of
from lockstep.tasks.number_survey import NumberSurvey
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.survey import Survey

EMPTY_SLICE = "(empty)"


def fields_of(name: str, spec: TaskSpec, found_separator: str = "") -> tuple[Field, ...]:
    """The kind's fields. A key that cannot apply to them is refused.

    Args:
        name: The task's name.
        spec: Its keys.
        found_separator: One more separator between labels, which the training data showed.
    """
    kind = kind_of(name, spec)
    *inputs, last = fields = kind.fields(spec)
    shape = last.shape if kind.label_shape else None
    _refuse_unusable_keys(name, spec, {field.shape for field in fields}, shape)
    if shape is None:
        return tuple(fields)
    separators = (spec.separator,) if spec.separator else (*last.separators, *found_separator)
    skip = tuple(filter(None, map(as_label, spec.skip_labels or ())))
    last = replace(last, release=spec.release)
    return (*inputs, replace(last, names=tuple(spec.labels or ()), skip=skip, separators=separators))


def _refuse_unusable_keys(
    name: str, spec: TaskSpec, shapes: set[Shape | OwnShape], shape: Shape | OwnShape | None
) -> None:
    """`shapes` are those of all fields, and `shape` is the label's."""

    def refusal(key: str, problem: str) -> InputError:
        return InputError(f"tasks.{name}.{key}: the kind {spec.kind} {problem}.")

    if spec.group is not None and shapes.isdisjoint((Shape.WORDS, Shape.CANDIDATES)):
        raise refusal("group", "does not join rows")
    if (spec.queries or spec.corpus) and shapes.isdisjoint(LISTS):
        raise refusal("corpus" if spec.corpus else "queries", "does not look up ids")
    if isinstance(spec.label_column, tuple) and shape not in (Shape.LABEL, Shape.LABELS, Shape.NUMBER):
        raise refusal("label", "reads one column")
    if spec.separator and shape is not Shape.LABELS:
        raise refusal("separator", "has no lists of labels")
    if spec.skip_labels and shape is None:
        raise refusal("skip_labels", "has no labels")


@dataclass(frozen=True)
class HeldOutRows:
    """The numbers of a source's held-out rows. `text` has a bit per row, compressed, and is saved with the model."""

    text: str

    @classmethod
    def of(cls, mask: np.ndarray) -> "HeldOutRows":
        return cls(base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode())

    @cached_property
    def _bytes(self) -> bytes:
        return zlib.decompress(base64.b64decode(self.text))

    def mask(self, rows: int) -> np.ndarray:
        return np.unpackbits(np.frombuffer(self._bytes, np.uint8), count=rows).astype(bool)

    def __contains__(self, index: int) -> bool:
        return index // 8 < len(self._bytes) and bool(self._bytes[index // 8] & (128 >> index % 8))


@dataclass(frozen=True)
class Holdout:
    """The holdout of releases 1 and 2: one row from each of `held` equal stretches of a source."""

    rows: int
    held: int
    seed: int

    @classmethod
    def of_share(cls, rows: int, share: float, seed: int) -> "Holdout":
        return cls(rows, min(max(1, round(share * rows)), rows - 1), seed)

    def __contains__(self, index: int) -> bool:
        stretch = index * self.held // self.rows
        start, stop = (-(-edge * self.rows // self.held) for edge in (stretch, stretch + 1))
        return index == start + seed_for(self.seed, "holdout", stretch) % (stop - start)


@dataclass(frozen=True)
class Selection:
    """Iterates over a source's labelled rows, on one side of a holdout if there is one."""

    source: Source
    fields: tuple[Field, ...]
    streaming: bool = False
    holdout: HeldOutRows | Holdout | None = None
    held_out: bool = False
    unlabelled: bool = False  # for prediction: every row counts, and its label is None
    weight: int | str | None = None  # the column that gives `Row.weight`
    with_corpus: bool = False  # whether to fill `Row.unjudged`
    screened_by: type[Task] | None = None  # the kind whose rows of empty inputs, or of totals, are skipped
    inputs: int = 0  # how many of the fields are its inputs
    labels: tuple[str, ...] = ()  # the spellings that labels in another case or spacing get
    slices: tuple[int | str, ...] = ()  # the columns that give `Row.slices`

    def __iter__(self) -> Iterator[Row]:
        if self.unlabelled:
            return (row._replace(values=(*row.values, None)) for row in self.with_unlabelled())
        rows = (row for row in self.with_unlabelled() if row.values[-1] is not None)
        return with_corpus(read, rows, self.source.corpus) if self.with_corpus and self.source.corpus else rows

    def with_unlabelled(self) -> Iterator[Row]:
        """All rows on this side of the holdout, also those whose label is empty."""
        weight = [] if self.weight is None else [Field("weight", Shape.NUMBER, self.weight)]
        slices = [Field("slices", Shape.CELL, column) for column in self.slices]
        rows = read(self.source, (*self.fields, *weight, *slices))
        if slices:
            rows = (_sliced(row, len(slices)) for row in rows)
        if weight:
            rows = map(_weighted, rows)
        if self.screened_by:
            rows = without_blanks_and_totals(rows, self.inputs, self.screened_by)
        if self.labels and self.fields[-1].shape in (Shape.LABEL, Shape.LABELS):
            rows = respelled(rows, self.labels)
        if (holdout := self.holdout) is None:
            return rows
        return (row for index, row in enumerate(rows) if (index in holdout) == self.held_out)

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint(sampled=self.streaming)

    def has_content(self, fingerprint: str) -> bool:
        """Whether a saved model's `fingerprint`, from any release, is of this source."""
        return fingerprint in (self.fingerprint, self.source.commit_fingerprint())

    @property
    def key(self) -> str:
        """Everything that decides which values come out."""
        reading = (self.fields, self.weight, self.with_corpus, self.screened_by, self.labels)
        return repr((self.fingerprint, reading, self.holdout, self.held_out, self.unlabelled))

    def survey(self, kind: type[Task], limit: int | None = None) -> Survey:
        """Read the rows once, in constant memory. Every fault in the file shows here."""
        found, numbers, total = Survey(self.fingerprint), NumberSurvey(), 0.0
        texts = hashlib.sha256()
        for row in islice(self.with_unlabelled(), limit):
            texts.update(f"{as_one_text(row.values[0])}\0".encode(errors="replace"))
            label = row.values[-1]
            if label is None and not self.unlabelled:
                _count_skipped(found, row)
                continue
            found.rows += 1
            total += row.weight
            if self.unlabelled or kind.label_shape is None:
                continue
            numbers.add(row)
            self._count_label(found, kind, row)
        if not found.rows:
            what = "texts or labels" if found.skipped_for else "labels"
            raise InputError(f"{self.source} has no labelled rows: all {found.skipped:,} {what} are empty.")
        if not 0 < total < math.inf:
            raise InputError(f"{self.source}: the column that `weight` names adds up to {total:g}.")
        numbers.record(found)
        found.texts = texts.hexdigest()[:16]
        return found

    def _count_label(self, found: Survey, kind: type[Task], row: Row) -> None:
        """Add the names and traits of a row's label to `found`, and the reader's remarks on the row."""
        label = row.values[-1]
        for name in kind.labels_in(label):
            if name not in found.counts:
                found.first_seen[name] = row.where
            found.counts[name] = found.counts.get(name, 0) + 1
            if self.weight is not None:
                found.weighted_counts[name] = found.weighted_counts.get(name, 0.0) + row.weight
        if isinstance(label, Marks) and kind.label_shape is Shape.LABELS:
            for name in label.absent:
                found.first_seen.setdefault(name, row.where)
                found.counts.setdefault(name, 0)
        for remark in row.remarks:
            found.first_seen.setdefault(remark, row.where)
            found.remarks[remark] = found.remarks.get(remark, 0) + 1
        for trait in kind.traits_of_row(row):
            found.first_seen.setdefault(trait, row.where)
            found.traits[trait] = found.traits.get(trait, 0) + 1
        if len(found.counts) > MAX_LABELS:
            raise InputError(
                f"{row.where}: more than {MAX_LABELS:,} different labels, which is the limit. "
                "Does `label` name the right column?"
            )


def _count_skipped(found: Survey, row: Row) -> None:
    found.skipped += 1
    for reason in {EMPTY_TEXT, TOTALS}.intersection(row.remarks):
        found.first_seen.setdefault(reason, row.where)
        found.skipped_for[reason] = found.skipped_for.get(reason, 0) + 1


def _sliced(row: Row, columns: int) -> Row:
    """Move the last values to `Row.slices`, as texts."""
    cells = (as_label(as_one_text(cell)) or EMPTY_SLICE for cell in row.values[-columns:])
    return row._replace(values=row.values[:-columns], slices=tuple(cells))


def _weighted(row: Row) -> Row:
    """Move the last value to `Row.weight`, so that the label is last again."""
    *values, weight = row.values
    if values[-1] is not None and (weight is None or weight < 0):
        found = "the cell is empty" if weight is None else f"{weight:g} is negative"
        raise InputError(f"{row.where}: in `weight`, {found}. A weight is a number from 0 up.")
    return row._replace(values=tuple(values), weight=weight or 0.0)
