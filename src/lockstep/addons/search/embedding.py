"""A vector per text, trained so that a query is nearer to its passage than to any other in the global batch."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from lockstep.addons.search.lookups import with_corpus
from lockstep.addons.search.query import QueryTask
from lockstep.addons.search.readers import GradeReader, TripletReader
from lockstep.addons.search.settings import LookupKeys
from lockstep.addons.search.vectors import vector_options
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.model.pretrained import Pretrained
from lockstep.readers.base import DocReader
from lockstep.readers.sources import Source
from lockstep.seeds import seed_for
from lockstep.tasks.base import refuse_keys
from lockstep.tasks.batch import Batch, Example, Segments, Window
from lockstep.tasks.labels import Survey
from lockstep.tasks.long_inputs import Pooling, behind_prefix
from lockstep.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from torchmetrics import Metric

    from lockstep.addons.export.recipe import ExportRecipe
    from lockstep.data.doc_set import Additions

QUERY, POSITIVE, NEGATIVE = range(3)  # the roles of an embedding task's texts
TARGET_SIZE = 4  # numbers for each text
NORMS = {"euclidean": 2, "manhattan": 1}  # of the similarities that are distances


class Text(NamedTuple):
    role: int
    grade: float
    words: str  # without the prefix


def _mean_vectors(texts: Segments, vectors: Tensor) -> Tensor:
    """The direction of the mean of a text's vectors, at their mean length. So unit vectors give a unit vector."""
    return normalize(texts.mean(vectors)) * texts.mean(vectors.norm(dim=1, keepdim=True))


