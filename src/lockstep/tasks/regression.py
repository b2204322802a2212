"""One number for a text or a pair, or one for each of several targets."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.readers.labels import ValueReader
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.labels import Labels, Survey
from lockstep.tasks.sequence import SequenceTask
from lockstep.terminal import figure

if TYPE_CHECKING:
    from torchmetrics import Metric


class Regression(SequenceTask):
    """The head learns standardised targets, so that their unit does not weigh the task in a mix.

    With several targets, `labels` names them, and NaN stands for one that a row lacks.
    """

    reader = ValueReader
    default_metric = "pearson"
    problem_type = "regression"
    loss_keys = ("weight",)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.outputs > 1:
            self.labels = self.labels or Labels(map(str, range(self.outputs)), self.name)
            if len(self.labels) != self.outputs:
                raise self.error("labels", f"{len(self.labels)} names for {self.outputs} targets.")
            columns = list(map(str, self.spec.label)) if isinstance(self.spec.label, list) else []
            if columns != self.labels and set(columns) == set(self.labels):
                raise self.error("labels", "it names the columns of `label` in another order. Remove the key.")
            if 0 in self.survey.rows_per_target:
                empty = self.labels[self.survey.rows_per_target.index(0)]
                raise self.error("label", f"no training row has a value for {empty!r}.")

    @property
    def outputs(self) -> int:
        return len(self.survey.means)

    @property
    def output_scale(self) -> tuple[Sequence[float], Sequence[float]]:
        return [std or 1.0 for std in self.survey.stds], self.survey.means

    def _values(self, logits: Tensor) -> Tensor:
        """[examples, targets], in the users' units."""
        factor, offset = map(logits.new_tensor, self.output_scale)
        return logits * factor + offset

    def target(self, doc: Doc) -> tuple[list[float], float]:
        values = doc.values or []
        given = len(values) - values.count(None)
        return [math.nan if value is None else value for value in values], given / self.outputs

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The squared error, as a mean over the targets that are given."""
        factor, offset = map(np.asarray, self.output_scale)
        wanted = batch.tensor((batch.target.reshape(-1, self.outputs) - offset) / factor, logits.dtype)
        errors = (logits - wanted).masked_fill(wanted.isnan(), 0.0)
        return batch.weighted_sum(errors.square().mean(1))

    def metrics(self) -> dict[str, "Metric"]:
        from lockstep.tasks.scores import Correlation, SquaredError, TargetScore

        if self.outputs == 1:
            return {"pearson": Correlation(), "spearman": Correlation(ranked=True), "mse": SquaredError()}
        # Squared errors in different units have no mean.
        metrics: dict[str, Metric] = {name: TargetScore(name, range(self.outputs)) for name in ("pearson", "spearman")}
        for index, label in enumerate(self.labels):
            metrics |= {f"{name}_{label}": TargetScore(name, [index]) for name in ("pearson", "mse")}
        return metrics

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        values = self._values(logits).squeeze(1)
        return values, batch.tensor(batch.target).reshape(values.shape)

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        return [Doc(values=values) for values in self._values(logits).tolist()]

    def result(self, doc: Doc) -> dict[str, Any]:
        if self.outputs == 1:
            return {"prediction": self.answer(doc)}
        return {"prediction": ByColumn(zip(self.labels, doc.values or [None] * self.outputs, strict=True))}

    # Optional protocols

    def check_set(self, found: Survey) -> list[str]:
        if (targets := len(found.means)) != self.outputs:
            raise InputError(f"its rows have {targets} target(s), and {self.name} was trained on {self.outputs}.")
        return [
            f"{self.name}: no row has a value for {label!r}, so its scores and their means are undefined."
            for label, rows in zip(self.labels, found.rows_per_target, strict=False)
            if not rows
        ]

    def strata(self, doc: Doc) -> Iterable[str]:
        """Bands that are one standard deviation wide. The outermost two are open.

        With several targets, a row counts for each one that it has.
        """
        values = doc.values or []
        if self.outputs > 1:
            return [name for name, value in zip(self.labels, values, strict=True) if value is not None]
        return [str(round(min(max((values[0] - self.survey.means[0]) / (self.survey.stds[0] or 1.0), -2), 2)))]

    def label_lines(self, example: Example, tokens: list[str]) -> dict[str, str]:
        return {"label": self.named(example.target)} if self.outputs > 1 else super().label_lines(example, tokens)

    def named(self, values: Iterable[float]) -> str:
        """Each value that is given, beside the name of its target."""
        pairs = zip(self.labels, values, strict=True)
        return ", ".join(f"{label} {figure(value)}" for label, value in pairs if not math.isnan(value))


class ByColumn(dict[str, Any]):
    """A part of a result that gets a column for each of its keys, where results are written as a table."""
