"""A file to predict on. Each task reads its own columns of it, and rows that start on one line are one input."""

import heapq
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.addons.predict.answering import Query
from lockstep.data.doc_set import DocSet
from lockstep.data.feeds import StreamFeed
from lockstep.data.prepare import stream_of, unlabelled_docs
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.mixing import Draw
from lockstep.readers.cells import is_empty_text
from lockstep.readers.columns import ALL_COLUMNS
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 1024


class Line(NamedTuple):
    number: int
    kept: dict[str, Any]  # the cells to copy to the output
    query: Query


class FileInput:
    """Iterates over a file's inputs in order. The constructor reads it all once, so any fault in it shows at once.

    Of several `tasks`, those whose columns the file lacks are left out. `typed` has each task's keys of the format
    that were given for this input. `keep` has the columns to copy, and in plain text `text` is the line itself.
    `[ALL_COLUMNS]` copies every column.
    """

    def __init__(
        self,
        tasks: Mapping[str, Task],
        location: str,
        root: Path,
        typed: Mapping[str, Collection[str]],
        keep: Sequence[str | int] = (),
    ) -> None:
        self.keep = list(map(str, keep))
        readings: dict[str, tuple[DocSet, list[str]]] = {}  # tasks that read alike share one reading of the file
        for name, task in tasks.items():
            docs = unlabelled_docs(task, location, root, typed.get(name, ()), keep, keep_blank_rows=True)
            readings.setdefault(docs.key, (docs, []))[1].append(name)
        self._feeds: list[tuple[list[str], StreamFeed]] = []
        misfits: dict[str, list[str]] = {}  # the tasks that have each fault
        for docs, names in readings.values():
            inputs = replace(docs, reader=replace(docs.reader, kept=()))
            if misfit := _first_fault(inputs):
                misfits.setdefault(misfit, []).extend(names)
                continue
            if self.keep == ["text"] and inputs.reader.request.is_lone_input and _first_fault(docs):
                docs = inputs
            self._feeds.append((names, stream_of(tasks[names[0]], docs)))
        if not self._feeds:
            raise InputError(next(iter(misfits)))
        for misfit, names in misfits.items():
            log.warning(f"leaving out {', '.join(names)}. {misfit}")
        if len(counts := {len(feed): names[0] for names, feed in self._feeds}) > 1:
            found = ", ".join(f"{name} {count:,}" for count, name in counts.items())
            log.warning(f"the tasks find different numbers of rows ({found}), so some lines lack some tasks.")
        self.tasks = {name: task for name, task in tasks.items() if any(name in names for names, _ in self._feeds)}
        self.files, self.survey = self._feeds[0][1].docs.source.files, self._feeds[0][1].survey

    def __len__(self) -> int:
        """The number of inputs, for a progress bar."""
        return max(len(feed) for _, feed in self._feeds)

    def __iter__(self) -> Iterator[Line]:
        order = {str(file): index for index, file in enumerate(self.files)}

        def place(item: tuple[Doc, list[str]]) -> tuple[int, int]:
            return order.get(item[0].meta.file, 0), item[0].meta.line

        merged = heapq.merge(*(_docs(feed, names) for names, feed in self._feeds), key=place)
        for (_, number), items in groupby(merged, place):
            line = Line(number, {}, {})
            for doc, names in items:
                as_read = doc.text if doc.words is None else doc.text_at(doc.words)
                kept = doc.meta.columns or dict.fromkeys(self.keep, as_read)
                line.kept.update(kept.get(ALL_COLUMNS, kept) or {})
                line.query.update(dict.fromkeys(names, doc))
            yield line._replace(query={name: line.query[name] for name in self.tasks if name in line.query})


def _first_fault(docs: DocSet) -> str | None:
    """Why not even the first row can be read, or None. A blank row fits any task, so it does not count."""
    try:
        next((doc for doc in docs if not is_empty_text([*docs.reader.inputs(doc), *doc.meta.columns.values()])), None)
    except InputError as error:
        return str(error)
    return None


def _docs(feed: StreamFeed, names: list[str]) -> Iterator[tuple[Doc, list[str]]]:
    for start in range(0, len(feed), ROWS_AT_ONCE):
        draw = Draw(names[0], len(feed), start, min(start + ROWS_AT_ONCE, len(feed)))
        yield from ((doc, names) for doc in feed.read(draw).docs)
