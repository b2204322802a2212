"""From a task's settings to its checked, tokenised sets."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice, product
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

from lockstep import registry
from lockstep.data.cache import Cache
from lockstep.data.checks import check_set
from lockstep.data.code_hash import code_of
from lockstep.data.doc_set import Additions, DocSet, Spellings, commonest_spellings
from lockstep.data.doubts import is_sorted
from lockstep.data.feeds import CachedFeed, StreamFeed, TaskFeed
from lockstep.data.groups import TaskDocs, kind_key
from lockstep.data.holdout import choose_holdout
from lockstep.data.seen import Seen, record_of_file, record_splits, seen_rows
from lockstep.data.surveying import take_survey
from lockstep.errors import InputError, suggest
from lockstep.readers.base import DocReader
from lockstep.readers.columns import Column
from lockstep.readers.sources import ReadOptions, Source
from lockstep.row_mask import RowMask
from lockstep.storage.manifest import SEEN, read_manifest
from lockstep.tasks.base import Task
from lockstep.tasks.kinds import kind_of
from lockstep.tasks.labels import STREAM_SAMPLE, Decisions, Survey, surveyed_rows
from lockstep.tasks.spec import SETS, TaskSpec
from lockstep.tasks.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Splits = dict[str, dict[str, TaskFeed]]  # split -> "task" or "task/set" -> examples
FORMAT_KEYS = ("format", "delimiter", "quoting", "header", "skip_rows", "encoding")  # they describe one type of file


@runtime_checkable
class AddsToScoredSets(Protocol):
    def additions_to(self, source: Source) -> Additions | None:
        """What the kind adds to the documents of a validation or test set, after they have been checked."""


@contextmanager
def about(key: str) -> Iterator[None]:
    """Name the setting in errors that know only the file."""
    try:
        yield
    except InputError as error:
        raise error if str(error).startswith("tasks.") else InputError(f"{key}: {error}") from None


@dataclass(frozen=True)
class Preparer:
    """Builds tasks and their examples."""

    root: Path  # the folder at which relative paths start
    cache: Cache
    split_seed: int = 0  # picks the rows that a `val` share holds out, unless the task has decided on them already
    seen: Seen = field(default_factory=Seen)  # the texts of the models that the run scores, or learns from
    choose: Callable[..., tuple[str, list[str]]] | None = None  # in place of `choose_holdout`; its repr keys the cache
    scored: Container[str] = ("val", "test")  # the splits to be scored, which need the tasks' `scoring_columns`

    def task(
        self,
        name: str,
        spec: TaskSpec,
        tokenizer: Tokenizer,
        decided: Decisions,
        amend: Callable[[Survey], Survey] = lambda survey: survey,
    ) -> Task:
        """The task, with its labels and statistics taken from its training data. `amend` may change those."""
        kind = kind_of(name, spec)
        if spec.split_by is not None and not isinstance(spec.val, float):
            raise InputError(f"tasks.{name}.split_by: it needs a `val` that is a share, such as 0.1.")
        with about(f"tasks.{name}.train"):
            docs = self._read(kind.reader(spec), spec.train, "train", spec.labels or ())
            survey = self._survey(docs, kind, spec.rows)
            if learnt := docs.reader.learn_from(survey):
                docs = self._read(docs.reader.given(replace(survey, **learnt)), spec.train, "train", spec.labels or ())
                survey = self._survey(docs, kind, spec.rows)
            if not spec.labels and len(labels := commonest_spellings(survey.counts)) < len(survey.counts):
                survey = self._survey(replace(docs, spellings=Spellings(tuple(labels))), kind, spec.rows)
        task = kind(name, spec, amend(replace(survey, **learnt)), decided, tokenizer)
        if task.metric not in (known := ["loss", *task.metrics()]):
            raise task.error("metric", f"{task.metric!r} is unknown. {suggest(task.metric, known)}")
        return task

    def splits(self, tasks: Mapping[str, Task], splits: tuple[str, ...] = SETS) -> Splits:
        """The checked and tokenised examples of `tasks`, for each of the named `splits`."""
        if "train" in splits:
            self._hold_out(tasks.values())
        feeds: Splits = {split: {} for split in splits}
        for split in splits:
            for task in tasks.values():
                with about(f"tasks.{task.name}.{split}"):
                    for name, docs in self.sets(task, split).items():
                        feeds[split][name] = self._feed(task, docs, split)
        record_splits(feeds, self.seen, self.cache)
        return feeds

    def _read(self, reader: DocReader, location: Any, split: str, labels: Sequence[str]) -> DocSet:
        """All documents at `location`. Unless they are streamed, the files are parsed now, or have been before."""
        spec, has_share = reader.spec, split == "train" and isinstance(reader.spec.val, float)
        is_scored = ("val" if has_share else split) in self.scored
        named = [(key, name) for key, names in spec.scoring_columns.items() for name in names if is_scored]
        if has_share and spec.split_by is not None:
            named.append(("split_by", spec.split_by))
        kept = tuple(Column(key, name, is_incidental=True) for key, name in named)
        reader = replace(reader, weight=spec.weight if split == "train" else None, kept=kept)
        source, spellings = reader.locate(location, self.root), Spellings(tuple(labels)) if labels else None
        docs = DocSet(source, reader, source.fingerprint(sampled=spec.streaming), spellings=spellings)
        return docs if spec.streaming else self.cache.with_table(docs)

    def docs_at(self, task: Task, location: Any, split: str) -> DocSet:
        """All documents at `location`, as `task` reads a set of that `split`."""
        return self._read(task.reader(task.spec).given(task.survey), location, split, task.labels)

    def _hold_out(self, tasks: Iterable[Task]) -> None:
        """Choose the rows of each `val` share that has none yet. Tasks on one file get the same."""
        by_file: dict[tuple[str, int], list[TaskDocs]] = defaultdict(list)
        for task in tasks:
            if isinstance(task.spec.val, float) and not task.decided.held_out:
                docs = self.docs_at(task, task.spec.train, "train")
                content = replace(docs.source, options=ReadOptions()).fingerprint(sampled=True)
                by_file[content, task.survey.all_rows].append((task, docs))
        for readings in by_file.values():
            readings.sort(key=lambda reading: (reading[0].spec.split_by is None, reading[0].name))
            held_out = self._held_out_rows(readings)
            for task, _ in readings:
                task.decided.held_out, task.decided.held_share = held_out, cast(float, task.spec.val)

    def _held_out_rows(self, readings: Sequence[TaskDocs]) -> str:
        names = ", ".join(task.name for task, _ in readings)
        shares = {cast(float, task.spec.val) for task, _ in readings}
        if len(shares) > 1:
            log.warning(f"{names} read one file, so they hold out the same rows: the largest share, {max(shares):g}.")
        choosing = (max(shares), self.split_seed, self.seen)
        choose = self.choose or choose_holdout
        key = [(docs.key, kind_key(task)) for task, docs in readings], self.choose
        with about(f"tasks.{readings[0][0].name}.train"):
            held_out, warnings = self.cache.plain(("holdout", key, choosing), lambda: choose(readings, *choosing))
        if any(seen_rows(task, docs, self.seen, self.cache) for task, docs in readings):
            log.info(f"{names}: an earlier model's rows stay on their side. `val` and data.split_seed pick new ones.")
        for warning in warnings:
            log.warning(f"{names}: {warning}")
        return held_out

    def sets(self, task: Task, split: str) -> dict[str, DocSet]:
        """The documents of each set of that `split`, by the set's name."""
        location = getattr(task.spec, split)
        if isinstance(task.spec.val, float) and split != "test":
            return {task.name: self._side_of_holdout(task, held_out=split == "val")}
        if location is None:
            return {}
        if split != "train" and isinstance(location, dict) and "hub" not in location:
            return {f"{task.name}/{key}": self.docs_at(task, each, split) for key, each in location.items()}
        return {task.name: self.docs_at(task, location, split)}

    def _side_of_holdout(self, task: Task, held_out: bool) -> DocSet:
        if task.spec.val != (share := task.decided.held_share):
            raise task.error("val", f"training held out {share:.0%} of the rows, and saw all the others.")
        docs = self.docs_at(task, task.spec.train, "train")
        if not docs.has_content(task.survey.fingerprint):
            raise task.error("val", f"{docs.source} has changed since training, so its held-out rows are not known.")
        side = RowMask(task.decided.held_out).mask(task.survey.all_rows) == held_out
        return replace(docs, selected=RowMask.of(side), is_share=True, weighted=not held_out)

    def _is_sorted(self, feed: TaskFeed) -> bool:
        task, spec = feed.task, feed.task.spec
        surveyed = surveyed_rows(spec, task.survey)
        if not (spec.streaming and feed.docs.reader.annotation) or min(len(feed), surveyed) <= spec.shuffle_buffer:
            return False
        key = ("sorted", feed.docs.key, kind_key(task), spec.shuffle_buffer, spec.rows)
        return self.cache.plain(key, lambda: is_sorted(task, islice(feed.docs, surveyed)))

    def seen_by(self, model: Path, tasks: Iterable[Task]) -> Seen:
        """The record of the saved `model`. If it has none, `tasks` may lead to its training data."""
        if (model / SEEN).exists():
            return Seen.from_file((model / SEEN).read_bytes(), model / SEEN)
        for rebuild in registry.all_of("migrations", "seen texts"):
            return rebuild(model, list(tasks), self)
        log.warning(f"{model} has no record of the texts that it trained on. A score on any of them flatters it.")
        return Seen()

    def seen_in_other_columns(self, model: Path, tasks: Iterable[Task]) -> Seen:
        """The rows that the saved `model` has learnt the labels of, where `tasks` read other `text` columns of them.

        Its record has only the columns that it read, so this holds only for a file that is unchanged.
        """
        seen = Seen()
        for task, saved in product(tasks, read_manifest(model)["tasks"].values()):
            spec, is_same_file = saved["spec"], saved["survey"].get("fingerprint") == task.survey.fingerprint
            learns_the_same = (spec["kind"], spec.get("label")) == (task.spec.kind, task.spec.label)
            if is_same_file and learns_the_same and spec.get("text") != task.spec.text:
                docs, rows = self.docs_at(task, task.spec.train, "train"), Survey(**saved["survey"]).all_rows
                if docs.reader.annotation and rows == task.survey.all_rows:
                    seen |= record_of_file(task, docs, rows, saved["decided"]["held_out"], self.cache)
        return seen

    def _survey(self, docs: DocSet, kind: type[Task], stated_rows: int | None) -> Survey:
        if stated_rows is None:
            return self.cache.survey(docs, kind)
        sample = self.cache.survey(docs, kind, STREAM_SAMPLE)
        if sample.rows < stated_rows and sample.all_rows < STREAM_SAMPLE:
            raise InputError(f"`rows` is {stated_rows:,}, and {docs.source} has only {sample.rows:,}.")
        return replace(sample, rows=stated_rows)

    def _feed(self, task: Task, docs: DocSet, split: str) -> TaskFeed:
        """One set, checked and tokenised. Each check that reads it is cached."""
        reader, source, is_training = docs.reader, docs.source, split == "train"
        survey = self._survey(docs, type(task), task.spec.rows if is_training else None)
        key = ("columns", docs.fingerprint, reader.key, code_of(type(reader)), str(source), task.name, task.spec.weight)
        for warning in self.cache.plain(key, lambda: reader.check(source, task.name)):
            log.warning(warning)
        for warning in check_set(task, docs, survey, is_training):
            log.warning(warning)
        if not is_training and isinstance(task, AddsToScoredSets):
            docs = replace(docs, additions=task.additions_to(source))
        feed = self.tokenised(task, docs, survey)
        if is_training:
            feed.is_sorted = self._is_sorted(feed)
        return feed

    def tokenised(self, task: Task, docs: DocSet, survey: Survey) -> TaskFeed:
        """`docs`, which have been checked, as `task` encodes them."""
        if docs.table is None:
            return StreamFeed(task, docs, survey)
        return CachedFeed(task, docs, survey, self.cache.tokens(docs, task))


