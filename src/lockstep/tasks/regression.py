"""One number for a text or a pair, or one for each of several targets."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MeanSquaredError, Metric
from torchmetrics.utilities import dim_zero_cat

from lockstep.errors import InputError
from lockstep.readers.rows import Row, Shape
from lockstep.tasks.base import Columns, Scale
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.explainer import Explainer, Piece, Quote
from lockstep.tasks.scores import Correlation, correlation
from lockstep.tasks.sequence import SequenceTask
from lockstep.tasks.survey import Survey
from lockstep.terminal import figure


class Regression(SequenceTask):
    """The head learns standardised targets, so that their unit does not weigh the task in a mix.

    With several targets, `labels` names them, and NaN stands for one that a row lacks.
    """

    label_shape = Shape.NUMBER
    default_metric = "pearson"
    problem_type = "regression"
    loss_keys = ("weight",)
    unused_keys = ("teacher_temperature",)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.has_several_targets:
            self.labels = self.labels or [str(number) for number in range(self.outputs)]
            self.label_ids = {label: index for index, label in enumerate(self.labels)}
            if len(self.labels) != self.outputs:
                raise self.error("labels", f"{len(self.labels)} names for {self.outputs} targets.")
            columns = list(map(str, self.spec.label)) if isinstance(self.spec.label, list) else []
            if columns != self.labels and set(columns) == set(self.labels):
                raise self.error("labels", "it names the columns of `label` in another order. Remove the key.")
            if 0 in self.survey.rows_per_target:
                empty = self.labels[self.survey.rows_per_target.index(0)]
                raise self.error("label", f"no training row has a value for {empty!r}.")

    @property
    def has_several_targets(self) -> bool:
        return bool(self.survey.means)

    @property
    def outputs(self) -> int:
        return len(self.survey.means) or 1

    @property
    def output_scale(self) -> tuple[Scale, Scale]:
        if not self.has_several_targets:
            return self.survey.std or 1.0, self.survey.mean
        factors = [std or 1.0 for std in self.survey.stds]
        return torch.tensor(factors, dtype=torch.float64), torch.tensor(self.survey.means, dtype=torch.float64)

    def check_labels(self, found: Survey) -> list[str]:
        if (targets := len(found.means) or 1) != self.outputs:
            raise InputError(f"its rows have {targets} target(s), and {self.name} was trained on {self.outputs}.")
        return [
            f"{self.name}: no row has a value for {label!r}, so its scores and their means are undefined."
            for label, rows in zip(self.labels, found.rows_per_target, strict=False)
            if not rows
        ]

    def strata(self, label: Any) -> Iterable[str]:
        """Bands that are one standard deviation wide. The outermost two are open.

        With several targets, a row counts for each one that it has.
        """
        if self.has_several_targets:
            return [name for name, value in zip(self.labels, label, strict=True) if value is not None]
        return [str(round(min(max((label - self.survey.mean) / (self.survey.std or 1.0), -2), 2)))]

    def _values(self, logits: Tensor) -> Tensor:
        """In the users' units: a number per example, or a row of them for several targets."""
        factor, offset = (torch.as_tensor(each, dtype=logits.dtype, device=logits.device) for each in self.output_scale)
        return (logits * factor + offset).squeeze(1)

    def target(self, row: Row) -> tuple[list[float], float]:
        if not self.has_several_targets:
            return [row.values[-1]], 1.0
        given = [value for value in row.values[-1] if value is not None]
        return [math.nan if value is None else value for value in row.values[-1]], len(given) / self.outputs

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The squared error, as a mean over the targets that are given."""
        factor, offset = map(np.asarray, self.output_scale)
        wanted = batch.tensor((batch.target.reshape(-1, self.outputs) - offset) / factor, logits.dtype)
        errors = (logits - wanted).masked_fill(wanted.isnan(), 0.0)
        return batch.weighted_sum(errors.square().mean(1))

    def distillation_losses(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        return (logits - teacher).square().mean(1)

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        values = self._values(logits).tolist()
        if self.has_several_targets:
            values = [Columns(zip(self.labels, row, strict=True)) for row in values]
        return [{"prediction": value} for value in values]

    def empty_result(self) -> dict[str, Any]:
        return {"prediction": Columns(dict.fromkeys(self.labels)) if self.has_several_targets else None, "empty": True}

    def metrics(self) -> dict[str, Metric]:
        if not self.has_several_targets:
            return {"pearson": Correlation(), "spearman": Correlation(ranked=True), "mse": MeanSquaredError()}
        # Squared errors in different units have no mean.
        metrics: dict[str, Metric] = {name: TargetScore(name, range(self.outputs)) for name in ("pearson", "spearman")}
        for index, label in enumerate(self.labels):
            metrics |= {f"{name}_{label}": TargetScore(name, [index]) for name in ("pearson", "mse")}
        return metrics

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        values = self._values(logits)
        return values, batch.tensor(batch.target).reshape(values.shape)

    def truth(self, example: Example) -> float | list[float]:
        return list(map(float, example.target)) if self.has_several_targets else float(example.target[0])

    def explainer(self) -> Explainer:
        return TargetsExplainer(self) if self.has_several_targets else Explainer(self)


class TargetsExplainer(Explainer):
    """Shows each number beside the name of its target."""

    def _named(self, values: Sequence[float]) -> str:
        pairs = zip(self.task.labels, values, strict=True)
        return ", ".join(f"{label} {figure(value)}" for label, value in pairs if not math.isnan(value))

    def label_lines(self, label: Any, example: Example, tokens: list[str]) -> dict[str, str]:
        return {"label": self._named(label)}

    def quote(self, row: Row, truth: Any, prediction: Any) -> Quote:
        sides = [[Piece(self._named(values))] for values in (truth, list(prediction.values()))]
        return Quote(" ‖ ".join(row.values[:-1]), *sides)


class TargetScore(Metric):
    """The mean over some `targets` of "pearson", "spearman" or "mse", each on the rows that have that target."""

    plot_lower_bound, plot_upper_bound = -1.0, 1.0  # of a correlation
    pairs: list[Tensor]

    def __init__(self, name: str, targets: Sequence[int]) -> None:
        super().__init__()
        self.name, self.targets = name, list(targets)
        self.add_state("pairs", default=[], dist_reduce_fx="cat")

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return self.name != "mse"

    def update(self, predicted: Tensor, true: Tensor) -> None:
        self.pairs.append(torch.stack([predicted, true], dim=2)[:, self.targets])

    def compute(self) -> Tensor:
        scores = []
        for pairs in dim_zero_cat(self.pairs).unbind(1):
            predicted, true = pairs[~pairs[:, 1].isnan()].T
            if self.name == "mse":
                scores.append(float((predicted - true).square().mean()))
            else:
                scores.append(correlation(predicted, true, ranked=self.name == "spearman"))
        return torch.tensor(scores, dtype=torch.float64).mean()
