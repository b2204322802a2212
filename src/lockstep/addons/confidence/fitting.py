"""After training: fit each task's `Calibration` to its validation sets, and to some of its training rows."""

import logging
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from lockstep.addons.confidence.answers import MIN_ROWS, Answers
from lockstep.addons.confidence.calibration import (
    ClassVectors,
    calibration_of,
    has_confidence,
    have_words,
    lacks_threshold,
    set_calibration,
    why_it_never_answers,
)
from lockstep.addons.confidence.calibrators import calibrator_of
from lockstep.data.cache import chunks
from lockstep.data.feeds import CachedFeed, InMemory, TaskFeed
from lockstep.data.groups import bare
from lockstep.data.loading import Feeds
from lockstep.doc import Doc
from lockstep.model.heads import problem_type
from lockstep.model.inference import predicted_docs
from lockstep.scoring import Scorer, task_of
from lockstep.seeds import generator_for, seed_for
from lockstep.tasks.base import Task, examples_of
from lockstep.tasks.batch import Example

log = logging.getLogger(__name__)

# The training rows that a task reads. Within the bounds they are a share of those that the run has trained on.
LEAST_ROWS, MOST_ROWS, SHARE_OF_TRAINING, LEAST_PER_CLASS = 64, 3000, 0.06, 4
MOST_OUT_OF_SCOPE = 256  # texts whose vectors are kept
MAX_SEARCHED = 50_000  # rows that are looked at, for the sake of a rare class
MAX_SEARCHED_IN_A_STREAM = 10_000  # its first rows, which have to be tokenised
# What is measured of a row. It is `new` unless it is empty, or the model has trained on it.
MEASURED = np.dtype([("row", int), ("confidence", float), ("right", bool), ("text", int), ("new", bool)])


@runtime_checkable
class OutOfFold(Protocol):
    """A feature of a run that trains on all rows, after a cross-validation. Those rows take the place of `val`."""

    feeds: Feeds  # by task

    def folds(self, scorer: Scorer, task: str) -> Iterator[tuple[Scorer, Feeds]]:
        """For each fold, `scorer` with that fold's model, and the rows that it held out."""

    def row_numbers(self, task: str) -> np.ndarray:
        """The numbers in `feeds` of those rows, fold after fold."""

    def record_confidence(self, task: str, confidence: np.ndarray) -> None:
        """Put the `confidence` of those rows, in that order, into their table. Only rank 0 calls it."""


def fit_calibrations(
    scorer: Scorer,
    train: Feeds,
    val: Feeds,
    out_of_scope: Feeds,
    frozen: Container[str],
    rows_trained: float,
    run_dir: Path,
    out_of_fold: OutOfFold | None = None,
) -> dict[str, np.ndarray]:
    """Fit what the `calibration` of each task lacks. All ranks must call it, and all get the same result.

    A task's validation sets are pooled, without the rows that the model has trained on. A task that `train` lacks, as
    it may a kept one, gets no class vectors. Those in `frozen` keep their temperature or thresholds. `rows_trained`
    counts all steps and tasks. It saves the classifiers' `Answers`, and returns their `MEASURED` validation rows.
    """
    tasks, measured = scorer.network.tasks, {}
    for name, task in tasks.items():
        own = {key: feed for key, feed in val.items() if task_of(key) == name}
        if name not in frozen:
            _calibrate_logits(task, own, _held_out(scorer, name, own, out_of_fold))
        if not has_confidence(task):
            continue
        if not (calibration_of(task).class_vectors or calibration_of(task).abstain_up_to):
            rows = min(max(LEAST_ROWS, SHARE_OF_TRAINING * rows_trained / len(tasks)), MOST_ROWS)
            _fit_class_vectors(scorer, task, train.get(name), out_of_scope.get(name), int(rows))
        if out_of_fold or lacks_threshold(task) or unseen_texts(own.values(), MIN_ROWS) == MIN_ROWS:
            measured[name] = _measure_held_out(task, _held_out(scorer, name, own, out_of_fold))
            _fit_threshold(scorer, task, measured[name], own, out_of_scope.get(name), run_dir)
    return measured


def _held_out(scorer: Scorer, task: str, val: Feeds, out_of_fold: OutOfFold | None) -> Iterable[tuple[Scorer, Feeds]]:
    """Each model whose answers the task is fitted on, with the rows that it has not trained on."""
    return out_of_fold.folds(scorer, task) if out_of_fold else [(scorer, val)]


