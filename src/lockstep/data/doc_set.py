"""The documents of one set: some rows of a table in the cache, or of a stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from lockstep.data.doc_table import DocTable
from lockstep.data.screening import Spellings, screened
from lockstep.doc import Doc
from lockstep.readers.base import DocReader
from lockstep.readers.lookups import with_corpus
from lockstep.readers.sources import Source
from lockstep.row_mask import RowMask


@dataclass(frozen=True, eq=False)
class DocSet:
    """It iterates over its labelled documents, or over all if its reader reads no labels.

    Attributes:
        source: Its files.
        reader: Makes documents of their rows.
        fingerprint: A hash of the files' content.
        table: All documents of the source. Without one, the set is a stream, which parses the files at each pass.
        selected: The rows of the source that are in the set. None is all.
        is_share: Whether it is one side of a holdout.
        weighted: Whether the documents keep their weights. Those of validation all count as 1.
        spellings: Labels in another spelling are read as these say.
        with_corpus: Whether to add the passages of the source's corpus that no document has.
    """

    source: Source
    reader: DocReader
    fingerprint: str
    table: DocTable | None = None
    selected: RowMask | None = None
    is_share: bool = False
    weighted: bool = True
    spellings: Spellings | None = None
    with_corpus: bool = False

    @classmethod
    def stream(cls, source: Source, reader: DocReader, sampled: bool = False) -> "DocSet":
        """With `sampled`, the fingerprint covers only the ends of each file."""
        return cls(source, reader, source.fingerprint(sampled))

    def __iter__(self) -> Iterator[Doc]:
        docs: Iterator[Doc]
        if self.table is None:
            docs = (doc for doc in self.with_unlabelled() if doc.meta.labelled or not self.reader.labelled)
        else:
            docs = map(self._as_used, self.table.select(self._used.data))
        return with_corpus(docs, self.source.corpus) if self.with_corpus and self.source.corpus else docs

    def with_unlabelled(self) -> Iterator[Doc]:
        """All selected documents, also those that are skipped."""
        if self.table is not None:
            return map(self._as_used, self.table.select(self._selected_rows().data))
        docs = screened(self.reader, self.source)
        return map(self._as_used, compress(docs, self.selected.mask().data) if self.selected else docs)

    def __getitem__(self, number: int) -> Doc:
        """The document that iterating gives at this place, from 0. A stream cannot do this."""
        assert self.table is not None
        return self._as_used(self.table[self.rows[number]])

    def _selected_rows(self) -> np.ndarray:
        assert self.table is not None
        return self.selected.mask(len(self.table)) if self.selected else np.ones(len(self.table), bool)

    @property
    def _used(self) -> np.ndarray:
        assert self.table is not None
        return self._selected_rows() & (self.table.labelled | (not self.reader.labelled))

    @cached_property
    def rows(self) -> np.ndarray:
        """Each document's row in the table."""
        return np.flatnonzero(self._used).astype(np.uint32)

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
