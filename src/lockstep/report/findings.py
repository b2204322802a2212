"""What a saved model confuses on a validation set, and where it is most wrong."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.distributed.ranks import Ranks
from lockstep.mixing import MicroBatch
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch

WORST = 10


class Mistake(NamedTuple):
    loss: float
    row: int
    truth: Any
    prediction: Any
    confidence: float | None  # the model's probability for its wrong answer, or the highest of several


class LabelScores(NamedTuple):
    """A score with nothing to divide by is None."""

    precision: float | None
    recall: float | None
    f1: float
    support: int


@dataclass
class Findings:
    """What a task's predictions on one validation set show.

    Attributes:
        task: The task that made them, with its calibration.
        confusions: Counts by true and predicted label.
        counts: Counts by label or entity type, and by "right", "predicted" or "true".
        worst: The wrong rows with the highest loss.
    """

    task: Task
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    worst: list[Mistake] = field(default_factory=list)

    def update(self, batch: MicroBatch, logits: Tensor) -> None:
        """Count a micro-batch, with the logits that the `Scorer` gave for it."""
        task, examples = self.task, batch.data.examples
        truths = [task.truth(example) for example in examples] if batch.ids else []
        if not truths or None in truths:
            return
        explainer, by_example = task.explainer(), logits.split(task.rows_per_example(batch.data))
        for row, example, own, truth, decoded in zip(
            batch.ids, examples, by_example, truths, task.decode(logits, batch.data), strict=True
        ):
            prediction = decoded["prediction"]
            if task.labels:
                self.confusions.update(explainer.confusions(truth, prediction))
                wanted, found = explainer.items(truth, prediction, example, own)
                for side, items in (("right", found & wanted), ("predicted", found), ("true", wanted)):
                    self.counts.update((label, side) for label, _ in items)
            if task.is_wrong(example, prediction):
                loss = float(task.loss(own, Batch([example])))
                self.worst.append(Mistake(loss, row, truth, prediction, explainer.confidence(truth, decoded, own)))
        self.worst = heapq.nlargest(WORST, self.worst)

    def join(self, ranks: Ranks) -> None:
        """On rank 0, add what the other ranks found."""
        for confusions, counts, worst in ranks.gather((self.confusions, self.counts, self.worst))[1:]:
            self.confusions += confusions
            self.counts += counts
            self.worst = heapq.nlargest(WORST, self.worst + worst)

    def label_scores(self) -> dict[str, LabelScores]:
        """The scores of each label or entity type that is true or predicted at least once."""
        scores = {}
        for label in sorted({label for label, _ in self.counts}):
            right, predicted, true = (self.counts[label, side] for side in ("right", "predicted", "true"))
            precision, recall = (right / total if total else None for total in (predicted, true))
            scores[label] = LabelScores(precision, recall, 2 * right / (predicted + true), true)
        return scores
