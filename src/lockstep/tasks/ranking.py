"""A query with its candidates, and a loss over the list: rerankers, and multiple choice."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import partial
from string import ascii_lowercase, ascii_uppercase
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric

from lockstep.errors import InputError
from lockstep.readers import read_ungrouped
from lockstep.readers.cells import is_empty_text
from lockstep.readers.columns import column_names, matching
from lockstep.readers.rows import Field, Joining, Row, Shape
from lockstep.readers.sources import Source
from lockstep.tasks import search_columns
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.explainer import Explainer, Piece, Quote
from lockstep.tasks.export_recipe import ExportRecipe
from lockstep.tasks.long_inputs import log_mean_exp
from lockstep.tasks.scores import Mean, score_of
from lockstep.tasks.search_columns import FRACTIONAL, GRADED, holds_ids, text_field
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.survey import ENOUGH_ROWS, Doubt, surveyed_rows

UNRANKED = "has only candidates of equal relevance"
CARD_USAGE = """from sentence_transformers import CrossEncoder

model = CrossEncoder("path/to/this/folder")
model.rank("a query", ["a candidate", "another"])"""
HIGHEST_TREC_GRADE = 4
_POSITIVES = re.compile(r"(?<![a-z])(pos|positives?|chosen|correct|relevant|gold)(?![a-z])")
_NEGATIVES = re.compile(r"(?<![a-z])(neg|negatives?|rejected|wrong|incorrect|irrelevant|distractors?)(?![a-z])")


def _is_triplets(spec: TaskSpec) -> bool:
    """Whether `text` is [query, positives, negatives, …]. Unless the task says, the columns' names show it."""
    if (stated := spec.options.get("triplets")) is not None:
        return bool(stated)
    if len(spec.text_columns) < 3 or spec.label is not None or spec.release == 2:
        return False
    if all(isinstance(column, int) for column in spec.text_columns):
        return True
    first, *others = (str(column).lower() for column in spec.text_columns[1:])
    return bool(_POSITIVES.search(first) or all(map(_NEGATIVES.search, others)))


def _is_choice(spec: TaskSpec) -> bool:
    return len(spec.text_columns) > 2 and not _is_triplets(spec)


class Judged(NamedTuple):
    """One query's candidates."""

    scores: np.ndarray
    grades: np.ndarray
    relevant: np.ndarray


