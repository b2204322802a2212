"""From a task's settings to its checked, tokenised splits."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

from lockstep.data.cache import Cache, code_of
from lockstep.data.checks import check_slices, is_sorted
from lockstep.data.earlier_holdouts import earlier_holdouts
from lockstep.data.feeds import CachedFeed, StreamFeed, TaskFeed
from lockstep.data.folds import Fold, choose_fold
from lockstep.data.groups import Reading, shared_rows
from lockstep.data.holdout import choose_holdout
from lockstep.data.screening import commonest_spellings
from lockstep.data.selection import HeldOutRows, Holdout, Selection, fields_of
from lockstep.errors import InputError, suggest
from lockstep.readers.rows import Shape
from lockstep.readers.sources import ReadOptions, Source, locate
from lockstep.tasks.base import Survey, Task, kind_of
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.survey import CERTAIN_SEPARATORS, STREAM_SAMPLE, joined_label, surveyed_rows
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


def _kind_key(task: Task) -> tuple[Any, ...]:
    """What decides a task's `group_keys` and `strata`, besides the rows."""
    return type(task).__qualname__, code_of(type(task)), task.options


@dataclass(frozen=True)
class Preparer:
    """Builds tasks and their examples.

    Attributes:
        root: The folder at which relative paths start.
        cache: Where surveys and tokens are kept.
        seed: Picks the rows that a `val` share holds out, for a task of an earlier release.
        split_seed: Picks them for any other task, unless it was saved with its own.
        init_from: The model that training starts from. The rows that it has trained on are not held out.
        fold: In a cross-validation, the one that is held out in place of a share.
    """

    root: Path
    cache: Cache
    seed: int
    split_seed: int = 0
    init_from: Path | None = None
    fold: Fold | None = None

    def task(
        self,
        name: str,
        spec: TaskSpec,
        tokenizer: Tokenizer,
        max_length: int,
        amend: Callable[[Survey], Survey] = lambda survey: survey,
    ) -> Task:
        """The task, with its labels and statistics taken from its training data. `amend` may change those."""
        kind = kind_of(name, spec)
        if spec.split_by is not None and (spec.release or not isinstance(spec.val, float)):
            raise InputError(f"tasks.{name}.split_by: it needs a `val` that is a share, such as 0.1, and no `release`.")
        with about(f"tasks.{name}.train"):
            select = partial(self._select, name, spec, spec.train, training=True, labels=spec.labels or ())
            survey = self._survey(select(), kind, spec.rows)
            if kind.label_shape is Shape.LABELS and not spec.separator:
                found = survey.counts.keys() - set(spec.labels or ())
                if joined := joined_label(found, set(spec.labels or found), CERTAIN_SEPARATORS):
                    survey = replace(self._survey(select(separator=joined[1]), kind, spec.rows), separator=joined[1])
            if not spec.labels and len(labels := commonest_spellings(survey.counts)) < len(survey.counts):
                rows = select(separator=survey.separator, labels=labels)
                survey = replace(self._survey(rows, kind, spec.rows), separator=survey.separator)
        task = kind(name, spec, amend(survey), tokenizer, max_length)
        if task.metric not in (known := ["loss", *task.metrics()]):
            raise task.error("metric", f"{task.metric!r} is unknown. {suggest(task.metric, known)}")
        return task

    def splits(self, tasks: Mapping[str, Task], splits: tuple[str, ...] = SPLITS) -> Splits:
        """The checked and tokenised examples of `tasks`, for each of the named `splits`."""
        if "train" in splits:
            self._hold_out(tasks.values())
        feeds: Splits = {split: {} for split in splits}
        for split in splits:
            for task in tasks.values():
                with about(f"tasks.{task.name}.{split}"):
                    for name, rows in self._selections(task, split).items():
                        feeds[split][name] = feed = self._feed(task, rows, split)
                        if split == "train":
                            feed.is_sorted = self._is_sorted(feed)
                        else:
                            feed.shared = self.shared_with_training(name, task, rows)
                            self._check_slices(feed)
        return feeds

    def _select(
        self,
        name: str,
        spec: TaskSpec,
        location: Any,
        training: bool = False,
        separator: str = "",
        labels: Iterable[str] = (),
    ) -> Selection:
        fields = fields_of(name, spec, separator)
        weight = spec.weight if training else None
        rows = Selection(source_for(spec, location, self.root), fields, spec.streaming, weight=weight)
        if spec.release == 2:
            return rows
        kind = kind_of(name, spec)
        return replace(rows, screened_by=kind, inputs=len(kind.input_fields(spec)), labels=tuple(labels))

    def _rows_at(self, task: Task, location: Any, training: bool) -> Selection:
        return self._select(task.name, task.spec, location, training, task.survey.separator, task.labels)

    def _hold_out(self, tasks: Iterable[Task]) -> None:
        """Choose the rows of each `val` share that has none yet. Tasks on one file get the same."""
        by_file: dict[tuple[str, int], list[Reading]] = defaultdict(list)
        for task in tasks:
            if isinstance(task.spec.val, float) and not (task.survey.held_out or task.spec.release):
                rows = self._rows_at(task, task.spec.train, training=True)
                content = replace(rows.source, options=ReadOptions()).fingerprint(sampled=True)
                by_file[content, task.survey.rows + task.survey.skipped].append((task, rows))
        for readings in by_file.values():
            readings.sort(key=lambda reading: (reading[0].spec.split_by is None, reading[0].name))
            held_out = self._held_out_rows(readings)
            for task, _ in readings:
                task.survey = replace(task.survey, held_out=held_out, held_share=cast(float, task.spec.val))

    def _held_out_rows(self, readings: Sequence[Reading]) -> str:
        names = ", ".join(task.name for task, _ in readings)
        shares = {cast(float, task.spec.val) for task, _ in readings}
        if len(shares) > 1:
            log.warning(f"{names} read one file, so they hold out the same rows: the largest share, {max(shares):g}.")
        earlier = list(earlier_holdouts(self.init_from, readings, self.cache)) if self.init_from else []
        choosing = (self.fold or max(shares), self.split_seed, earlier)
        choose: Callable[..., Any] = choose_fold if self.fold else choose_holdout
        key = [(rows.key, task.spec.split_by, _kind_key(task)) for task, rows in readings]
        with about(f"tasks.{readings[0][0].name}.train"):
            held_out, warnings = self.cache.plain(("holdout", key, choosing), lambda: choose(readings, *choosing))
        if earlier:
            log.info(f"{names}: validation keeps the rows of init_from. `val` and data.split_seed pick only new ones.")
        for warning in warnings:
            log.warning(f"{names}: {warning}")
        return held_out

    def _holdout(self, task: Task) -> HeldOutRows | Holdout:
        """The rows of the task's `val` share."""
        survey, share = task.survey, cast(float, task.spec.val)
        if task.spec.release == 2:
            if survey.rows + survey.skipped < 2:
                raise task.error("val", "a share cannot be held out of a single row.")
            return Holdout.of_share(
                survey.rows + survey.skipped, share, self.seed if survey.seed is None else survey.seed
            )
        if share != survey.held_share:
            raise task.error("val", f"training held out {survey.held_share:.0%} of the rows, and saw all the others.")
        return HeldOutRows(survey.held_out)

    def _selections(self, task: Task, split: str) -> dict[str, Selection]:
        spec, location = task.spec, getattr(task.spec, split)
        select = partial(self._rows_at, task, training=split == "train")
        if isinstance(spec.val, float) and split != "test":
            holdout, whole = self._holdout(task), select(spec.train)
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

    def _is_sorted(self, feed: TaskFeed) -> bool:
        task, spec = feed.task, feed.task.spec
        surveyed = surveyed_rows(task)
        if not (spec.streaming and task.label_shape) or min(len(feed), surveyed) <= spec.shuffle_buffer:
            return False
        key = ("sorted", feed.rows.key, _kind_key(task), spec.shuffle_buffer, spec.rows)
        return self.cache.plain(key, lambda: is_sorted(task, islice(feed.rows, surveyed)))

    def _check_slices(self, feed: TaskFeed) -> None:
        if columns := feed.task.spec.slice_columns:
            self.cache.plain(("slices", feed.rows.key, columns), lambda: check_slices(feed.rows, columns))

    def shared_with_training(self, name: str, task: Task, rows: Selection) -> frozenset[int]:
        """The numbers of those of a set's `rows` that belong with one that `task` has trained on.

        A saved model's training data may be gone. Of a stream that states its length, only the start is read.
        """
        try:
            trained = self._selections(task, "train")[task.name]
            if not trained.has_content(task.survey.fingerprint):
                raise InputError(f"{trained.source} has changed")
            key, limit = ("shared", rows.key, trained.key, _kind_key(task), task.spec.rows), surveyed_rows(task)
            return frozenset(self.cache.plain(key, lambda: shared_rows(task, rows, islice(trained, limit))))
        except InputError:
            log.info(f"{name} is not compared with its training data, which has moved or changed.")
            return frozenset()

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
        if unlabelled := survey.skipped - sum(survey.skipped_for.values()):
            log.warning(f"{task.name} skips {unlabelled:,} rows of {rows.source} that have {task.skipped_when}.")
        for reason, count in survey.skipped_for.items():
            log.warning(f"{task.name} skips {count:,} rows that have {reason}. The first: {survey.first_seen[reason]}.")
        for remark, count in survey.remarks.items():
            log.warning(
                f"{task.name}: {count:,} of {survey.rows:,} rows {remark}. The first: {survey.first_seen[remark]}."
            )
        if split != "train" and task.searches_corpus:
            rows = replace(rows, with_corpus=True)
        return self.tokenised(task, rows, survey)

    def tokenised(self, task: Task, rows: Selection, survey: Survey) -> TaskFeed:
        """`rows`, which have been checked, as `task` encodes them."""
        if rows.streaming:
            return StreamFeed(task, rows, survey)
        return CachedFeed(task, rows, survey, self.cache.tokens(rows, task))
