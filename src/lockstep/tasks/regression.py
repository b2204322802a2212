"""One number for a text or a pair."""

from typing import Any

from torch import Tensor
from torchmetrics import MeanSquaredError, Metric

from lockstep.readers.rows import Row, Shape
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.scores import Correlation
from lockstep.tasks.sequence import SequenceTask


class Regression(SequenceTask):
    """The head learns standardised targets, so that their unit does not weigh the task in a mix."""

    label_shape = Shape.NUMBER
    default_metric = "pearson"
    problem_type = "regression"
    loss_keys = ("weight",)
    unused_keys = ("teacher_temperature",)

    @property
    def outputs(self) -> int:
        return 1

    @property
    def output_scale(self) -> tuple[float, float]:
        return self.survey.std or 1.0, self.survey.mean

    def _values(self, logits: Tensor) -> Tensor:
        factor, offset = self.output_scale
        return logits[:, 0] * factor + offset

    def target(self, row: Row) -> tuple[list[float], float]:
        return [row.values[-1]], 1.0

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        factor, offset = self.output_scale
        errors = logits[:, 0] - batch.tensor((batch.target - offset) / factor, logits.dtype)
        return batch.weighted_sum(errors.square())

    def distillation_losses(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        return (logits - teacher)[:, 0].square()

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        return [{"prediction": value} for value in self._values(logits).tolist()]

    def metrics(self) -> dict[str, Metric]:
        return {"pearson": Correlation(), "spearman": Correlation(ranked=True), "mse": MeanSquaredError()}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._values(logits), batch.tensor(batch.target)

    def truth(self, example: Example) -> float:
        return float(example.target[0])
