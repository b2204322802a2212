"""From a task's settings to its checked, tokenised splits."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.data.cache import Cache
from lockstep.data.feeds import CachedFeed, StreamFeed, TaskFeed
from lockstep.data.selection import Holdout, Selection, fields_of
from lockstep.errors import InputError, suggest
from lockstep.readers.rows import Shape
from lockstep.readers.sources import ReadOptions, Source, locate
from lockstep.tasks.base import Survey, Task, kind_of
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.survey import CERTAIN_SEPARATORS, STREAM_SAMPLE, joined_label
from lockstep.tasks.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")

Splits = dict[str, dict[str, TaskFeed]]  # split -> "task" or "task/set" -> examples


@contextmanager
def about(key: str) -> Iterator[None]:
    """Name the setting in errors that know only the file."""
    try:
        yield
    except InputError as error:
        raise error if str(error).startswith("tasks.") else InputError(f"{key}: {error}") from None


def source_for(spec: TaskSpec, location: Any, root: Path) -> Source:
    """The files or data set at `location`, below `root`, to be read with the reader keys in `spec`."""
    options = ReadOptions(spec.format, spec.delimiter, spec.quoting, spec.encoding, spec.header, spec.group)
    # Files of texts are seldom in the format of the judgements that name them.
    queries, corpus = (
        locate(each, root, ReadOptions(encoding=spec.encoding)) if each else None
        for each in (spec.queries, spec.corpus)
    )
    return replace(locate(location, root, options, spec.streaming), queries=queries, corpus=corpus)


@dataclass(frozen=True)
class Preparer:
    """Builds tasks and their examples.

    Attributes:
        root: The folder at which relative paths start.
        cache: Where surveys and tokens are kept.
        seed: Picks the rows that a `val` share holds out.
    """

    root: Path
    cache: Cache
    seed: int

    def task(self, name: str, spec: TaskSpec, tokenizer: Tokenizer, max_length: int) -> Task:
        """The task, with its labels and statistics taken from its training data."""
        kind = kind_of(name, spec)
        with about(f"tasks.{name}.train"):
            survey = self._survey(self._select(name, spec, spec.train, training=True), kind, spec.rows)
            if kind.label_shape is Shape.LABELS and not spec.separator:
                found = survey.counts.keys() - set(spec.labels or ())
                if joined := joined_label(found, set(spec.labels or found), CERTAIN_SEPARATORS):
                    rows = self._select(name, spec, spec.train, training=True, separator=joined[1])
                    survey = replace(self._survey(rows, kind, spec.rows), separator=joined[1])
        task = kind(name, spec, survey, tokenizer, max_length)
        if task.metric not in (known := ["loss", *task.metrics()]):
            raise task.error("metric", f"{task.metric!r} is unknown. {suggest(task.metric, known)}")
        return task

    def splits(self, tasks: Mapping[str, Task], splits: tuple[str, ...] = SPLITS) -> Splits:
        """The checked and tokenised examples of `tasks`, for each of the named `splits`."""
        feeds: Splits = {split: {} for split in splits}
        for split in splits:
            for task in tasks.values():
                with about(f"tasks.{task.name}.{split}"):
                    for name, rows in self._selections(task, split).items():
                        feeds[split][name] = self._feed(task, rows, split)
        return feeds

    def _select(
        self, name: str, spec: TaskSpec, location: Any, training: bool = False, separator: str = ""
    ) -> Selection:
        fields = fields_of(name, spec, separator)
        weight = spec.weight if training else None
        return Selection(source_for(spec, location, self.root), fields, spec.streaming, weight=weight)

    def _selections(self, task: Task, split: str) -> dict[str, Selection]:
        spec, location = task.spec, getattr(task.spec, split)
        select = partial(self._select, task.name, spec, training=split == "train", separator=task.survey.separator)
        if isinstance(spec.val, float) and split != "test":
            rows = task.survey.rows + task.survey.skipped
            if rows < 2:
                raise task.error("val", "a share cannot be held out of a single row.")
            seed = self.seed if task.survey.seed is None else task.survey.seed
            holdout = Holdout(rows, min(max(1, round(spec.val * rows)), rows - 1), seed)
            whole = select(spec.train)
            if not whole.has_content(task.survey.fingerprint):
                raise task.error(
                    "val", f"{whole.source} has changed since training, so its held-out rows are not known."
                )
            return {task.name: replace(whole, holdout=holdout, held_out=split == "val")}
        if location is None:
            return {}
        if split != "train" and isinstance(location, dict) and "hub" not in location:
            return {f"{task.name}/{key}": select(each) for key, each in location.items()}
        return {task.name: select(location)}

    def _survey(self, rows: Selection, kind: type[Task], stated_rows: int | None) -> Survey:
        if stated_rows is None:
            return self.cache.survey(rows, kind)
        sample = self.cache.survey(rows, kind, STREAM_SAMPLE)
        if sample.rows < stated_rows and sample.rows + sample.skipped < STREAM_SAMPLE:
            raise InputError(f"`rows` is {stated_rows:,}, and {rows.source} has only {sample.rows:,}.")
        return replace(sample, rows=stated_rows)

    def _feed(self, task: Task, rows: Selection, split: str) -> TaskFeed:
        survey = self._survey(rows, type(task), task.spec.rows if split == "train" else None)
        for warning in task.check_columns(rows.source):
            log.warning(warning)
        for warning in task.check_labels(task.survey if split == "train" else survey)[:5]:
            log.warning(warning)
        if survey.skipped:
            log.warning(f"{task.name} skips {survey.skipped:,} rows of {rows.source} that have {task.skipped_when}.")
        for remark, count in survey.remarks.items():
            log.warning(
                f"{task.name}: {count:,} of {survey.rows:,} rows {remark}. The first: {survey.first_seen[remark]}."
            )
        if split != "train" and task.searches_corpus:
            rows = replace(rows, with_corpus=True)
        if rows.streaming:
            return StreamFeed(task, rows, survey)
        return CachedFeed(task, rows, survey, self.cache.tokens(rows, task))
