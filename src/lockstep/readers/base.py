"""`DocReader`: from the cells of a file's rows to documents. A subclass knows one sort of annotation.

The parsers are imported only when a file is read, since a model that is only loaded needs none.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.readers.cells import UNLABELLED, as_label, as_number, as_text, as_value, is_empty_text, is_scalar
from lockstep.readers.columns import Column, Request, Row, fault, is_blank, matching, pick_from_row

if TYPE_CHECKING:
    from pathlib import Path

    from lockstep.readers.sources import Source
    from lockstep.tasks.labels import Survey
    from lockstep.tasks.spec import TaskSpec

T = TypeVar("T")
EMPTY = "[]"  # in `skip_labels`, it stands for an empty cell or list
LEFT_OUT = "have a label that `skip_labels` leaves out"
_PARSING_KEYS = ("format", "delimiter", "quoting", "encoding", "header", "group", "skip_rows")


class Misfit(InputError):
    """An input has the wrong form for one task, and may have the right one for another."""


@dataclass(slots=True)
class Record:
    """One row's cells, as the file holds them."""

    line: int
    inputs: list[Any]  # one for each of `input_columns`
    label: Any  # a list of cells, if `label` names several columns
    kept: list[Any]  # one for each of `DocReader.kept`
    others: dict[str, Any]  # by key: the weight, and each of `side_columns`
    remarks: tuple[str, ...] = ()  # these two are as in `Row`
    advice: str = ""


