"""A query with its candidates, and a loss over the list: rerankers, and multiple choice."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from string import ascii_lowercase, ascii_uppercase
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pydantic import PositiveFloat
from torch import Tensor

from lockstep.addons.search.query import QueryTask, has_something_to_rank, score_of
from lockstep.addons.search.readers import NOTHING_TO_RANK, ChoiceReader, GradeReader, QueryReader, TripletReader
from lockstep.doc import Candidate, Doc
from lockstep.readers.base import DocReader
from lockstep.tasks.base import refuse_keys
from lockstep.tasks.batch import Batch, Example, Segments
from lockstep.tasks.labels import NEARLY_ALL, Doubt, Labels, surveyed_rows
from lockstep.tasks.long_inputs import Pooling, log_mean_exp
from lockstep.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from torchmetrics import Metric

    from lockstep.addons.analysis.explainer import Explainer
    from lockstep.addons.export.recipe import ExportRecipe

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
    if len(spec.text_columns) < 3 or spec.label is not None:
        return False
    if all(isinstance(column, int) for column in spec.text_columns):
        return True
    first, *others = (str(column).lower() for column in spec.text_columns[1:])
    return bool(_POSITIVES.search(first) or all(map(_NEGATIVES.search, others)))


class Ranking(QueryTask):
    """An example has a logit and a grade for each candidate. Only multiple choice has `labels`, which name the choices.

    With two text columns, each row has a candidate or a list of them. With more, the further columns are choices,
    one of which the label names, or else positives and then negatives.
    """

    outputs = 1
    loss_keys = ("weight", "label_smoothing")
    pool_windows = Pooling(log_mean_exp)
    trains_bias = False
    result_keys = ("relevance",)

    class Options(QueryTask.Options):
        relevant_from: PositiveFloat | None = None
        triplets: bool | None = None

    @staticmethod
    def reader(spec: TaskSpec, /) -> DocReader:
        if _is_triplets(spec):
            return TripletReader(spec)
        return ChoiceReader(spec) if len(spec.text_columns) > 2 else GradeReader(spec)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        refuse_keys(self, "class_weights", "teacher_temperature")
        reader = self.reader(self.spec)
        self.has_grades = isinstance(reader, GradeReader)
        self.default_metric = "ndcg" if self.statistics.graded else "map"
        if isinstance(reader, ChoiceReader):
            self.labels, self.default_metric = self._choice_names(len(self.spec.text_columns) - 1), "accuracy"
        elif self.spec.labels or self.spec.skip_labels:
            raise self.error("labels" if self.spec.labels else "skip_labels", "a candidate's label is a number.")
        self.relevant_from = self._relevant_from()

    def _relevant_from(self) -> float:
        """The lowest grade that is relevant, for all scores but nDCG. A grade of 0 never is.

        As in TREC, any grade above 0 is relevant. On a scale of ratings, the upper half is.
        """
        lowest, highest = self.statistics.grades or (0, 0)
        if (given := self.options.relevant_from) is not None:
            if not self.has_grades:
                raise self.error("options.relevant_from", "these candidates have no grades. Remove the key.")
            if given > highest:
                raise self.error("options.relevant_from", f"give a number above 0, and up to {highest:g}.")
            return given
        is_trec = lowest == 0 and highest <= HIGHEST_TREC_GRADE and not self.statistics.fractional
        is_rated = self.statistics.graded and not is_trec
        return self.decided.of_kind.setdefault("relevant_from", (lowest + highest) / 2 if is_rated else 0.0)

    def _choice_names(self, count: int) -> Labels:
        """How the data names the choices: by numbers from 0 or from 1, or by letters."""
        schemes: list[Sequence[Any]] = [range(count), range(1, count + 1), ascii_uppercase, ascii_lowercase]
        namings = [[str(name) for name in scheme[:count]] for scheme in schemes]
        fitting = [names for names in namings if self.survey.counts.keys() <= set(names)]
        names = self.spec.labels or (fitting[0] if len(fitting) == 1 else [])
        if len(names) != count:
            raise self.error("labels", f"list the names of the {count} choices in order, such as {[*range(count)]}.")
        return Labels(names, self.name, self.labels.by_number)

    def grades(self, doc: Doc) -> list[float]:
        """Of each candidate of a labelled document."""
        if doc.labels:
            return [float(place == self.labels.id(doc.labels[0], doc)) for place in range(len(self.labels))]
        return [grade or 0.0 for _, grade in doc.candidates or ()]

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        texts = [text for doc in docs for text in (doc.texts[0], *(each.text for each in doc.candidates or ()))]
        pieces, examples = iter(self.tokenizer.pieces(texts)), []
        for doc in docs:
            query = next(pieces)
            pairs = [self.windows(query, next(pieces)) for _ in doc.candidates or ()]
            examples.append(Example.of_texts(pairs, self.grades(doc) if doc.meta.labelled else []))
        return examples

    def _by_query(self, logits: Tensor, batch: Batch) -> Sequence[Tensor]:
        return logits[:, 0].split(batch.rows_per_example(self.head))

    def _log_shares(self, logits: Tensor, batch: Batch) -> Tensor:
        """The log-softmax over each query's candidates."""
        return Segments(batch.rows_per_example(self.head), batch).log_softmax(logits).squeeze(1)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Cross-entropy of the softmax over a query's candidates, against their shares of its relevance."""
        smoothing, sizes = self.spec.label_smoothing, np.array(batch.rows_per_example(self.head))
        totals = np.add.reduceat(batch.target, np.cumsum(sizes) - sizes)
        shares = (1 - smoothing) * batch.target / totals.repeat(sizes) + smoothing / sizes.repeat(sizes)
        losses = self._log_shares(logits, batch) * batch.tensor(-shares, logits.dtype)
        return batch.weighted_sum(losses, sizes.tolist())

    def label_lines(self, example: Example, tokens: list[str]) -> dict[str, str]:
        if self.labels:
            return super().label_lines(example, tokens)
        return {"relevance": " ".join(f"{grade:g}" for grade in example.target)}

    def metrics(self) -> dict[str, Metric]:
        from lockstep.tasks.scores import Mean

        if self.labels:
            names = ["accuracy", "mrr"]
        elif self.statistics.graded:
            names = ["ndcg", "map", "mrr", "accuracy"]
        else:
            names = ["map", "mrr", "accuracy", "ndcg"]
        return {name: Mean(partial(Judged.score, name=name)) for name in names}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[Judged]]:
        grades = (np.asarray(example.target) for example in batch.examples)
        pairs = zip(self._by_query(logits, batch), grades, strict=True)
        return ([Judged(own.numpy(), each, (each > 0) & (each >= self.relevant_from)) for own, each in pairs],)

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        """Each candidate's grade is its logit."""
        predicted = []
        for example, own in zip(batch.examples, self._by_query(logits, batch), strict=True):
            graded = [
                Candidate(text, logit)
                for (text, _), logit in zip(example.doc.candidates or (), own.tolist(), strict=True)
            ]
            predicted.append(Doc(example.doc.texts, candidates=graded, scores=[float(own.softmax(0).max())]))
        return predicted

    def answer(self, doc: Doc) -> Any:
        if doc.candidates is None:
            return None
        best = int(np.argmax(self.grades(doc)))
        return self.labels[best] if self.labels else best

    def result(self, doc: Doc) -> dict[str, Any]:
        return super().result(doc) | ({"relevance": self.grades(doc)} if doc.candidates else {})

    # Optional protocols

    def group_keys(self, doc: Doc) -> list[Sequence[str]]:
        """A question with choices may be as bare as "Which is true?", so its choices are part of it."""
        return [[*doc.texts, *(choice.text for choice in doc.candidates or () if self.labels)]]

    def doubts(self) -> list[Doubt]:
        reader, skipped = self.reader(self.spec), self.survey.skipped
        queries = surveyed_rows(self.spec, self.survey) + skipped
        if not isinstance(reader, QueryReader) or skipped < NEARLY_ALL * queries:
            return []
        finding = f"{skipped:,} of {queries:,} queries have no label, or {NOTHING_TO_RANK}"
        return [Doubt("candidates", f"{finding}. {reader.remedy}", grave=True)]

    def note_on_scores(self) -> str | None:
        if not self.statistics.graded:
            return None
        relevant = f"from {self.relevant_from:g}" if self.relevant_from else "above 0"
        return (
            f"{self.name}: for map, mrr and accuracy, a grade {relevant} is relevant. "
            "They leave out a query if all its candidates are, or none is."
        )

    def distillation_losses(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        wanted = self._log_shares(teacher, batch)
        return wanted.exp() * (wanted - self._log_shares(logits, batch))

    def explainer(self) -> Explainer:
        from lockstep.addons.search.for_analysis import RankingExplainer

        return RankingExplainer(self)

    def adjust_export(self, recipe: ExportRecipe) -> None:
        recipe.pipeline, recipe.library, recipe.usage = "text-ranking", "sentence-transformers", CARD_USAGE
        # Without this, `CrossEncoder` would put its logits through a sigmoid.
        recipe.config["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}


class Judged(NamedTuple):
    """One query's candidates."""

    scores: np.ndarray
    grades: np.ndarray
    relevant: np.ndarray

    def score(self, name: str) -> list[float]:
        """Nothing if the grades differ only on one side of `relevant_from`, for a score that knows only the sides."""
        grades = self.grades if name == "ndcg" else self.relevant * 1.0
        return [score_of(name, self.scores, grades)] if has_something_to_rank(grades) else []