# The input of a prediction. It is read as a stream, so it may be of any size and leaves nothing in the cache.


def unlabelled_docs(
    task: Task,
    location: Any,
    root: Path,
    typed: Collection[str] = (),
    keep: Sequence[str | int] = (),
    keep_blank_rows: bool = False,
) -> DocSet:
    """The task's inputs at `location`, with the further columns `keep`. `keep_blank_rows` gives each row a result.

    The task's `FORMAT_KEYS` apply only to a file of its training file's type, unless they were `typed` for this input.
    """
    alike = isinstance(task.spec.train, str) and Path(task.spec.train).suffix == Path(str(location)).suffix
    spec = task.spec.model_copy(update={key: None for key in FORMAT_KEYS if not alike and key not in typed})
    spec = spec.model_copy(update={"skip_rows": task.spec.skip_rows if "skip_rows" in typed else 0})  # they may be data
    if spec.encoding and "encoding" not in typed:
        log.warning(
            f"reading the input as {spec.encoding}, as in training. To change that, set tasks.{task.name}.encoding."
        )
    reader = replace(task.reader(spec).for_prediction(), kept=tuple(Column("keep", column) for column in keep))
    source = reader.locate(location, root)
    source = replace(source, options=replace(source.options, keep_blank_rows=keep_blank_rows))
    return DocSet(source, reader, source.fingerprint())


def stream_of(task: Task, docs: DocSet) -> StreamFeed:
    """`docs` for a loader, after they have been checked."""
    return StreamFeed(task, docs, take_survey(docs, type(task)))
