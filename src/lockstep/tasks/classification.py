"""One label for a text or a pair."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics import Metric

from lockstep.readers.rows import Row
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.calibration import Calibrator, TemperatureScaling
from lockstep.tasks.confidence import Confidence, wanted_accuracy
from lockstep.tasks.export_recipe import ExportRecipe
from lockstep.tasks.long_inputs import log_mean_exp
from lockstep.tasks.scores import F1, Accuracy, Matthews, note_on_positive_class, positive_class
from lockstep.tasks.sequence import SequenceTask


class Classification(SequenceTask):
    """A softmax over the labels. A fitted temperature changes its probabilities, and never which label wins."""

    default_metric = "accuracy"
    default_options: ClassVar = dict.fromkeys(("calibrate", "positive", "prototypes", "descriptions", "abstain"))
    result_keys = ("prediction", "score", "confidence", "abstained")
    problem_type = "single_label_classification"
    loss_keys = ("weight", "label_smoothing")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if len(self.labels) < 2:
            raise self.error("label", f"the only label is {self.labels}. List two or more under `labels`.")
        self.weights = self.class_weights()
        self.positive = positive_class(self, binary=len(self.labels) == 2)
        self._calibrates = self.wants_calibration(Classification)
        accuracy = wanted_accuracy(self)
        if (type(self).decode, type(self).result) == (Classification.decode, Classification.result):
            self.confidence = Confidence(accuracy)
        elif accuracy:
            raise self.error("options.abstain", "a kind with its own `decode` or `result` cannot abstain.")

    def target(self, row: Row) -> tuple[list[float], float]:
        label = self.label_id(row.values[-1], row)
        return [label], self.weights[label]

    def pool_windows(self, logits: Tensor) -> Tensor:
        return log_mean_exp(logits)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        target, weights = batch.tensor(batch.target, torch.long), batch.tensor(self.weights, logits.dtype)
        losses = cross_entropy(logits, target, weights, reduction="none", label_smoothing=self.spec.label_smoothing)
        return batch.weighted_sum(losses)

    def distillation_losses(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        return softened_divergence(logits, teacher, self.spec.teacher_temperature)

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits / self.calibration.temperature).softmax(-1)

    def calibrator(self) -> Calibrator | None:
        return TemperatureScaling() if self._calibrates else None

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        scores, best = self.probabilities(logits).max(-1)
        results = [
            {"prediction": self.labels[label], "score": score}
            for label, score in zip(best.tolist(), scores.tolist(), strict=True)
        ]
        if self.confidence and (found := self.confidence.of(scores, best, batch, self.tokenizer)) is not None:
            for result, confidence in zip(results, found.tolist(), strict=True):
                result["confidence"] = confidence
        return results

    def result(self, row: Row, decoded: list[dict[str, Any]]) -> dict[str, Any]:
        return self.confidence.with_abstention(decoded[0]) if self.confidence else decoded[0]

    def empty_result(self) -> dict[str, Any]:
        result = super().empty_result()
        return self.confidence.with_abstention(result | {"confidence": None}) if self.confidence else result

    def metrics(self) -> dict[str, Metric]:
        classes = len(self.labels)
        return {"accuracy": Accuracy(classes), "f1": F1(classes, self.positive), "mcc": Matthews(classes)}

    def note_on_scores(self) -> str | None:
        is_binary = len(self.labels) == 2 and "f1" in self.metrics()
        return note_on_positive_class(self, self.positive) if is_binary else None

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return logits.argmax(-1), batch.tensor(batch.target, torch.long)

    def truth(self, example: Example) -> str:
        return self.labels[int(example.target[0])]

    def export_recipe(self) -> ExportRecipe:
        recipe = super().export_recipe()
        if self.options["abstain"]:
            recipe.limit = f"{recipe.limit} The export never abstains. For that, use format=onnx.".strip()
        return recipe


def softened_divergence(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The KL divergence from the teacher's softmax over the last dimension, at `temperature` (Hinton et al., 2015)."""
    own, wanted = ((each / temperature).log_softmax(-1) for each in (logits, teacher))
    return (wanted.exp() * (wanted - own)).sum(-1) * temperature**2
