"""The documents of one set: some rows of a table in the cache, or of a stream.

Some rows can be read, but must not be learnt as they stand: empty texts, totals, and labels in two spellings.
"""

from __future__ import annotations

import json
import mmap
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lockstep.doc import Candidate, Doc, Link, Meta, Span
from lockstep.files import replacing
from lockstep.readers.base import DocReader
from lockstep.row_mask import RowMask
from lockstep.tasks.labels import folded

if TYPE_CHECKING:
    from lockstep.readers.sources import Source

Additions = Callable[[Iterable[Doc]], Iterator[Doc]]  # gives a set's documents, with more in them

EMPTY_TEXT = "an empty text"
TOTALS = "a table's totals in place of a text and its label"
_TOTAL = re.compile(r"(?:grand|sub-?)?(?:totals?|totale|totaal|sum|summe|gesamt|итого|合计|合計)[\W\d]*(?:rows)?\W*")
_FIGURE = re.compile(r"[\W\d]*")
_as_json = json.JSONEncoder(separators=(",", ":"), default=str).encode  # a kept cell may be a date


@dataclass(frozen=True, eq=False)
class DocSet:
    """It iterates over its labelled documents, or over all if its reader reads no labels."""

    source: Source
    reader: DocReader
    fingerprint: str  # a hash of the files' content
    table: DocTable | None = None  # without one, the set is a stream, which parses the files at each pass
    selected: RowMask | None = None  # the rows of the source that are in the set; None is all
    is_share: bool = False  # whether it is one side of a holdout
    weighted: bool = True  # whether the documents keep their weights; those of validation all count as 1
    spellings: Spellings | None = None  # how to read a label in another spelling
    additions: Additions | None = None  # the kind's, to a set that is scored

    def __iter__(self) -> Iterator[Doc]:
        docs = self._docs(only_labelled=self.reader.labelled)
        return self.additions(docs) if self.additions else docs

    def with_unlabelled(self) -> Iterator[Doc]:
        """All selected documents, also those that are skipped."""
        return self._docs(only_labelled=False)

    def __getitem__(self, number: int) -> Doc:
        """The document that iterating gives at this place, from 0. A stream cannot do this."""
        assert self.table is not None
        return self._as_used(self.table[self.rows[number]])

    @cached_property
    def rows(self) -> np.ndarray:
        """Each document's row in the table."""
        assert self.table is not None
        return np.flatnonzero(self.table.mask(self.selected, self.reader.labelled)).astype(np.uint32)

    def _docs(self, only_labelled: bool) -> Iterator[Doc]:
        if self.table is not None:
            return map(self._as_used, self.table.select(self.table.mask(self.selected, only_labelled)))
        docs = screened(self.reader, self.source)
        if self.selected:
            docs = compress(docs, self.selected.mask().data)
        return (self._as_used(doc) for doc in docs if doc.meta.labelled or not only_labelled)

    def _as_used(self, doc: Doc) -> Doc:
        if not self.weighted:
            doc.meta.weight = 1.0
        if self.spellings and doc.labels:
            self.spellings.apply(doc)
        return doc

    def has_content(self, fingerprint: str) -> bool:
        """Whether a saved model's `fingerprint` is of this source."""
        return fingerprint in (self.fingerprint, self.source.commit_fingerprint())

    @property
    def key(self) -> str:
        """Everything that decides which documents come out, besides the code."""
        changes = (self.weighted, self.spellings, self.additions is not None)
        return repr((self.fingerprint, self.reader.key, self.selected, *changes))


class DocTable:
    """A source's documents in the cache, so that its files are parsed once. Each is a line of JSON.

    Only each document's place, and whether it is labelled, are held in memory. The table has only the numbers of the
    source's `files`, so that they may move.
    """

    def __init__(self, path: Path, files: Sequence[str]) -> None:
        self.path, self.files = path, files
        with np.load(path.with_suffix(".npz")) as index:
            self._edges, self.labelled = index["edges"], index["labelled"]

    def __len__(self) -> int:
        return len(self.labelled)

    def __getitem__(self, row: int) -> Doc:
        start, stop = self._edges[row : row + 2].tolist()
        return self._doc(self._content[start:stop])

    @cached_property
    def _content(self) -> mmap.mmap:
        """An open file would share its position with forked workers."""
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_content"}

    def mask(self, selected: RowMask | None, only_labelled: bool) -> np.ndarray:
        mask = selected.mask(len(self)) if selected else np.ones(len(self), bool)
        return mask & self.labelled if only_labelled else mask

    def select(self, mask: np.ndarray) -> Iterator[Doc]:
        """The documents that are true in `mask`, in order."""
        with self.path.open("rb") as file:
            yield from map(self._doc, compress(file, mask.data))

    def _doc(self, line: bytes) -> Doc:
        parts = json.loads(line.decode())
        texts, words, tags, labels, values, spans, links, candidates, extras, file, *meta, remarks = parts
        return Doc(
            tuple(texts),
            words and list(zip(words[::2], words[1::2], strict=True)),
            tags,
            labels,
            values,
            spans and [Span(*span) for span in spans],
            links and [Link(Span(*head), Span(*tail), label) for head, tail, label in links],
            candidates and [Candidate(*candidate) for candidate in candidates],
            extras=extras,
            meta=Meta(self.files[file], *meta, tuple(remarks)),  # type: ignore[call-arg]
        )


