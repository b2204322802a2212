"""The rows to choose from: a random sample of a file's distinct texts, without those that are known already."""

import copy
import heapq
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

import numpy as np

from lockstep.addons.predict.file_input import ROWS_AT_ONCE, FileInput, Line
from lockstep.addons.predict.file_results import FileSettings, root_of
from lockstep.data.cache import Cache
from lockstep.data.prepare import Preparer, about, unlabelled_docs
from lockstep.data.seen import RowHashes, cached_hashes
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)


def known_to_model(tasks: Mapping[str, Task], settings: FileSettings) -> Iterator[np.ndarray]:
    """The hashes of the texts that a saved model has trained on, and of those that it is scored on."""
    preparer = Preparer(settings.data.root, Cache(settings.data.cache_dir))
    seen = preparer.seen_by(settings.model_dir, tasks.values())
    yield from (seen.trained, seen.held_out)
    for task in tasks.values():
        for split in ("val", "test") if not isinstance(task.spec.val, float) else ("test",):
            try:
                for docs in preparer.sets(task, split).values():
                    yield cached_hashes(task, docs, preparer.cache).hashes
            except InputError as error:
                log.warning(f"rows of tasks.{task.name}.{split} may be chosen, unless exclude= names them. {error}")


def hashes_in(file: str, task: Task, settings: FileSettings) -> np.ndarray:
    """Those of a file of `exclude`. Lockstep or a tool has written it, so no keys of a format apply to it."""
    task = copy.copy(task)
    task.spec = task.spec.model_copy(update={"train": None})
    with about("exclude"):
        return RowHashes.of(task, unlabelled_docs(task, file, root_of(file, settings))).hashes


def draw_pool(
    lines: FileInput, known: Iterable[np.ndarray], size: int, seed: int, advance: Callable[[int], None]
) -> tuple[list[int], int]:
    """The numbers of up to `size` rows in a random order, and how many rows were left out as `known`.

    Each text gets a random number from its hash, and the lowest win. So copies meet, the file's order does not count,
    and memory does not grow with the file.
    """
    sorted_known = np.sort(np.concatenate([np.zeros(0, np.int64), *known]))
    first_rows: dict[int, int] = {}
    start = left_out = 0
    for count, by_task in _hashed(lines):
        texts: dict[int, dict[int, int]] = {}  # for each row that has a text, each task's first hash
        for task, hashes in enumerate(by_task):
            for row, value in zip(hashes.rows.tolist(), hashes.hashes.tolist(), strict=True):
                texts.setdefault(row, {}).setdefault(task, value)
        are_known = {row for hashes in by_task for row in hashes.rows_in(sorted_known).tolist()}
        for row in sorted(texts.keys() - are_known):
            first_rows.setdefault(seed_for(seed, "select", *texts[row].values()), start + row)
        if len(first_rows) > 2 * size:
            first_rows = dict(heapq.nsmallest(size, first_rows.items()))
        start, left_out = start + count, left_out + len(are_known)
        advance(count)
    return [row for _, row in heapq.nsmallest(size, first_rows.items())], left_out


def _hashed(lines: FileInput) -> Iterator[tuple[int, list[RowHashes]]]:
    """The size of each part of the file, and its hashes for each task. An empty input has none."""
    readers = {name: task.reader(task.spec).for_prediction() for name, task in lines.tasks.items()}

    def doc_of(line: Line, name: str) -> Doc:
        return line.query[name] if name in line.query and not readers[name].is_empty(line.query[name]) else Doc(("",))

    remaining = iter(lines)
    while part := list(islice(remaining, ROWS_AT_ONCE)):
        docs = {name: [doc_of(line, name) for line in part] for name in readers}
        yield len(part), [RowHashes.of(task, docs[name]) for name, task in lines.tasks.items()]
