"""A source's documents in the cache, so that its files are parsed once. Each is a line of JSON."""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.doc import Candidate, Doc, Link, Meta, Span
from lockstep.files import replacing

_as_json = json.JSONEncoder(separators=(",", ":"), default=str).encode  # a kept cell may be a date


class DocTable:
    """Only each document's place, and whether it is labelled, are held in memory.

    Args:
        path: What `write_table` wrote.
        files: The source's. The table holds only their numbers, so that they may move.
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

    def select(self, mask: Iterable[int]) -> Iterator[Doc]:
        """The documents that are true in `mask`, in order."""
        with self.path.open("rb") as file:
            yield from map(self._doc, compress(file, mask))

    def _doc(self, line: bytes) -> Doc:
        texts, words, tags, labels, values, spans, links, candidates, extras, file, *meta, remarks = json.loads(
            line.decode()
        )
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
            edges.append(edges[-1] + file.write(f"{_as_json(_plain(doc, numbers[doc.meta.file]))}\n".encode()))
            labelled.append(doc.meta.labelled)
        with replacing(path.with_suffix(".npz")) as index, index.open("wb") as index_file:
            np.savez(index_file, edges=edges, labelled=np.frombuffer(labelled, bool))


def _plain(doc: Doc, file: int) -> tuple[Any, ...]:
    meta, words = doc.meta, None if doc.words is None else [edge for word in doc.words for edge in word]
    spans = None if doc.spans is None else list(map(_plain_span, doc.spans))
    links = (
        None if doc.links is None else [(*map(_plain_span, (each.head, each.tail)), each.label) for each in doc.links]
    )
    content = (doc.texts, words, doc.tags, doc.labels, doc.values, spans, links, doc.candidates, doc.extras)
    return *content, file, meta.line, meta.labelled, meta.weight, meta.columns, meta.unmarked, meta.remarks


def _plain_span(span: Span) -> tuple[int, int, str]:
    return span.start, span.end, span.label
