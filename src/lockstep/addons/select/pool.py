"""The rows to choose from: a random sample of a file's distinct texts, without those that are known already."""

import copy
import heapq
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product

import numpy as np

from lockstep.addons.predict.file_input import ROWS_AT_ONCE, FileInput, Line
from lockstep.addons.predict.file_results import FileSettings, root_of
from lockstep.addons.saved_runs.recorded import recorded_settings
from lockstep.data.cache import Cache
from lockstep.data.prepare import Preparer, about, unlabelled_docs
from lockstep.data.seen import RowHashes, cached_hashes
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.spec import TaskSpec

log = logging.getLogger(__name__)


def known_hashes(tasks: Mapping[str, Task], settings: FileSettings, exclude: Sequence[str]) -> list[np.ndarray]:
    """Those of the files `exclude`, and of the texts that a saved model has been trained or scored on."""
    saved = recorded_settings(settings.model_dir)["tasks"] if settings.run_dir else {}
    as_trained = {name: _with_spec(task, TaskSpec(**saved[name])) for name, task in tasks.items() if name in saved}
    known = list(_known_to_model(as_trained.values(), settings)) if settings.run_dir else []
    for file, (name, task) in product(exclude, tasks.items()):
        try:
            known.append(_hashes_in(file, task, settings))
        except InputError:  # an earlier round may have the columns of training, where the input has other names
            known.append(_hashes_in(file, as_trained.get(name, task), settings))
    return known


def _known_to_model(tasks: Collection[Task], settings: FileSettings) -> Iterator[np.ndarray]:
    preparer = Preparer(settings.data.root, Cache(settings.data.cache_dir))
    seen = preparer.seen_by(settings.model_dir, tasks)
    yield from (seen.trained, seen.held_out)
    for task in tasks:
        for split in ("test",) if isinstance(task.spec.val, float) else ("val", "test"):
            try:
                for docs in preparer.sets(task, split).values():
                    yield cached_hashes(task, docs, preparer.cache).hashes
            except InputError as error:
                log.warning(f"rows of tasks.{task.name}.{split} may be chosen, unless exclude= names them. {error}")


def _hashes_in(file: str, task: Task, settings: FileSettings) -> np.ndarray:
    """Lockstep or an annotation tool has written the file, so the task's keys for its `train` format do not apply."""
    task = _with_spec(task, task.spec.model_copy(update={"train": None}))
    with about("exclude"):
        return RowHashes.of(task, unlabelled_docs(task, file, root_of(file, settings))).hashes


def _with_spec(task: Task, spec: TaskSpec) -> Task:
    task = copy.copy(task)
    task.spec = spec
    return task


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
