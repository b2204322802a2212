"""A file to predict on. Each task reads its own columns of it, and rows that start on one line are one input."""

import heapq
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.data.feeds import StreamFeed
from lockstep.data.selection import Selection
from lockstep.data.unlabelled import unlabelled_rows
from lockstep.errors import InputError
from lockstep.mixing import Draw
from lockstep.predict.answering import Query
from lockstep.readers.cells import is_empty_text
from lockstep.readers.columns import is_lone_input
from lockstep.readers.rows import Row
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 1024


class Line(NamedTuple):
    number: int
    kept: dict[str, Any]  # the cells to copy to the output
    query: Query


class FileInput:
    """Iterates over a file's inputs in order. The constructor reads it all once, so any fault in it shows at once.

    Args:
        tasks: The tasks to ask. If there are several, those whose columns the file lacks are left out.
        location: A file, a glob or a folder.
        root: The folder at which a relative `location` starts.
        typed: For each task, the keys of the file's format that were given for this input.
        keep: The columns to copy. In plain text, `text` is the line itself.

    Attributes:
        tasks: The tasks that fit the file.
        files: The files that are read.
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
        readers: dict[Selection, list[str]] = {}  # tasks that read alike share one reading of the file
        for name, task in tasks.items():
            rows = unlabelled_rows(task, location, root, typed.get(name, ()), keep, keep_blank_rows=True)
            readers.setdefault(rows, []).append(name)
        self._feeds: list[tuple[list[str], StreamFeed]] = []
        misfits: list[tuple[list[str], InputError]] = []
        for rows, names in readers.items():
            inputs = replace(rows, fields=rows.fields[: len(rows.fields) - len(keep)])
            if misfit := _first_fault(inputs):
                misfits.append((names, misfit))
                continue
            if self.keep == ["text"] and is_lone_input(inputs.fields) and _first_fault(rows):
                rows = inputs
            self._feeds.append((names, StreamFeed(tasks[names[0]], rows, rows.survey(type(tasks[names[0]])))))
        if not self._feeds:
            raise misfits[0][1]
        for names, misfit in misfits:
            log.warning(f"leaving out {', '.join(names)}. {misfit}")
        if len(counts := {len(feed): names[0] for names, feed in self._feeds}) > 1:
            found = ", ".join(f"{name} {count:,}" for count, name in counts.items())
            log.warning(f"the tasks find different numbers of rows ({found}), so some lines lack some tasks.")
        self.tasks = {name: tasks[name] for names, _ in self._feeds for name in names}
        self.files = self._feeds[0][1].rows.source.files

    def __len__(self) -> int:
        """The number of inputs, for a progress bar."""
        return max(len(feed) for _, feed in self._feeds)

    def __iter__(self) -> Iterator[Line]:
        order = {str(file): index for index, file in enumerate(self.files)}

        def place(item: tuple[Row, list[str]]) -> tuple[int, int]:
            return order.get(item[0].file, 0), item[0].line

        merged = heapq.merge(*(_rows(feed, names) for names, feed in self._feeds), key=place)
        for (_, number), items in groupby(merged, place):
            line = Line(number, {}, {})
            for row, names in items:
                task = self.tasks[names[0]]
                inputs = len(task.input_fields(task.spec))
                cells = row.values[inputs:-1] or [_as_written(row.values[0])] * len(self.keep)
                line.kept.update(zip(self.keep, cells, strict=True))
                line.query.update(dict.fromkeys(names, row._replace(values=(*row.values[:inputs], None))))
            yield line


def _first_fault(rows: Selection) -> InputError | None:
    """Why not even the first row can be read, or None. A blank row fits any task, so it does not count."""
    try:
        next((row for row in rows if not is_empty_text(row.values)), None)
    except InputError as error:
        return error
    return None


def _rows(feed: StreamFeed, names: list[str]) -> Iterator[tuple[Row, list[str]]]:
    for start in range(0, len(feed), ROWS_AT_ONCE):
        draw = Draw(names[0], len(feed), start, min(start + ROWS_AT_ONCE, len(feed)))
        yield from ((row, names) for row in feed.read(draw).rows)


def _as_written(value: Any) -> Any:
    return getattr(value, "text", value)  # words that were cut from a text know that text
