"""A query with its candidates, and a loss over the list: rerankers, and multiple choice."""

import math
from collections.abc import Iterable, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric

from lockstep.errors import InputError
from lockstep.readers.rows import Field, Row, Shape
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.explainer import Explainer, Piece, Quote
from lockstep.tasks.export_recipe import ExportRecipe
from lockstep.tasks.scores import Mean, ranks_of, score_of
from lockstep.tasks.sequence import longest_first
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.survey import ENOUGH_ROWS, Doubt, surveyed_rows

UNRANKED = "has only candidates of equal relevance"
CARD_USAGE = """from sentence_transformers import CrossEncoder

model = CrossEncoder("path/to/this/folder")
model.rank("a query", ["a candidate", "another"])"""


def _is_choice(spec: TaskSpec) -> bool:
    return len(spec.text_columns) > 2


class Ranking(Task):
    """An example has a window, a logit and a relevance for each candidate.

    With two text columns, a query's candidates are in adjacent rows. With more, each further column is a choice.
    """

    label_shape = Shape.RELEVANCE
    max_texts = None
    skipped_when = "no label, or no relevant candidate"
    trains_bias = False
    result_keys = ("prediction", "score", "relevance")
    loss_keys = ("weight", "label_smoothing")
    unused_keys = ("class_weights", "teacher_temperature")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.metric = self.spec.metric or ("accuracy" if _is_choice(self.spec) else "map")
        if _is_choice(self.spec):
            self.labels = self._choice_names(len(self.spec.text_columns) - 1)
            self.label_ids = {label: index for index, label in enumerate(self.labels)}
        elif self.spec.labels or self.spec.skip_labels:
            raise self.error("labels" if self.spec.labels else "skip_labels", "a candidate's label is a number.")

    def _choice_names(self, count: int) -> list[str]:
        """How the data names the choices: by numbers from 0 or from 1, or by letters."""
        schemes: list[Sequence[Any]] = [range(count), range(1, count + 1), ascii_uppercase, ascii_lowercase]
        namings = [[str(name) for name in scheme[:count]] for scheme in schemes]
        fitting = [names for names in namings if self.survey.counts.keys() <= set(names)]
        names = self.spec.labels or (fitting[0] if len(fitting) == 1 else [])
        if len(names) != count:
            raise self.error("labels", f"list the names of the {count} choices in order, such as {[*range(count)]}.")
        return list(names)

    @classmethod
    def input_fields(cls, spec: TaskSpec) -> list[Field]:
        if len(spec.text_columns) < 2:
            raise InputError("text: ranking reads [query, candidate], or [question, a, b, …] for multiple choice.")
        query, *others = spec.text_columns
        shape = Shape.TEXT if _is_choice(spec) else Shape.CANDIDATES
        return [Field("text", Shape.TEXT, query), *(Field("text", shape, column) for column in others)]

    @classmethod
    def fields(cls, spec: TaskSpec) -> list[Field]:
        shape = Shape.LABEL if _is_choice(spec) else Shape.RELEVANCE
        return [*cls.input_fields(spec), Field("label", shape, spec.label_column)]

    @classmethod
    def labels_in(cls, label: Any) -> Iterable[str]:
        return [label] if isinstance(label, str) else []

    @classmethod
    def traits_of(cls, label: Any) -> Iterable[str]:
        return [UNRANKED] if isinstance(label, list) and len(set(label)) == 1 else []

    def doubts(self) -> list[Doubt]:
        rows = surveyed_rows(self)
        if rows < ENOUGH_ROWS or self.survey.traits.get(UNRANKED, 0) <= rows / 2:
            return super().doubts()
        finding = "most queries have one candidate, or only equally relevant ones, so any order is right"
        remedy = f"Put each query's rows next to each other, and check tasks.{self.name}.group"
        return [Doubt("candidates", f"{finding}. {remedy}.", grave=True)]

    @property
    def outputs(self) -> int:
        return 1

    def candidates(self, row: Row) -> Sequence[str]:
        return row.values[1:-1] if _is_choice(self.spec) else row.values[1]

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        pieces = iter(self.tokenizer.pieces([text for row in rows for text in (row.values[0], *self.candidates(row))]))
        room, examples = self.max_length - self.tokenizer.special_tokens(2), []
        for row in rows:
            query, label = next(pieces), row.values[-1]
            pairs = [[query, next(pieces)] for _ in self.candidates(row)]
            windows = [self.tokenizer.window(*longest_first(pair, room)) for pair in pairs]
            if isinstance(label, str):
                label = [float(index == self.label_id(label, row)) for index in range(len(pairs))]
            truncated = any(len(query) + len(candidate) > room for _, candidate in pairs)
            examples.append(Example.of(windows, label or [], truncated=truncated).weighted(row.weight))
        return examples

    def _log_shares(self, logits: Tensor, batch: Batch) -> Tensor:
        """The log-softmax over each query's candidates."""
        sizes = self.rows_per_example(batch)
        padded = pad_sequence(list(logits[:, 0].split(sizes)), batch_first=True, padding_value=-math.inf)
        return torch.cat([own[:size] for own, size in zip(padded.log_softmax(1), sizes, strict=True)])

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Cross-entropy of the softmax over a query's candidates, against their shares of its relevance."""
        smoothing = self.spec.label_smoothing
        targets = [np.asarray(example.target) for example in batch.examples]
        shares = np.concatenate([(1 - smoothing) * each / each.sum() + smoothing / len(each) for each in targets])
        losses = -self._log_shares(logits, batch) * batch.tensor(shares, logits.dtype)
        return batch.weighted_sum(losses, self.rows_per_example(batch))

    def distillation_losses(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        wanted = self._log_shares(teacher, batch)
        return wanted.exp() * (wanted - self._log_shares(logits, batch))

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        results = []
        for own in logits[:, 0].split(self.rows_per_example(batch)):
            best = int(own.argmax())
            prediction = self.labels[best] if self.labels else best
            results.append({"prediction": prediction, "score": float(own.softmax(0)[best]), "relevance": own.tolist()})
        return results

    def metrics(self) -> dict[str, Metric]:
        names = ("accuracy", "mrr") if self.labels else ("map", "mrr", "accuracy")
        return {name: ListScore(name) for name in names}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[np.ndarray]]:
        scores = (own.numpy() for own in logits[:, 0].split(self.rows_per_example(batch)))
        relevant = (np.asarray(example.target) > 0 for example in batch.examples)
        return ([ranks_of(own[marks], own[~marks]) for own, marks in zip(scores, relevant, strict=True)],)

    def truth(self, example: Example) -> str | int:
        best = int(np.argmax(example.target))
        return self.labels[best] if self.labels else best

    def is_wrong(self, example: Example, prediction: Any) -> bool:
        return not example.target[self.label_ids.get(prediction, prediction)]

    def explainer(self) -> Explainer:
        return RankingExplainer(self)

    def export_recipe(self) -> ExportRecipe:
        recipe = super().export_recipe()
        recipe.pipeline, recipe.library, recipe.usage = "text-ranking", "sentence-transformers", CARD_USAGE
        # Without this, `CrossEncoder` would put its logits through a sigmoid.
        recipe.config["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
        return recipe


class RankingExplainer(Explainer):
    task: Ranking

    def quote(self, row: Row, truth: Any, prediction: Any) -> Quote:
        """The query, with its best candidate and the one that was chosen."""
        candidates = self.task.candidates(row)
        best, chosen = (candidates[self.task.label_ids.get(side, side)] for side in (truth, prediction))
        return Quote(row.values[0], [Piece(best)], [Piece(chosen)])


class ListScore(Mean):
    """The mean over queries of a score of their own candidates."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def update(self, ranks: Sequence[np.ndarray]) -> None:  # type: ignore[override]
        super().update(torch.tensor([score_of(self.name, each) for each in ranks], dtype=torch.float64))
