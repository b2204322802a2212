"""Any number of labels for a text or a pair."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric
from torchmetrics.classification import MultilabelExactMatch, MultilabelF1Score

from lockstep.errors import suggest
from lockstep.readers.rows import Row, Shape
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.calibration import DEFAULT_THRESHOLD, Calibrator, ThresholdTuning
from lockstep.tasks.classification import softened_divergence
from lockstep.tasks.explainer import Explainer
from lockstep.tasks.export_recipe import ExportRecipe
from lockstep.tasks.long_inputs import log_mean_exp
from lockstep.tasks.sequence import SequenceTask

CARD_NOTES = '''A label applies when its score is above its threshold in `config.json`:

```python
def labels(text):
    """The labels that Lockstep gives the text, with their scores."""
    thresholds = model.model.config.thresholds
    return {each["label"]: each["score"] for each in model([text])[0] if each["score"] > thresholds[each["label"]]}
```'''


class Multilabel(SequenceTask):
    """A row's loss is the sum over its labels. Class weights scale each label's positive cases."""

    label_shape = Shape.LABELS
    default_metric = "f1"
    default_options: ClassVar = {"threshold": None, "calibrate": None}
    problem_type = "multi_label_classification"
    loss_keys = ("weight", "label_smoothing")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if len(self.labels) < 2:
            raise self.error("label", f"multilabel needs two or more labels, and found {self.labels}.")
        self.weights = self.class_weights()
        self._calibrates = self.wants_calibration(Multilabel)
        self._fixed_thresholds = self._read_thresholds()

    def _read_thresholds(self) -> dict[str, float]:
        """The `threshold` option, by label. A subclass that gives the option a default of its own also reads it."""
        given = self.options.get("threshold")
        if given is None or self.option_defaults()["threshold"] is not None:
            return {}
        if not isinstance(given, dict):
            given = dict.fromkeys(self.labels, given)
        fixed = {}
        for key, value in given.items():
            if (label := str(key)) not in self.label_ids:
                raise self.error("options.threshold", f"{label!r} is no label. {suggest(label, self.labels)}")
            if not (isinstance(value, float) and 0 < value < 1):
                raise self.error("options.threshold", f"{value!r:.60} is not a number above 0 and below 1.")
            fixed[self.labels[self.label_ids[label]]] = value
        return fixed

    def label_thresholds(self) -> dict[str, float]:
        """The probability above which each label is predicted: the user's, or else the tuned one, or else 0.5."""
        return dict.fromkeys(self.labels, DEFAULT_THRESHOLD) | self.calibration.thresholds | self._fixed_thresholds

    def _chosen(self, logits: Tensor) -> Tensor:
        return logits > logits.new_tensor(list(self.label_thresholds().values())).logit()

    def calibrator(self) -> Calibrator | None:
        if not self._calibrates or len(self._fixed_thresholds) == len(self.labels):
            return None
        # A threshold per label raises macro F1 by predicting rare labels more often, which can lower these two.
        return ThresholdTuning(self.labels, self._fixed_thresholds, shared=self.metric in ("micro_f1", "accuracy"))

    def target(self, row: Row) -> tuple[list[float], float]:
        return sorted({self.label_id(label, row) for label in row.values[-1]}), 1.0

    def with_labels_from(self, earlier: Task, logits: Tensor, batch: Batch) -> Batch:
        inherited, examples = set(self.survey.inherited) & set(self.labels), []
        for example, result in zip(batch.examples, earlier.decode(logits, batch), strict=True):
            added = {self.label_ids[label] for label in inherited.intersection(result["prediction"])}
            examples.append(replace(example, target=sorted({*map(int, example.target), *added})))
        return Batch(examples).to(batch.device)

    def _marks(self, batch: Batch) -> np.ndarray:
        marks = np.zeros((len(batch.examples), len(self.labels)), dtype=bool)
        for row, example in zip(marks, batch.examples, strict=True):
            row[np.asarray(example.target, dtype=int)] = True
        return marks

    def pool_windows(self, logits: Tensor) -> Tensor:
        return log_mean_exp(logits)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        marks, weights = (batch.tensor(values, logits.dtype) for values in (self._marks(batch), self.weights))
        marks = marks + self.spec.label_smoothing * (0.5 - marks)  # each label is a choice between two classes
        losses = binary_cross_entropy_with_logits(logits, marks, pos_weight=weights, reduction="none")
        return batch.weighted_sum(losses.sum(1))

    def distillation_losses(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        own, wanted = (torch.stack([each, torch.zeros_like(each)], -1) for each in (logits, teacher))
        return softened_divergence(own, wanted, self.spec.teacher_temperature).sum(1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        return [
            {
                "prediction": [self.labels[label] for label in chosen.nonzero().flatten().tolist()],
                "score": scores[chosen].tolist(),
            }
            for chosen, scores in zip(self._chosen(logits), self.probabilities(logits), strict=True)
        ]

    def without_low_scores(self, result: dict[str, Any], min_score: float) -> dict[str, Any]:
        kept = [place for place, score in enumerate(result["score"]) if score >= min_score]
        return result | {key: [result[key][place] for place in kept] for key in ("prediction", "score")}

    def metrics(self) -> dict[str, Metric]:
        labels = len(self.labels)
        return {
            "f1": MultilabelF1Score(labels, average="macro", validate_args=False),
            "micro_f1": MultilabelF1Score(labels, average="micro", validate_args=False),
            "accuracy": MultilabelExactMatch(labels, validate_args=False),
        }

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._chosen(logits).long(), batch.tensor(self._marks(batch), torch.long)

    def truth(self, example: Example) -> list[str]:
        return [self.labels[int(label)] for label in example.target]

    def explainer(self) -> Explainer:
        return MultilabelExplainer(self)

    def export_recipe(self) -> ExportRecipe:
        recipe = super().export_recipe()
        recipe.config["thresholds"] = self.label_thresholds()
        recipe.notes = CARD_NOTES
        if self.calibration.rows:
            recipe.notes += f"\n\n{self.calibration.summary()} Scores on those rows, below, are without them."
        return recipe


class MultilabelExplainer(Explainer):
    task: Multilabel

    def thresholds(self) -> dict[str, float]:
        return self.task.label_thresholds()

    def suspicion(self, example: Example, logits: Tensor) -> float:
        """That of the label that the model disagrees with most, be it given or left out."""
        marks = torch.zeros(len(self.task.labels), dtype=logits.dtype)
        marks[np.asarray(example.target, dtype=int)] = 1
        return float((self.task.probabilities(logits)[0] - marks).abs().max())

    def confidence(self, truth: Any, decoded: dict[str, Any], logits: Tensor) -> float | None:
        prediction = decoded["prediction"]
        if not (isinstance(truth, list) and isinstance(prediction, list)):  # a subclass may answer in another form
            return super().confidence(truth, decoded, logits)
        scores = dict(zip(self.task.labels, self.task.probabilities(logits)[0].tolist(), strict=False))
        wrong = (set(truth) ^ set(prediction)) & scores.keys()
        return max((scores[label] if label in prediction else 1 - scores[label] for label in wrong), default=None)
