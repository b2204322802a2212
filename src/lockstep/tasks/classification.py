"""One label for a text or a pair."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from lockstep.doc import Doc
from lockstep.registry import extensible
from lockstep.tasks.batch import Batch
from lockstep.tasks.labels import (
    NOT_SCORED,
    UNSEEN,
    Survey,
    check_unknown_labels,
    class_weights,
    note_on_positive_class,
    positive_class,
)
from lockstep.tasks.long_inputs import Pooling, log_mean_exp
from lockstep.tasks.sequence import SequenceTask

if TYPE_CHECKING:
    from torchmetrics import Metric


class Classification(SequenceTask):
    """A softmax over the labels. A row to score may have another label: its target is `UNSEEN`, and its weight 0."""

    default_metric = "accuracy"
    problem_type = "single_label_classification"
    loss_keys = ("weight", "label_smoothing")
    pool_windows = Pooling(log_mean_exp)

    @extensible
    class Options(SequenceTask.Options):
        positive: Any = None  # a label, which YAML may read as a number or a truth value

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if len(self.labels) < 2:
            raise self.error("label", f"the only label is {self.labels}. List two or more under `labels`.")
        self.weights = class_weights(self)
        self.positive = positive_class(self, binary=len(self.labels) == 2)

    def target(self, doc: Doc) -> tuple[list[float], float]:
        label = self.labels.class_of(doc.label_names()[0])
        return ([label], self.weights[label]) if label >= 0 else ([UNSEEN], 0.0)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        target = batch.tensor(batch.target.astype(np.int64))
        weights = None if np.equal(self.weights, 1).all() else batch.tensor(self.weights, logits.dtype)
        losses = cross_entropy(logits, target, weights, reduction="none", label_smoothing=self.spec.label_smoothing)
        return batch.weighted_sum(losses)

    def metrics(self) -> dict[str, "Metric"]:
        from lockstep.tasks.scores import F1, Accuracy, Matthews

        classes = len(self.labels)
        return {"accuracy": Accuracy(classes), "f1": F1(classes, self.positive), "mcc": Matthews(classes)}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        true = batch.target.astype(int)
        for row in (true == UNSEEN).nonzero()[0]:
            label = batch.examples[row].doc.label_names()[0]
            true[row] = NOT_SCORED if self.is_out_of_scope(label) else self.labels.class_of(label)
        return logits.argmax(-1), batch.tensor(true)

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        scores, best = (part.tolist() for part in self.probabilities(logits).max(-1))
        return [Doc(labels=[self.labels[label]], scores=[score]) for label, score in zip(best, scores, strict=True)]

    # Optional protocols

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def check_set(self, found: Survey) -> list[str]:
        return check_unknown_labels(self, found)

    def note_on_scores(self) -> str | None:
        is_binary = len(self.labels) == 2 and "f1" in self.metrics()
        return note_on_positive_class(self, self.positive) if is_binary else None
