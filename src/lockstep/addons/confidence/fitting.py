"""After training: fit each task's `Calibration` to its validation sets, and to some of its training rows."""

import logging
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from lockstep.addons.confidence.calibration import (
    ClassVectors,
    Threshold,
    calibration_of,
    has_confidence,
    have_words,
    lacks_threshold,
    set_calibration,
)
from lockstep.addons.confidence.calibrators import calibrator_of
from lockstep.data.cache import chunks
from lockstep.data.feeds import CachedFeed, InMemory, TaskFeed
from lockstep.data.loading import Feeds
from lockstep.model.heads import problem_type
from lockstep.model.inference import predicted_docs
from lockstep.scoring import Scorer, task_of
from lockstep.seeds import generator_for
from lockstep.tasks.base import Task, examples_of
from lockstep.tasks.batch import Example

log = logging.getLogger(__name__)

MIN_ROWS = 50  # of validation. A fit to fewer follows their noise.
# The training rows that a task reads. Within the bounds they are a share of those that the run has trained on.
LEAST_ROWS, MOST_ROWS, SHARE_OF_TRAINING, LEAST_PER_CLASS = 64, 3000, 0.06, 4
MOST_OUT_OF_SCOPE = 256  # texts whose vectors are kept
MAX_SEARCHED = 50_000  # rows that are looked at, for the sake of a rare class
MAX_SEARCHED_IN_A_STREAM = 10_000  # its first rows, which have to be tokenised


def fit_calibrations(
    scorer: Scorer, train: Feeds, val: Feeds, out_of_scope: Feeds, frozen: Container[str], rows_trained: int
) -> None:
    """Fit what the `calibration` of each task lacks. All ranks must call it, and all get the same result.

    A task's validation sets are pooled, without the rows that the model has trained on. A task that `train` lacks, as
    it may a kept one, gets no class vectors. Those in `frozen` keep their temperature or thresholds. `rows_trained`
    counts all steps and tasks.
    """
    tasks = scorer.network.tasks
    own_val = {name: {key: feed for key, feed in val.items() if task_of(key) == name} for name in tasks}
    for name, task in tasks.items():
        if name not in frozen:
            _calibrate_logits(scorer, task, own_val[name])
    for name, task in tasks.items():
        if has_confidence(task) and not (calibration_of(task).class_vectors or calibration_of(task).abstain_up_to):
            rows = min(max(LEAST_ROWS, SHARE_OF_TRAINING * rows_trained / len(tasks)), MOST_ROWS)
            _fit_confidence(scorer, task, train.get(name), own_val[name], out_of_scope.get(name), int(rows))


def _calibrate_logits(scorer: Scorer, task: Task, val: Feeds) -> None:
    wanted = getattr(task.options, "calibrate", None)
    if wanted is False or task.outputs != len(task.labels):
        return
    if (calibrator := calibrator_of(task)) is None:
        return
    if (rows := unseen_rows(val.values())) < MIN_ROWS:
        if rows or wanted:
            log.info(f"{task.name} is not calibrated: that takes {MIN_ROWS} unseen validation rows, and it has {rows}.")
        return
    for batch, output in scorer.read(val, "calibrating"):
        if places := [place for place, row in enumerate(batch.ids) if row not in val[batch.task].shared]:
            logits = output.logits[places]
            if problem_type(task) == "multi_label_classification":  # a label that the set never marks is no mistake
                logits[:, [task.labels.ids[label] for label in val[batch.task].unmarked_labels]] = -math.inf
            calibrator.update(logits, [_label_ids(task, batch.data.examples[each]) for each in places])
    calibrator.totals = scorer.ranks.all_reduce_sum(calibrator.totals)
    fingerprints = sorted({feed.docs.fingerprint for feed in val.values()})
    set_calibration(task, calibrator.fit(), rows=rows, fingerprints=fingerprints)
    log.info(f"{task.name}: {calibration_of(task).summary()}")


def unseen_rows(val: Iterable[TaskFeed]) -> int:
    return sum(len(feed) - len(feed.shared) for feed in val)


def _label_ids(task: Task, example: Example) -> list[int]:
    return [task.labels.id(label) for label in example.doc.label_names() if task.labels.knows(label)]