@dataclass(eq=False)
class DocReader:
    """Reads a text, a pair or many columns, and leaves the label's cell in `doc.meta.columns["label"]`."""

    spec: TaskSpec
    labelled: bool = True  # whether to read the label; a prediction reads only the inputs
    weight: str | int | None = None  # the column of `Meta.weight`
    kept: tuple[Column, ...] = ()  # the columns of `Meta.columns`

    annotation: ClassVar[str | None] = None  # what the label's column holds, such as a "label", "values" or "tags"
    label_names: ClassVar[tuple[str, ...]] = ("label",)  # the usual names of the label's column
    max_texts: ClassVar[int | None] = 2  # the most columns that `text` may name; but see `has_many_columns`
    reads_words: ClassVar[bool] = False  # whether the text may come cut into words
    takes: ClassVar[tuple[str, ...]] = ("skip_labels",)  # of the keys marked `ForSomeReaders`, and "label_columns"
    marks: ClassVar[str | None] = None  # the part of a `Doc` that annotation tools leave empty in a row not yet done
    skipped_when: ClassVar[str] = "no label"  # what the rows have that are not learnt from, for messages
    skip_reasons: ClassVar[tuple[str, ...]] = ()  # the remarks with which it skips a row for another reason

    # What a subclass may change

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        """Put the label's `cell` into `doc`, and return whether it held a label. A ValueError refuses the row."""
        doc.meta.columns["label"] = cell
        return not is_blank([cell])

    def leave_out(self, doc: Doc, names: Container[str]) -> None:
        """Take these labels out of an annotated `doc`. A text that had no other class becomes unlabelled."""
        if doc.links is not None:
            doc.links = [link for link in doc.links if link.label not in names]
        elif doc.spans is not None:
            doc.spans = [span for span in doc.spans if span.label not in names]
        elif doc.labels:
            doc.labels = [label for label in doc.labels if label not in names]
            doc.meta.labelled = bool(doc.labels)
        if doc.meta.unmarked:
            doc.meta.unmarked = [label for label in doc.meta.unmarked if label not in names]

    def input_columns(self) -> list[Column]:
        return [Column("text", name, is_input=True) for name in self.spec.text_columns]

    def label_columns(self) -> list[Column]:
        label, is_number = self.spec.label_column, self.annotation == "values"
        names = label if isinstance(label, tuple) else [label]
        return [Column("label", name, self.label_names, is_number=is_number) for name in names]

    def side_columns(self) -> tuple[list[Column], list[Column]]:
        """Further columns for `Record.others`: those that a file must have, and those that it may have."""
        return [], []

    def prepared(self, records: Iterator[Record], file: str) -> Iterator[Record]:
        """One file's records, after any look at its first ones. Each file has its own copy of the reader."""
        return records

    def new_doc(self, record: Record) -> Doc:
        """A document with the row's inputs."""
        convert = as_value if self.has_many_columns else as_text
        return Doc(tuple([read_cell("text", convert, cell) for cell in record.inputs]))

    def locate(self, location: Any, root: Path) -> Source:
        """The files or data set at `location`, below `root`, to be parsed as the task's keys say."""
        from lockstep.readers.formats import has_table
        from lockstep.readers.sources import ReadOptions, locate

        spec = self.spec
        options = ReadOptions(**{key: getattr(spec, key) for key in _PARSING_KEYS})
        source = locate(location, root, options, spec.streaming)
        # A table to train on may go with a test set in another format.
        if spec.skip_rows and (location == spec.train or not self.labelled) and not has_table(source, self.request):
            raise InputError(f"`skip_rows` is for a table with a header, and {source} is none. Remove the key.")
        return source

    def read_source(self, source: Source) -> Iterator[Doc]:
        from lockstep.readers.formats import read_files
        from lockstep.readers.unannotated import with_empty_stretches_remarked

        for file, rows in read_files(source, self.request):
            docs = copy.copy(self)._docs(map(self._record, rows), file)
            yield from with_empty_stretches_remarked(docs, self.marks) if self.marks else docs

    def learn_from(self, survey: Survey) -> dict[str, Any]:
        """Fields of the training data's `survey` that change how it is read. If there are any, it is read again."""
        return {}

    def given(self, survey: Survey) -> DocReader:
        """The reader for all of a task's sets, with what `learn_from` has put into its `survey`."""
        return self

    def for_prediction(self) -> DocReader:
        """The reader of a prediction's input."""
        return replace(self, labelled=False, weight=None)

    def inputs(self, doc: Doc) -> tuple[Any, ...]:
        """What a prediction would read of `doc`, with a value for each column."""
        return doc.texts

    def is_empty(self, doc: Doc) -> bool:
        """Whether the inputs leave nothing to answer. A title with no body is not empty."""
        return is_empty_text(doc.texts)

    def check(self, source: Source, task: str) -> list[str]:
        """Refuse a source whose columns cannot be the ones that were meant, or return warnings about it."""
        return []

    def from_parts(self, parts: list[Any], given: Any) -> Doc:
        """The document for an input from Python that is no mapping. `parts` is the list `given`, or holds `given`."""
        count = len(self.input_columns())
        if self.has_many_columns:
            if len(parts) != count:
                raise Misfit(f"the columns {self.spec.text} of a file, dict or list")
            return Doc(tuple(map(as_value, parts)))
        if len(parts) != count or not all(isinstance(part, str) for part in parts):
            raise Misfit({1: "one text", 2: "a pair of texts"}.get(count, f"{count} texts"))
        return Doc(tuple(parts))

    def from_mapping(self, given: Mapping[Any, Any], where: str) -> Doc:
        """The document for an input from Python that has named cells, as a DataFrame's row has."""
        cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in given.values()]
        if len(cells) == 1 and self.request.is_lone_input and self.request.is_numbered:
            cells += self.request.defaults
        else:
            try:
                cells = pick_from_row(cells, self.request, list(given), where)
            except InputError as error:
                raise Misfit(str(error)) from None
        return self._doc(self._record(Row(0, cells)))

    # What all readers share

    def read(self, source: Source) -> Iterator[Doc]:
        """Every row of `source`, lazily and always in the same order."""
        docs = self.read_source(source)
        if (first := next(docs, None)) is None:
            raise InputError(f"{source} has no rows: it is empty, or holds only a header.")
        docs = chain([first], docs)
        yield from docs if self.weight is None else map(_with_checked_weight, docs)

    @cached_property
    def request(self) -> Request:
        inputs, labels = self.input_columns(), self.label_columns() if self.labelled else []
        weight = [] if self.weight is None else [Column("weight", self.weight, is_number=True)]
        required, optional = self.side_columns()
        columns = (*inputs, *labels, *self.kept, *weight, *required)
        annotation = self.annotation if any(column.key != "text" for column in inputs + labels) else None
        return Request(columns, tuple(optional), annotation, self.reads_words, tuple(self.spec.labels or ()))

    @property
    def input_count(self) -> int:
        """How many columns a prediction reads."""
        return len(self.for_prediction().input_columns())

    @cached_property
    def has_many_columns(self) -> bool:
        """Whether a reader of a text or a pair is given more columns than that. Only a `SequenceTask` takes them."""
        return self.max_texts == 2 and len(self.spec.text_columns) > 2

    def reads_like(self, other: DocReader) -> bool:
        """Whether each can take the other's inputs. Many columns may have other names, but not another order."""
        if self.has_many_columns:
            for at, column in enumerate(self.input_columns()):
                if not column.is_numbered and (found := matching(column, other.spec.text_columns)) and at not in found:
                    return False
        return self.input_count == other.input_count

    @property
    def key(self) -> str:
        """All that decides which documents a source gives, besides the code."""
        keys = {"skip_labels", "group", "streaming", "options"} if self.labelled else set()
        return repr((type(self).__qualname__, self.request, self.spec.model_dump(include=keys)))

    def is_skipped(self, cell: Any) -> bool:
        """Whether a label's cell marks its row as unlabelled."""
        if cell is UNLABELLED:
            return True
        if not (skip := self._skip_labels):
            return False
        if EMPTY in skip and not isinstance(self.spec.label_column, tuple) and (cell == [] or is_blank([cell])):
            return True
        with suppress(ValueError):
            return is_scalar(cell) and as_label(cell) in skip
        return False

    @cached_property
    def _skip_labels(self) -> set[str]:
        return set(filter(None, map(as_label, self.spec.skip_labels or ())))

    @cached_property
    def _layout(self) -> tuple[int, int, int, list[str]]:
        """Where a row's inputs, labels and kept cells end, and the keys of the cells after those."""
        inputs = len(self.input_columns())
        labels = inputs + (len(self.label_columns()) if self.labelled else 0)
        kept = labels + len(self.kept)
        return inputs, labels, kept, [column.key for column in self.request.all_columns[kept:]]

    def _docs(self, records: Iterator[Record], file: str) -> Iterator[Doc]:
        for record in self.prepared(records, file):
            try:
                doc = self._doc(record)
            except ValueError as error:
                raise fault(file, record.line, f"{error}{record.advice}") from None
            doc.meta.file, doc.meta.line = file, record.line
            yield doc

    def _record(self, row: Row) -> Record:
        (inputs, labels, kept, keys), cells = self._layout, row.cells
        label = cells[inputs] if labels == inputs + 1 else cells[inputs:labels] or None
        others = dict(zip(keys, cells[kept:], strict=True)) if keys else {}
        return Record(row.line, cells[:inputs], label, cells[labels:kept], others, row.remarks, row.advice)

    def _doc(self, record: Record) -> Doc:
        doc = self.new_doc(record)
        if self.labelled and not self.is_skipped(record.label):
            doc.meta.labelled = self.annotate(doc, record.label, record)
            doc.meta.remarks += record.remarks
        if doc.meta.labelled and self._skip_labels:
            before = doc.label_names(), doc.spans
            self.leave_out(doc, self._skip_labels)
            doc.meta.remarks += () if (doc.label_names(), doc.spans) == before else (LEFT_OUT,)
        if self.weight is not None:
            weight = read_cell("weight", as_number, record.others["weight"])
            doc.meta.weight = math.nan if weight is None else weight
        for column, cell in zip(self.kept, record.kept, strict=True):
            doc.meta.columns[str(column.name)] = None if cell != cell else cell  # only NaN differs from itself
        return doc


class TextReader(DocReader):
    """Texts that need no label to be learnt from."""

    takes = ()

    def label_columns(self) -> list[Column]:
        return []

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        return True


def read_cell(key: str, convert: Callable[[Any], T], cell: Any) -> T:
    """`convert(cell)`. An error names the task key that chose the cell's column."""
    try:
        return convert(cell)
    except ValueError as error:
        raise ValueError(f"in `{key}`, {error}") from error


def _with_checked_weight(doc: Doc) -> Doc:
    meta = doc.meta
    if meta.labelled and not meta.weight >= 0:
        found = "the cell is empty" if math.isnan(meta.weight) else f"{meta.weight:g} is negative"
        raise InputError(f"{meta.where}: in `weight`, {found}. A weight is a number from 0 up.")
    if math.isnan(meta.weight):
        meta.weight = 0.0
    return doc
