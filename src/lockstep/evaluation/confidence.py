"""After training: fit each classifier's class vectors to some of its training rows, and its threshold to validation."""

import logging
import math
from dataclasses import replace
from itertools import chain
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from lockstep.data.feeds import TaskFeed
from lockstep.data.loading import Feeds
from lockstep.data.samples import sample_by_class, sample_of_rows
from lockstep.evaluation.scoring import Scorer
from lockstep.evaluation.selection import task_of
from lockstep.evaluation.vectors import read_vectors
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Example
from lockstep.tasks.confidence import ClassVectors, Threshold, fit_threshold, have_words

log = logging.getLogger(__name__)

# The training rows that a task reads. Within the bounds they are a share of those that the run has trained on.
LEAST_ROWS, MOST_ROWS, SHARE_OF_TRAINING, LEAST_PER_CLASS = 64, 3000, 0.06, 4
MOST_OUT_OF_SCOPE = 256  # texts whose vectors are kept


def fit_confidence(scorer: Scorer, train: Feeds, val: Feeds, out_of_scope: Feeds, rows_trained: int) -> None:
    """Fit what the `confidence` of each task lacks. All ranks must call it, and all get the same result.

    Args:
        scorer: Has the calibrated network.
        train: By task. One that is missing, as a kept task may be, gets no class vectors.
        val: The sets of all tasks.
        out_of_scope: By task.
        rows_trained: Over all steps and tasks.
    """
    tasks = scorer.network.tasks
    for name, task in tasks.items():
        if task.confidence is None or task.confidence.classes or task.confidence.threshold:
            continue
        strangers, kept = out_of_scope.get(name), range(0)
        if name in train:
            rows = min(max(LEAST_ROWS, SHARE_OF_TRAINING * rows_trained / len(tasks)), MOST_ROWS)
            if task.confidence.accuracy or strangers:
                rows = MOST_ROWS
            if strangers:  # at most every other one, so that the threshold has texts that are new to it
                kept = range(0, len(strangers), max(2, math.ceil(len(strangers) / MOST_OUT_OF_SCOPE)))
            sample = sample_by_class(train[name], max(LEAST_PER_CLASS, int(rows) // len(task.labels)))
            classes = _class_vectors(scorer, task, sample, strangers and sample_of_rows(strangers, kept))
            task.confidence = replace(task.confidence, classes=classes)
        if not task.confidence.classes:
            reason = "no class has two different training rows" if name in train else "its training rows are not read"
            log.info(f"{name}: its `confidence` is only its `score`, since {reason}.")
        if task.confidence.accuracy:
            own = {key: feed for key, feed in val.items() if task_of(key) == name}
            threshold = _threshold(scorer, task, task.confidence.accuracy, own, strangers, kept)
            task.confidence = replace(task.confidence, threshold=threshold)


def _class_vectors(scorer: Scorer, task: Task, sample: TaskFeed, strangers: TaskFeed | None) -> ClassVectors | None:
    examples, others = (_with_vectors(scorer, feed) if feed else [] for feed in (sample, strangers))

    def fit() -> ClassVectors | None:
        if not examples:
            return None
        vectors: Tensor = torch.stack([example.vector for example in [*examples, *others]])
        classes = torch.tensor([task.label_ids[task.truth(example)] for example in examples])
        own, of_others = vectors.split([len(examples), len(others)])
        return ClassVectors.fit(own, classes, have_words(examples, task.tokenizer), of_others, len(task.labels))

    return scorer.ranks.on_rank_zero(fit)


def _with_vectors(scorer: Scorer, feed: TaskFeed) -> list[Example]:
    """On rank 0, all examples with their `vector`, in an order that no layout changes."""
    own = [
        replace(example, vector=vector.clone())
        for batch, vectors in read_vectors(scorer, feed)
        for example, vector in zip(batch.examples, vectors, strict=True)
    ]
    return sorted(chain(*scorer.ranks.gather(own)), key=attrgetter("key"))


def _threshold(
    scorer: Scorer, task: Task, accuracy: float, val: Feeds, strangers: TaskFeed | None, kept: range
) -> Threshold:
    """An answer to an out-of-scope text counts as wrong, unless the text's vector is one of the `kept`."""
    confidence, right = confidences(scorer, val)
    fitted_on = f"{len(right):,} validation rows"
    if strangers:
        others, _ = confidences(scorer, {task.name: strangers}, left_out=kept)
        confidence, right = np.concatenate([confidence, others]), np.concatenate([right, np.zeros(len(others), bool)])
        fitted_on += f" and {len(others):,} out-of-scope texts"
    value, best = fit_threshold(confidence, right, accuracy)
    if value < 1:
        log.info(f"{task.name} abstains up to a confidence of {value:.3g}, fitted on {fitted_on}.")
    else:
        log.warning(
            f"{task.name} abstains on EVERY input: no threshold shows an accuracy of {accuracy:g} on {fitted_on}. "
            f"The most that one shows is {math.floor(best * 1000) / 1000:g}. "
            f"Lower tasks.{task.name}.options.abstain, or train a better model."
        )
    return Threshold(value, sorted({feed.rows.fingerprint for feed in (*val.values(), strangers) if feed}))


def confidences(scorer: Scorer, feeds: Feeds, left_out: range = range(0)) -> tuple[np.ndarray, np.ndarray]:
    """Each row's confidence, and whether its likeliest label is right, in no particular order and on all ranks.

    Empty texts are left out, and so are the rows whose numbers are in `left_out`.
    """
    confidence, right = list[float](), list[bool]()
    for batch, logits in scorer.read(feeds, "measuring the confidence"):
        task = scorer.network.tasks[task_of(batch.task)]
        for number, example, result in zip(
            batch.ids, batch.data.examples, task.decode(logits, batch.data), strict=False
        ):
            if not (example.empty or number in left_out):
                confidence.append(result["confidence"])
                right.append(len(example.target) > 0 and not task.is_wrong(example, result["prediction"]))
    everyone = scorer.ranks.all_gather((np.array(confidence, float), np.array(right, bool)))
    return np.concatenate([each for each, _ in everyone]), np.concatenate([each for _, each in everyone])