class Ranking(Task):
    """An example has a logit and a relevance for each candidate.

    With two text columns, each row has a candidate or a list of them. With more, the further columns are choices,
    one of which the label names, or else positives and then negatives.
    """

    label_shape = Shape.RELEVANCE
    max_texts = None
    can_truncate = True
    skipped_when = "no label, or no relevant candidate"
    grouped_by = "query"
    trains_bias = False
    default_options: ClassVar = {"relevant_from": None, "triplets": None}
    result_keys = ("prediction", "score", "relevance")
    loss_keys = ("weight", "label_smoothing")
    unused_keys = ("class_weights", "teacher_temperature")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.metric = self.spec.metric or self._usual_metric()
        self._check_options()
        if _is_choice(self.spec):
            self.labels = self._choice_names(len(self.spec.text_columns) - 1)
            self.label_ids = {label: index for index, label in enumerate(self.labels)}
        elif self.spec.labels or self.spec.skip_labels:
            raise self.error("labels" if self.spec.labels else "skip_labels", "a candidate's label is a number.")

    def _usual_metric(self) -> str:
        if _is_choice(self.spec):
            return "accuracy"
        return "ndcg" if GRADED in self.survey.traits and self.spec.release != 2 else "map"

    def _check_options(self) -> None:
        triplets, least = self.options["triplets"], self.options["relevant_from"]
        if not isinstance(triplets, bool | None):
            raise self.error("options.triplets", f"{triplets!r:.60} is neither true nor false.")
        if least is None:
            return
        if not self.survey.grades:
            raise self.error("options.relevant_from", "these candidates have no grades. Remove the key.")
        if not (type(least) in (int, float) and 0 < least <= self.survey.grades[1]):
            raise self.error("options.relevant_from", f"give a number above 0, and up to {self.survey.grades[1]:g}.")

    def is_relevant(self, grades: np.ndarray) -> np.ndarray:
        """For all scores but nDCG. As in TREC, any grade above 0 is. On a scale of ratings, the upper half is."""
        if (least := self.options["relevant_from"]) is not None:
            return grades >= least
        if GRADED not in self.survey.traits or self.spec.release == 2:
            return grades > 0
        lowest, highest = self.survey.grades
        if lowest == 0 and highest <= HIGHEST_TREC_GRADE and FRACTIONAL not in self.survey.traits:
            return grades > 0
        return grades >= (lowest + highest) / 2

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
        if _is_choice(spec):
            return [text_field(spec, Shape.TEXT, column) for column in spec.text_columns]
        if holds_ids(spec, query) or holds_ids(spec, others[0]):
            query, others = "query", ["text"]
        joining: Joining = "anywhere" if len(others) == 1 else "never"
        candidates = text_field(spec, Shape.CANDIDATES, others[0], joining)
        return [
            text_field(spec, Shape.TEXT, query),
            candidates,
            *(text_field(spec, Shape.TEXTS, c) for c in others[1:]),
        ]

    @classmethod
    def fields(cls, spec: TaskSpec) -> list[Field]:
        inputs = cls.input_fields(spec)
        if _is_triplets(spec):
            if spec.label is not None or len(spec.text_columns) < 3:
                raise InputError("options.triplets needs `text: [query, positives, negatives]`, and no `label`.")
            return search_columns.triplet_fields(spec)
        if _is_choice(spec):
            return [*inputs, Field("label", Shape.LABEL, spec.label_column)]
        query, candidates = spec.text_columns
        return [
            text_field(spec, Shape.TEXT, query),
            text_field(spec, Shape.CANDIDATES, candidates, "sorted" if spec.streaming else "anywhere"),
            Field("label", Shape.RELEVANCE, spec.label_column),
        ]

    @classmethod
    def labels_in(cls, label: Any) -> Iterable[str]:
        return [label] if isinstance(label, str) else []

    @classmethod
    def traits_of(cls, label: Any) -> Iterable[str]:
        is_flat = isinstance(label, list) and isinstance(label[0], float) and len(set(label)) == 1
        return search_columns.grade_traits(label) + ([UNRANKED] if is_flat else [])

    def check_columns(self, source: Source) -> list[str]:
        if self.spec.release == 2 or _is_choice(self.spec):
            return []
        texts = search_columns.sampled_texts(self.spec, source)
        search_columns.refuse_ids(self.spec, texts)
        if _is_triplets(self.spec) and not any(texts[column] for column in self.spec.text_columns[2:]):
            raise InputError(
                f"the first rows of {source} have no negatives, so any order of their candidates is right."
            )
        if _is_triplets(self.spec) and self.options["triplets"] is None:
            names = column_names(partial(read_ungrouped, source))
            if matching(Field("label", Shape.LABEL), names):
                raise self.error(
                    "label",
                    f"{source} has a label column. If it names the right choice, set this key. "
                    f"If {self.spec.text_columns[1]!r} is always right, set `options.triplets: true`.",
                )
        return []

    @classmethod
    def is_empty(cls, inputs: Sequence[Any]) -> bool:
        """Multiple choice may do without a question, as when it picks the likeliest sentence."""
        query, *candidates = inputs
        is_choice = isinstance(candidates[0], str)
        return is_empty_text(candidates) or (is_empty_text(query) and not is_choice)

    def group_keys(self, row: Row) -> list[Sequence[Any]]:
        """A question with choices may be as bare as "Which is true?", so its choices are part of it."""
        return super().group_keys(row) if _is_choice(self.spec) else [[row.values[0]]]

    def doubts(self) -> list[Doubt]:
        rows = surveyed_rows(self)
        if rows < ENOUGH_ROWS or self.survey.traits.get(UNRANKED, 0) <= rows / 2:
            return super().doubts()
        finding = "most queries have one candidate, or only equally relevant ones, so any order is right"
        remedy = f"Check tasks.{self.name}.group and `label`. For pairs that all match, set `kind: embedding`"
        return [Doubt("candidates", f"{finding}. {remedy}.", grave=True)]

    @property
    def outputs(self) -> int:
        return 1

    def candidates(self, row: Row) -> Sequence[str]:
        _, *cells, last = row.values
        if _is_choice(self.spec):
            return cells
        if _is_triplets(self.spec):
            cells = [last, *cells]
        return [text for cell in cells for text in cell or ()]

    def _relevance(self, row: Row) -> list[float]:
        """Of each candidate. Empty when predicting."""
        label, places = row.values[-1], range(len(self.candidates(row)))
        if isinstance(label, str):
            return [float(place == self.label_id(label, row)) for place in places]
        if label and _is_triplets(self.spec):
            return [float(place < len(label)) for place in places]
        return label or []

    def teacher_input(self, row: Row) -> Row:
        if _is_choice(self.spec):
            return super().teacher_input(row)
        return row._replace(values=(row.values[0], self.candidates(row), None))

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        pieces = iter(self.tokenizer.pieces([text for row in rows for text in (row.values[0], *self.candidates(row))]))
        examples = []
        for row in rows:
            query = next(pieces)
            pairs = [self.windows(query, next(pieces)) for _ in self.candidates(row)]
            examples.append(Example.of_texts(pairs, self._relevance(row)).weighted(row.weight))
        return examples

    def _log_shares(self, logits: Tensor, batch: Batch) -> Tensor:
        """The log-softmax over each query's candidates."""
        sizes = self.rows_per_example(batch)
        padded = pad_sequence(list(logits[:, 0].split(sizes)), batch_first=True, padding_value=-math.inf)
        return torch.cat([own[:size] for own, size in zip(padded.log_softmax(1), sizes, strict=True)])

    def pool_windows(self, logits: Tensor) -> Tensor:
        return log_mean_exp(logits)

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
        names = ["accuracy", "mrr"] if self.labels else ["map", "mrr", "accuracy"]
        if not self.labels and self.spec.release != 2:
            names.insert(0 if GRADED in self.survey.traits else len(names), "ndcg")
        return {name: ListScore(name) for name in names}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[Judged]]:
        scores = (own.numpy() for own in logits[:, 0].split(self.rows_per_example(batch)))
        grades = (np.asarray(example.target) for example in batch.examples)
        return ([Judged(own, each, self.is_relevant(each)) for own, each in zip(scores, grades, strict=True)],)

    def truth(self, example: Example) -> str | int:
        best = int(np.argmax(example.target))
        return self.labels[best] if self.labels else best

    def is_wrong(self, example: Example, prediction: Any) -> bool:
        return example.target[self.label_ids.get(prediction, prediction)] < max(example.target)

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

    def label_lines(self, label: Any, example: Example, tokens: list[str]) -> dict[str, str]:
        if self.task.labels:
            return super().label_lines(label, example, tokens)
        return {"relevance": " ".join(f"{grade:g}" for grade in example.target)}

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

    def update(self, lists: Sequence[Judged]) -> None:  # type: ignore[override]
        graded = self.name == "ndcg"
        found = [score_of(self.name, each.scores, each.grades if graded else each.relevant * 1.0) for each in lists]
        super().update(torch.tensor(found, dtype=torch.float64))
