"""The documents of one set: some rows of a table in the cache, or of a stream."""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.addons.search.lookups import with_corpus
from lockstep.data.screening import Spellings, screened
from lockstep.doc import Candidate, Doc, Link, Meta, Span
from lockstep.files import replacing
from lockstep.readers.base import DocReader
from lockstep.readers.sources import Source
from lockstep.row_mask import RowMask

_as_json = json.JSONEncoder(separators=(",", ":"), default=str).encode  # a kept cell may be a date


@dataclass(frozen=True, eq=False)
class DocSet:
    """It iterates over its labelled documents, or over all if its reader reads no labels."""

    source: Source
    reader: DocReader
    fingerprint: str  # a hash of the files' content
    table: "DocTable | None" = None  # without one, the set is a stream, which parses the files at each pass
    selected: RowMask | None = None  # the rows of the source that are in the set; None is all
    is_share: bool = False  # whether it is one side of a holdout
    weighted: bool = True  # whether the documents keep their weights; those of validation all count as 1
    spellings: Spellings | None = None  # how to read a label in another spelling
    with_corpus: bool = False  # whether to add the passages of the source's corpus that no document has

    def __iter__(self) -> Iterator[Doc]:
        docs = self._docs(only_labelled=self.reader.labelled)
        return with_corpus(docs, self.source.corpus) if self.with_corpus and self.source.corpus else docs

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
        return repr((self.fingerprint, self.reader.key, self.selected, self.weighted, self.spellings, self.with_corpus))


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
        with self.path.open("rb", buffering=0) as file:  # an open file would be shared with forked workers
            file.seek(start)
            return self._doc(file.read(stop - start))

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
