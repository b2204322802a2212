"""Any number of labels for a text or a pair."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lockstep.addons.confidence.calibration import CalibrationOptions, calibration_of
from lockstep.addons.confidence.calibrators import DEFAULT_THRESHOLD, Calibrator, ThresholdTuning
from lockstep.addons.multilabel.reader import LabelListReader
from lockstep.doc import Doc
from lockstep.errors import suggest
from lockstep.schema import Probability
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.labels import Survey, check_unknown_labels, class_weights
from lockstep.tasks.long_inputs import Pooling, log_mean_exp
from lockstep.tasks.sequence import SequenceTask

if TYPE_CHECKING:
    from torchmetrics import Metric

    from lockstep.addons.analysis.explainer import Explainer
    from lockstep.addons.export.recipe import ExportRecipe

CARD_NOTES = '''A label applies when its score is above its threshold in `config.json`:

```python
def labels(text):
    """The labels that Lockstep gives the text, with their scores."""
    thresholds = model.model.config.thresholds
    return {each["label"]: each["score"] for each in model([text])[0] if each["score"] > thresholds[each["label"]]}
```'''


class Multilabel(SequenceTask):
    """A row's loss is the sum over its labels. Class weights scale each label's positive cases."""

    reader = LabelListReader
    default_metric = "f1"
    problem_type = "multi_label_classification"
    loss_keys = ("weight", "label_smoothing")
    pool_windows = Pooling(log_mean_exp)

    class Options(SequenceTask.Options, CalibrationOptions):
        threshold: Probability | dict[Any, Probability] | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if len(self.labels) < 2:
            raise self.error("label", f"multilabel needs two or more labels, and found {self.labels}.")
        self.weights = class_weights(self)
        given = self.options.threshold or {}
        given = given if isinstance(given, dict) else dict.fromkeys(self.labels, given)
        for label in map(str, given):
            if label not in self.labels.ids:
                raise self.error("options.threshold", f"{label!r} is no label. {suggest(label, self.labels)}")
        self._fixed_thresholds = {self.labels.name(str(label)): value for label, value in given.items()}

    @property
    def thresholds(self) -> dict[str, float]:
        """The probability above which each label is predicted: the user's, or else the tuned one, or else 0.5."""
        return dict.fromkeys(self.labels, DEFAULT_THRESHOLD) | calibration_of(self).thresholds | self._fixed_thresholds

    def chosen(self, logits: Tensor) -> Tensor:
        """[examples, labels]: which labels are above their thresholds."""
        return logits > logits.new_tensor(list(self.thresholds.values())).logit()

    def target(self, doc: Doc) -> tuple[list[float], float]:
        """A label that the model lacks has no logit, and so no loss."""
        return sorted({self.labels.id(label) for label in doc.label_names() if self.labels.knows(label)}), 1.0

    def marks(self, batch: Batch) -> np.ndarray:
        """[examples, labels]: which labels are true."""
        marks = np.zeros((batch.size, len(self.labels)), dtype=bool)
        marks[np.arange(batch.size).repeat(batch.targets_per_example), batch.target.astype(int)] = True
        return marks

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return batch.weighted_sum(self._losses(logits, batch).sum(1))

    def _losses(self, logits: Tensor, batch: Batch) -> Tensor:
        marks, weights = (batch.tensor(values, logits.dtype) for values in (self.marks(batch), self.weights))
        marks = marks + self.spec.label_smoothing * (0.5 - marks)  # each label is a choice between two classes
        return binary_cross_entropy_with_logits(logits, marks, pos_weight=weights, reduction="none")

    def label_lines(self, example: Example, tokens: list[str]) -> dict[str, str]:
        return {"label": repr([self.labels[int(label)] for label in example.target])}

    def true_doc(self, doc: Doc) -> Doc:
        """A labelled document in the form of a predicted one. Any labels that the model lacks come last."""
        unknown = sorted(label for label in doc.label_names() if not self.labels.knows(label))
        return replace(doc, labels=[*(self.labels[int(label)] for label in self.target(doc)[0]), *unknown])

    def _by_label(self, doc: Doc) -> set[tuple[int, Hashable]]:
        return {(self.labels.class_of(label), None) for label in doc.label_names()}

    def _in_one_class(self, doc: Doc) -> set[tuple[int, Hashable]]:
        return {(0, item) for item in self._by_label(doc)}

    def metrics(self) -> dict[str, Metric]:
        from lockstep.addons.multilabel.scores import LabelF1
        from lockstep.tasks.scores import Mean

        return {
            "f1": LabelF1(self._by_label, len(self.labels)),
            "micro_f1": LabelF1(self._in_one_class),
            "accuracy": Mean(_all_labels_right),
        }

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[Doc], list[Doc]]:
        return batch.decoded(self, logits), [self.true_doc(example.doc) for example in batch.examples]

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        return [
            Doc(labels=[self.labels[label] for label in np.flatnonzero(chosen)], scores=scores[chosen].tolist())
            for chosen, scores in zip(self.chosen(logits).numpy(), self.probabilities(logits).numpy(), strict=True)
        ]

    # Optional protocols

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def check_set(self, found: Survey) -> list[str]:
        return check_unknown_labels(self, found)

    def without_low_scores(self, doc: Doc, min_score: float) -> Doc:
        kept = [pair for pair in zip(doc.labels or (), doc.scores or (), strict=True) if pair[1] >= min_score]
        return replace(doc, labels=[label for label, _ in kept], scores=[score for _, score in kept])

    def calibrator(self) -> Calibrator | None:
        if len(self._fixed_thresholds) == len(self.labels):
            return None
        # A threshold per label raises macro F1 by predicting rare labels more often, which can lower these two.
        return ThresholdTuning(self.labels, self._fixed_thresholds, shared=self.metric in ("micro_f1", "accuracy"))

    def distillation_losses(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        from lockstep.addons.distil.losses import softened_divergence

        own, wanted = (torch.stack([each, torch.zeros_like(each)], -1) for each in (logits, teacher))
        return softened_divergence(self, own, wanted).sum(1)

    def with_labels_from(self, earlier: Task, logits: Tensor, batch: Batch) -> Batch:
        inherited, examples = set(self.survey.inherited) & set(self.labels), []
        for example, predicted in zip(batch.examples, earlier.decode(logits, batch), strict=True):
            added = {self.labels.ids[label] for label in inherited.intersection(predicted.label_names())}
            examples.append(replace(example, target=sorted({*map(int, example.target), *added})))
        return Batch(examples).to(batch.device)

    def loss_of_absence(self, unmarked: np.ndarray, logits: Tensor, batch: Batch) -> Tensor:
        counted = batch.tensor(unmarked & ~self.marks(batch))
        return batch.weighted_sum((self._losses(logits, batch) * counted).sum(1))

    def explainer(self) -> Explainer:
        from lockstep.addons.multilabel.for_analysis import MultilabelExplainer

        return MultilabelExplainer(self)

    def adjust_export(self, recipe: ExportRecipe) -> None:
        recipe.config["thresholds"] = self.thresholds
        recipe.notes = CARD_NOTES
        if calibration_of(self).rows:
            recipe.notes += f"\n\n{calibration_of(self).summary()} Scores on those rows, below, are without them."


def _all_labels_right(predicted: Doc, true: Doc) -> list[bool]:
    return [set(predicted.label_names()) == set(true.label_names())]