def _fit_confidence(
    scorer: Scorer, task: Task, train: TaskFeed | None, val: Feeds, out_of_scope: TaskFeed | None, rows: int
) -> None:
    """The class vectors, from about that many training `rows`, and then any threshold."""
    kept, classes = range(0), None
    if train is not None:
        if out_of_scope:  # at most every other one, so that the threshold has texts that are new to it
            kept = range(0, len(out_of_scope), max(2, math.ceil(len(out_of_scope) / MOST_OUT_OF_SCOPE)))
        rows = MOST_ROWS if lacks_threshold(task) or out_of_scope else rows
        sample = sample_by_class(train, max(LEAST_PER_CLASS, rows // len(task.labels)))
        classes = _class_vectors(scorer, task, sample, out_of_scope and _sample_of_rows(out_of_scope, kept))
        set_calibration(task, calibration_of(task), class_vectors=classes)
    if not classes:
        reason = "its training rows are not read" if train is None else "no class has two different training rows"
        log.info(f"{task.name}: its `confidence` is only its `score`, since {reason}.")
    if lacks_threshold(task):
        set_calibration(task, calibration_of(task), abstain_up_to=_threshold(scorer, task, val, out_of_scope, kept))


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


def _threshold(scorer: Scorer, task: Task, val: Feeds, out_of_scope: TaskFeed | None, kept: range) -> Threshold:
    """An answer to an out-of-scope text counts as wrong, unless the text's vector is one of the `kept`."""
    accuracy, (confidence, right) = task.options.abstain, measure_confidence(scorer, val)
    fitted_on = f"{len(right):,} validation rows"
    if out_of_scope:
        others, _ = measure_confidence(scorer, {task.name: out_of_scope}, left_out=kept)
        confidence, right = np.concatenate([confidence, others]), np.concatenate([right, np.zeros(len(others), bool)])
        fitted_on += f" and {len(others):,} out-of-scope texts"
    value, best = fit_threshold(confidence, right, accuracy)
    if value < 1:
        log.info(f"{task.name} abstains up to a confidence of {value:.3g}, fitted on {fitted_on}.")
    else:
        log.warning(
            f"{task.name} abstains on EVERY input: no threshold shows an accuracy of {accuracy:g} on {fitted_on}. "
            f"The highest accuracy that any threshold reaches is {math.floor(best * 1000) / 1000:g}. "
            f"Lower tasks.{task.name}.options.abstain, or train a better model."
        )
    return Threshold(value, sorted({feed.docs.fingerprint for feed in (*val.values(), out_of_scope) if feed}))


def measure_confidence(scorer: Scorer, feeds: Feeds, left_out: range = range(0)) -> tuple[np.ndarray, np.ndarray]:
    """Each row's confidence, and whether its answer is right, in no particular order and on all ranks.

    It leaves out empty texts, those that the model has trained on, and the rows whose numbers are in `left_out`.
    """
    confidence, right = list[float](), list[bool]()
    for batch, output in scorer.read(feeds, "measuring the confidence"):
        task, reader = scorer.network.tasks[task_of(batch.task)], feeds[batch.task].docs.reader
        predicted = predicted_docs(task, output, batch.data)
        for number, example, doc in zip(batch.ids, batch.data.examples, predicted, strict=False):
            if not (reader.is_empty(example.doc) or number in left_out or number in feeds[batch.task].shared):
                confidence.append(doc.extras["confidence"])
                true = [task.labels.name(label) for label in example.doc.label_names()]
                right.append(example.doc.meta.labelled and doc.labels == true)
    everyone = scorer.ranks.all_gather((np.array(confidence, float), np.array(right, bool)))
    return np.concatenate([each for each, _ in everyone]), np.concatenate([each for _, each in everyone])


def rows_needed(accuracy: float) -> int:
    """With fewer validation rows, not even a model that gets them all right can show `accuracy`."""
    return max(MIN_ROWS, math.ceil(accuracy / (1 - accuracy) - 1e-6))


def fit_threshold(confidence: np.ndarray, right: np.ndarray, accuracy: float) -> tuple[float, float]:
    """The lowest threshold above which the rows show `accuracy`, or else 1. And the highest accuracy that any shows.

    Rows show the accuracy that is one standard error below their own, by Wilson's formula. Without that margin, the
    threshold would follow their luck, and new rows would miss the accuracy more often than not.
    """
    values, places = np.unique(confidence[confidence > 0], return_inverse=True)
    rows, hits = (np.bincount(places, each)[::-1].cumsum()[::-1] for each in (None, right[confidence > 0]))
    shown = (hits + 0.5 - np.sqrt(hits * (rows - hits) / rows + 0.25)) / (rows + 1)
    reached = np.flatnonzero(shown >= accuracy - 1e-12)
    if not len(reached):
        return 1.0, float(shown.max(initial=0))
    # If every row is answered, an input that is stranger than all of them still is not.
    below = values[reached[0] - 1] if reached[0] else values[0] * 0.99
    return float(below + values[reached[0]]) / 2, float(shown.max())