def _calibrate_logits(task: Task, val: Feeds, held_out: Iterable[tuple[Scorer, Feeds]]) -> None:
    wanted = getattr(task.options, "calibrate", None)
    if wanted is False or task.outputs != len(task.labels):
        return
    if (calibrator := calibrator_of(task)) is None:
        return
    if (rows := sum(len(feed) - len(feed.shared) for feed in val.values())) < MIN_ROWS:
        if rows or wanted:
            log.info(f"{task.name} is not calibrated: that takes {MIN_ROWS} unseen validation rows, and it has {rows}.")
        return
    for scorer, feeds in held_out:
        for batch, output in scorer.read(feeds, "calibrating"):
            if places := [place for place, row in enumerate(batch.ids) if row not in feeds[batch.task].shared]:
                logits = output.logits[places]
                if problem_type(task) == "multi_label_classification":  # a label that a set never marks is no mistake
                    logits[:, [task.labels.ids[label] for label in feeds[batch.task].unmarked_labels]] = -math.inf
                calibrator.update(logits, [_label_ids(task, batch.data.examples[each]) for each in places])
    calibrator.totals = scorer.ranks.all_reduce_sum(calibrator.totals)
    fingerprints = sorted({feed.docs.fingerprint for feed in val.values()})
    set_calibration(task, calibrator.fit(), rows=rows, fingerprints=fingerprints)
    log.info(f"{task.name}: {calibration_of(task).summary()}")


def unseen_texts(val: Iterable[TaskFeed], enough: int) -> int:
    """How many different texts of `val` the model has not trained on, up to `enough`."""
    texts = set[int]()
    for doc in (doc for feed in val for number, doc in enumerate(feed.docs) if number not in feed.shared):
        texts.add(_text_key(doc))
        if len(texts) == enough:
            break
    return len(texts)


def _text_key(doc: Doc) -> int:
    return seed_for(*map(bare, doc.texts))


def _label_ids(task: Task, example: Example) -> list[int]:
    return [task.labels.id(label) for label in example.doc.label_names() if task.labels.knows(label)]


def _kept(out_of_scope: TaskFeed) -> range:
    """The texts whose vectors are kept: at most every other one, so that the threshold has texts that are new to it."""
    return range(0, len(out_of_scope), max(2, math.ceil(len(out_of_scope) / MOST_OUT_OF_SCOPE)))