class Embedding(QueryTask):
    """An example has a vector for its query, and one for each positive and each hard negative.

    A text's target is its role, its grade, a hash of its tokens, which its copies share, and a hash of its wording
    without the prefix, which finds a query's own text among the passages.

    Attributes:
        is_judged: Whether a column grades each pair.
        has_similarities: Whether those grades say how alike each pair is, and not which passages are relevant.
    """

    head = "vector"
    loss_over = "batch"
    default_metric = "ndcg"
    loss_keys = ("weight",)
    pool_windows = Pooling(_mean_vectors)

    class Options(QueryTask.Options):
        scale: PositiveFloat = 20.0
        similarity: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine"  # as in sentence-transformers
        pooling: Literal["mean", "first", "last", "max"] | None = None
        normalize: bool | None = None
        query_prefix: str = Field("", description="a text in quotes", examples=['"query: "'])
        passage_prefix: str = Field("", description="a text in quotes", examples=['"passage: "'])

    @staticmethod
    def reader(spec: TaskSpec, /) -> DocReader:
        """Judgements by id have a column of grades, or else list only what is relevant."""
        named = not any(isinstance(column, int) for column in spec.text_columns)
        is_judged = spec.label is not None or (
            bool(LookupKeys.of(spec).corpus) and len(spec.text_columns) == 2 and named
        )
        return (GradeReader if is_judged and len(spec.text_columns) > 1 else TripletReader)(spec, embeds=True)

    @classmethod
    def first_options(cls, name: str, spec: TaskSpec, pretrained: Pretrained, init_from: Path | None) -> dict[str, Any]:
        return vector_options(name, spec, pretrained, init_from)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        refuse_keys(self, "labels", "skip_labels", "class_weights", "head")
        self._prefix, found = self.options.query_prefix, self.statistics
        self.is_judged = isinstance(self.reader(self.spec), GradeReader)
        is_rated = len(set(found.grades)) > 1 and bool(
            found.fractional or (found.graded and not LookupKeys.of(self.spec).corpus)
        )
        self.has_similarities = self.decided.of_kind.setdefault("has_similarities", is_rated)
        if self.has_similarities:
            self.default_metric = "spearman"
            if self.spec.weight is not None:
                raise self.error("weight", "the loss compares pairs by their scores, and cannot weigh them.")
        elif found.grades and found.grades[1] <= 0:
            raise self.error("label", "no training row has a label above 0, so there is no positive.")

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        by_doc = [self._texts(doc) for doc in docs]
        distinct = list({self._prefixed(text) for texts in by_doc for text in texts})
        pieces = dict(zip(distinct, self.tokenizer.pieces(distinct), strict=True))
        examples = []
        for texts in by_doc:
            windows = [self._windows_of(text, pieces[self._prefixed(text)]) for text in texts]
            target = [x for text, own in zip(texts, windows, strict=True) for x in _target(text, own)]
            examples.append(Example.of_texts(windows, target, sum(text.role == POSITIVE for text in texts)))
        return examples

    def _windows_of(self, text: Text, ids: list[int]) -> list[Window]:
        """Each window of a long text starts with its prefix."""
        room = self.max_length - self.tokenizer.special_tokens(1)
        if self.decided.truncate or len(ids) <= room:
            return self.windows(ids)
        (prefix,) = self.tokenizer.pieces([self._prefixed(text._replace(words=""))])
        return [self.tokenizer.window(part) for part in behind_prefix(ids, prefix, room)]

    def _texts(self, doc: Doc) -> list[Text]:
        texts = [Text(QUERY, 0.0, doc.texts[0])]
        for candidate in doc.candidates or ():
            grade = candidate.grade or 0.0
            texts.append(Text(POSITIVE if self.has_similarities or grade > 0 else NEGATIVE, grade, candidate.text))
        return texts

    def _prefixed(self, text: Text) -> str:
        return (self._prefix if text.role == QUERY else self.options.passage_prefix) + text.words

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return self._order_loss(logits, batch) if self.has_similarities else self._search_loss(logits, batch)

    def _pair_similarities(self, logits: Tensor, batch: Batch) -> tuple[Tensor, np.ndarray]:
        """Each passage's similarity to its own query, and its grade."""
        roles, grades, *_ = batch.target.reshape(-1, TARGET_SIZE).T
        passages = np.flatnonzero(roles != QUERY)
        vectors, name = self._compared(logits), self.options.similarity
        rows = batch.tensor(np.concatenate([_queries_of(passages, roles), passages]))
        of_queries, of_passages = vectors.index_select(0, rows).tensor_split(2)
        if name in NORMS:
            return -torch.linalg.vector_norm(of_queries - of_passages, NORMS[name], dim=1), grades[passages]
        return (of_queries * of_passages).sum(1), grades[passages]

    def _order_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """CoSENT (Su, 2022): of any two pairs, the one with the higher score should have the higher similarity."""
        nearness, grades = self._pair_similarities(logits, batch)
        excess = (nearness[:, None] - nearness) * self.options.scale
        places = batch.tensor(np.unique(grades, return_inverse=True)[1])
        excess = excess.masked_fill(places[:, None] >= places, -math.inf)
        return torch.cat([excess.new_zeros(1), excess.flatten()]).logsumexp(0) * batch.weight

    def _search_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Cross-entropy over similarities. A query's own text, its other positives and their copies are left out."""
        roles, _, hashes, wordings = batch.target.reshape(-1, TARGET_SIZE).T
        passages = np.flatnonzero(roles != QUERY)
        right = np.flatnonzero(roles[passages] == POSITIVE)  # one per pair of a query and a positive
        queries = _queries_of(passages[right], roles)
        query_ids, passage_ids = (np.unique(hashes[rows], return_inverse=True)[1] for rows in (queries, passages))
        wording_ids = np.unique(wordings, return_inverse=True)[1]
        # What grows with the square of the batch is left to the device.
        of_pairs = np.stack(
            [queries, query_ids, wording_ids[queries], right, query_ids * len(passages) + passage_ids[right]]
        )
        query_rows, query_id, query_wording, answer, judged = batch.tensor(of_pairs)
        passage_rows, passage_id, passage_wording = batch.tensor(
            np.stack([passages, passage_ids, wording_ids[passages]])
        )
        relevant = logits.new_zeros(len(queries), len(passages), dtype=torch.bool)
        relevant.view(-1).index_fill_(0, judged, True)
        left_out = relevant.index_select(0, query_id).index_select(1, passage_id)
        left_out |= query_wording[:, None] == passage_wording
        left_out.scatter_(1, answer[:, None], False)
        vectors, name, scale = self._compared(logits), self.options.similarity, self.options.scale
        scores = similarities(name, vectors.index_select(0, query_rows), vectors.index_select(0, passage_rows), scale)
        losses = cross_entropy(scores.masked_fill_(left_out, -math.inf), answer, reduction="none")
        examples = np.cumsum(roles == QUERY) - 1
        return batch.weighted_sum(losses, np.bincount(examples[queries], minlength=examples[-1] + 1).tolist())

    def _compared(self, vectors: Tensor) -> Tensor:
        return normalize(vectors) if self.options.similarity == "cosine" else vectors

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        return [Doc(values=vectors[0].tolist()) for vectors in logits.split(batch.rows_per_example(self.head))]

    def label_lines(self, example: Example, tokens: list[str]) -> dict[str, str]:
        return {"label": repr([grade for _, grade in example.doc.candidates or ()])} if self.is_judged else {}

    def metrics(self) -> dict[str, Metric]:
        from lockstep.addons.search.scores import Retrieval
        from lockstep.tasks.scores import Correlation

        if self.has_similarities:
            return {"spearman": Correlation(ranked=True), "pearson": Correlation()}
        return {score: Retrieval(score, self.options.similarity) for score in ("ndcg", "mrr", "recall")}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.has_similarities:
            nearness, grades = self._pair_similarities(logits, batch)
            return nearness, batch.tensor(grades)
        return self._compared(logits), batch.tensor(batch.target.reshape(-1, TARGET_SIZE))

    # Optional protocols

    def check_set(self, found: Survey) -> list[str]:
        if self.has_similarities or not (count := self.Statistics.of(found).no_positive):
            return []
        if count == found.rows:
            raise InputError("no query has a label above 0, so there is nothing to rank. Check `label`.")
        queries = f"{count:,} of {found.rows:,} queries"
        return [f"{self.name} skips {queries} that have no positive. Their passages stay, as negatives."]

    def additions_to(self, source: Source) -> Additions | None:
        """A set to score also gets the rest of the task's `corpus`, as candidates of grade 0."""
        _, corpus = source.lookups or (None, None)
        return partial(with_corpus, corpus=corpus) if corpus and not self.has_similarities else None

    def group_keys(self, doc: Doc) -> list[Sequence[str]]:
        """A query's rows belong together, and so do a pair and its reverse."""
        passages = [text for text, grade in doc.candidates or () if self.is_judged or grade]
        return [doc.texts, *([*doc.texts, passage] for passage in passages)]

    def strata(self, doc: Doc) -> Iterable[str]:
        """Only a query with a positive is scored, so validation must get its share of those."""
        has_positive = any((grade or 0) > 0 for _, grade in doc.candidates or ())
        return ["has a positive"] if self.is_judged and has_positive else []

    def in_role(self, role: str) -> Self:
        """Passages are read from their own column, and get their own prefix."""
        if role == "query":
            return self
        task = copy.copy(self)
        task.spec = self.spec.model_copy(update={"text": self.spec.text_columns[:2][-1]})
        task._prefix = self.options.passage_prefix
        return task

    def scores_by_example(self, logits: Tensor, batch: Batch) -> list[dict[str, float]] | None:
        """A query is ranked against the passages of all rows. If it has several rows, the first has its scores."""
        from lockstep.addons.search.scores import Retrieval

        if self.has_similarities:
            return None
        found: list[dict[str, float]] = [{} for _ in batch.examples]
        for name, metric in self.metrics().items():
            if not isinstance(metric, Retrieval):  # a subclass's own
                continue
            metric.update(*self.metric_inputs(logits, batch))
            by_query = metric.by_query()
            for scores, example in zip(found, batch.examples, strict=True):
                if (query := example.target[2]) in by_query:
                    scores[name] = by_query.pop(query)
        return found

    def adjust_export(self, recipe: ExportRecipe) -> None:
        prompts = {"query": self.options.query_prefix, "document": self.options.passage_prefix}
        recipe.files["config_sentence_transformers.json"] = {
            "prompts": prompts,
            "default_prompt_name": "query" if prompts["query"] else None,
            "similarity_fn_name": self.options.similarity,
        }


def _queries_of(passages: np.ndarray, roles: np.ndarray) -> np.ndarray:
    """The row of the query that each of these rows of `passages` belongs to."""
    return np.flatnonzero(roles == QUERY)[np.cumsum(roles == QUERY)[passages] - 1]


def similarities(name: str, queries: Tensor, passages: Tensor, scale: float = 1.0) -> Tensor:
    """[queries, passages], times `scale`. Higher is nearer. For the cosine, the caller has normalised the vectors."""
    if name in NORMS:
        return -scale * torch.cdist(queries, passages, NORMS[name], compute_mode="donot_use_mm_for_euclid_dist")
    return queries * scale @ passages.T


def _target(text: Text, windows: Sequence[Window]) -> tuple[float, ...]:
    """A hash has 52 bits, which a float64 holds exactly."""
    ids = [token for window in windows for token in window.ids]
    wording = " ".join(text.words.casefold().split())
    return text.role, text.grade, seed_for(*ids) % 2**52, seed_for(wording) % 2**52