def write_table(path: Path, docs: Iterable[Doc], files: Sequence[str]) -> None:
    numbers = {file: number for number, file in enumerate(files)}
    edges, labelled = array("q", [0]), bytearray()
    with replacing(path) as partial, partial.open("wb") as file:
        for doc in docs:
            line = _as_json(_plain(doc, numbers[doc.meta.file])) + "\n"
            edges.append(edges[-1] + file.write(line.encode()))
            labelled.append(doc.meta.labelled)
        with replacing(path.with_suffix(".npz")) as index, index.open("wb") as index_file:
            np.savez(index_file, edges=edges, labelled=np.frombuffer(labelled, bool))


def _plain(doc: Doc, file: int) -> tuple[Any, ...]:
    words = None if doc.words is None else [edge for word in doc.words for edge in word]
    spans = None if doc.spans is None else list(map(_plain_span, doc.spans))
    links = None if doc.links is None else list(map(_plain_link, doc.links))
    content = (doc.texts, words, doc.tags, doc.labels, doc.values, spans, links, doc.candidates, doc.extras)
    meta = doc.meta
    return *content, file, meta.line, meta.labelled, meta.weight, meta.columns, meta.unmarked, meta.remarks


def _plain_span(span: Span) -> tuple[int, int, str]:
    return span.start, span.end, span.label


def _plain_link(link: Link) -> tuple[Any, ...]:
    return _plain_span(link.head), _plain_span(link.tail), link.label


# Rows that must not be learnt as they stand


def screened(reader: DocReader, source: Source) -> Iterator[Doc]:
    """The documents of `source`. Two sorts lose their label, and get the reason as their remark.

    They are those with empty inputs, and a file's last row if it holds totals. A prediction's input stays whole.
    """
    if not reader.labelled:
        yield from reader.read(source)
        return
    for doc, following in pairwise(chain(reader.read(source), [None])):
        assert doc is not None
        if reader.is_empty(doc):
            yield _skipped(doc, EMPTY_TEXT)
        elif (following is None or following.meta.file != doc.meta.file) and _holds_totals(doc, reader):
            yield _skipped(doc, TOTALS)
        else:
            yield doc


def as_one_text(value: Any) -> str:
    """A cell as text. The items of a list, such as a sentence's words, are joined."""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return "" if value is None else str(value)


def _skipped(doc: Doc, reason: str) -> Doc:
    doc.meta.labelled, doc.meta.remarks = False, (reason,)
    return doc


def _holds_totals(doc: Doc, reader: DocReader) -> bool:
    """Whether the row has a word such as "Total", and beside it only numbers."""
    if doc.words is not None and doc.spans is not None:  # no table sums up character spans
        return False
    cells = [*doc.texts, *(candidate.text for candidate in doc.candidates or ())]
    cells += [span.label or doc.text[span.start : span.end] for span in doc.spans or ()]
    if reader.label_columns() or doc.candidates == []:
        cells.append(as_one_text(doc.label_names()))
    words = [cell for cell in map(folded, cells) if not _FIGURE.fullmatch(cell)]
    return 0 < len(words) < len(cells) and all(_TOTAL.fullmatch(word) for word in words)


def commonest_spellings(counts: Mapping[str, int]) -> list[str]:
    """The labels, with only the commonest of those that differ in nothing but case or spacing."""
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings.setdefault(folded(label), label)
    return list(spellings.values())


@dataclass(frozen=True)
class Spellings:
    """A label that differs from one of `labels` only in case or spacing is read as that one."""

    labels: tuple[str, ...]
    numbered: bool = False  # whether a label that is a position in `labels` is replaced by its name

    @cached_property
    def _known(self) -> set[str]:
        return {*self.labels, "True", "False"}  # a task takes these two for YAML's `true` and `false`

    @cached_property
    def _by_folded(self) -> dict[str, str]:
        return {folded(label): label for label in self.labels}

    @cached_property
    def _by_number(self) -> dict[str, str]:
        return {str(number): label for number, label in enumerate(self.labels) if self.numbered}

    def apply(self, doc: Doc) -> None:
        if self._known.issuperset(doc.labels or ()):
            return
        names = []
        for name in doc.labels or ():
            if name not in self._known and doc.meta.unmarked is None and (new := self._by_folded.get(folded(name))):
                doc.meta.remarks += (
                    f"have the label {name!r}, which is read as {new!r}, since they differ only in case or spacing. "
                    "To keep them apart, list both in `labels`",
                )
                name = new
            names.append(self._by_number.get(name, name))
        doc.labels = list(dict.fromkeys(names))