def _fit_class_vectors(
    scorer: Scorer, task: Task, train: TaskFeed | None, out_of_scope: TaskFeed | None, rows: int
) -> None:
    """From about that many training `rows`."""
    classes = None
    if train is not None:
        rows = MOST_ROWS if lacks_threshold(task) or out_of_scope else rows
        sample = sample_by_class(train, max(LEAST_PER_CLASS, rows // len(task.labels)))
        others = out_of_scope and _sample_of_rows(out_of_scope, _kept(out_of_scope))
        classes = _class_vectors(scorer, task, sample, others)
        set_calibration(task, calibration_of(task), class_vectors=classes)
    if not classes:
        reason = "its training rows are not read" if train is None else "no class has two different training rows"
        log.info(f"{task.name}: its `confidence` is only its `score`, since {reason}.")


def sample_by_class(feed: TaskFeed, per_class: int) -> TaskFeed:
    """Up to `per_class` random rows of each label of a task with one label per row. Rows of weight 0 are left out."""
    task, taken, examples = feed.task, Counter[int](), []
    for example in chain.from_iterable(map(_shuffled, feed.parts)):
        meta = example.doc.meta
        if meta.labelled and meta.weight and taken[label := _label_ids(task, example)[0]] < per_class:
            taken[label] += 1
            examples.append(example)
            if len(examples) == per_class * len(task.labels):
                break
    return _feed_of(examples, feed)


def _sample_of_rows(feed: TaskFeed, numbers: range) -> TaskFeed:
    """The rows with these numbers, but for those whose text is empty."""
    docs = islice(feed.docs, numbers.start, numbers.stop, numbers.step)
    return _feed_of(examples_of(feed.task, [doc for doc in docs if not feed.docs.reader.is_empty(doc)]), feed)


def _feed_of(examples: list[Example], feed: TaskFeed) -> TaskFeed:
    return CachedFeed(feed.task, feed.docs, replace(feed.survey, rows=len(examples)), InMemory(examples))


def _shuffled(feed: TaskFeed) -> Iterator[Example]:
    if isinstance(feed, CachedFeed):
        numbers = generator_for("class sample").choice(len(feed), min(len(feed), MAX_SEARCHED), replace=False)
        return map(feed.file.__getitem__, numbers.tolist())
    docs = islice(feed.docs, min(len(feed), MAX_SEARCHED_IN_A_STREAM))
    return (example for chunk in chunks(docs) for example in examples_of(feed.task, chunk))


def _class_vectors(scorer: Scorer, task: Task, sample: TaskFeed, out_of_scope: TaskFeed | None) -> ClassVectors | None:
    of_classes, of_no_class = (_with_vectors(scorer, feed) if feed else [] for feed in (sample, out_of_scope))

    def fit() -> ClassVectors | None:
        if not of_classes:
            return None
        examples = [example for example, _ in of_classes]
        vectors = torch.stack([vector for _, vector in of_classes + of_no_class])
        classes = torch.tensor([_label_ids(task, example)[0] for example in examples])
        own, others = vectors.split([len(of_classes), len(of_no_class)])
        return ClassVectors.fit(own, classes, have_words(examples, task.tokenizer), others, len(task.labels))

    return scorer.ranks.on_rank_zero(fit)


def _with_vectors(scorer: Scorer, feed: TaskFeed) -> list[tuple[Example, Tensor]]:
    """On rank 0, all examples with their vectors, in an order that no layout changes."""
    own = []
    for batch, output in scorer.read({feed.task.name: feed}, "reading the vectors", with_vectors=True):
        assert output.vectors is not None
        pairs = zip(batch.data.examples, output.vectors, strict=True) if batch.ids else ()
        own += [(example.key, (example, vector.clone())) for example, vector in pairs]
    return [pair for _, pair in sorted(chain(*scorer.ranks.gather(own)), key=itemgetter(0))]


def _fit_threshold(
    scorer: Scorer, task: Task, rows: np.ndarray, val: Feeds, out_of_scope: TaskFeed | None, run_dir: Path
) -> None:
    """Save the task's `Answers`, and fit any threshold that it lacks. An answer to an out-of-scope text is wrong."""
    others = measure_confidence(scorer, {task.name: out_of_scope} if out_of_scope else {})
    if out_of_scope and calibration_of(task).class_vectors:
        others = others[~np.isin(others["row"], _kept(out_of_scope))]
    rows, others = rows[rows["new"]], others[others["new"]]
    both = np.concatenate([rows, others])
    sources = {feed.docs.fingerprint for feed in (*val.values(), out_of_scope) if feed}
    in_scope = np.arange(len(both)) < len(rows)
    answers = Answers(both["confidence"], both["right"], both["text"], in_scope, np.array(sorted(sources)))
    scorer.ranks.on_rank_zero(lambda: answers.save(run_dir, task.name))
    if lacks_threshold(task):
        threshold = answers.threshold(task.options.abstain)
        set_calibration(task, calibration_of(task), abstain_up_to=threshold)
        if reason := why_it_never_answers(task, run_dir / "model"):
            log.warning(reason)
        else:
            log.info(f"{task.name} abstains up to a confidence of {threshold.value:.3g}, fitted on {answers}.")


def _measure_held_out(task: Task, held_out: Iterable[tuple[Scorer, Feeds]]) -> np.ndarray:
    """A fold's model has its own class vectors, which the rows are new to, and takes the temperature of `task`."""
    parts = []
    for scorer, feeds in held_out:
        own = scorer.network.tasks[task.name]
        set_calibration(own, calibration_of(own), temperature=calibration_of(task).temperature)
        parts.append(measure_confidence(scorer, feeds))
    return np.concatenate(parts)


def measure_confidence(scorer: Scorer, feeds: Feeds) -> np.ndarray:
    """The `MEASURED` rows of `feeds`, in their order and on all ranks."""
    rows = []
    for batch, output in scorer.read(feeds, "measuring the confidence") if feeds else ():
        task, feed = scorer.network.tasks[task_of(batch.task)], feeds[batch.task]
        predicted = predicted_docs(task, output, batch.data)
        for number, example, doc in zip(batch.ids, batch.data.examples, predicted, strict=False):
            true = [task.labels.name(label) for label in example.doc.label_names()]
            is_right = example.doc.meta.labelled and doc.labels == true
            is_new = not (feed.docs.reader.is_empty(example.doc) or number in feed.shared)
            rows.append((number, doc.extras["confidence"], is_right, _text_key(example.doc), is_new))
    return np.sort(np.concatenate(scorer.ranks.all_gather(np.array(rows, MEASURED))), order=["row", "text"])
