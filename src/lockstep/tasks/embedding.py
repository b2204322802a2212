"""A vector per text, trained so that a query is nearer to its passage than to any other in the global batch."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from torchmetrics import Metric

from lockstep.errors import InputError
from lockstep.readers.columns import matching
from lockstep.readers.rows import Field, Row, Shape
from lockstep.readers.sources import Source
from lockstep.seeds import seed_for
from lockstep.tasks import search_columns
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.explainer import Explainer
from lockstep.tasks.export_recipe import ExportRecipe
from lockstep.tasks.long_inputs import behind_prefix
from lockstep.tasks.scores import Correlation, score_of
from lockstep.tasks.search_columns import FRACTIONAL, GRADED, holds_ids, text_field
from lockstep.tasks.similarity import SIMILARITIES, paired_similarities, similarities
from lockstep.tasks.spec import TaskSpec

POOLINGS = ("mean", "first", "last", "max")
QUERY, POSITIVE, NEGATIVE = range(3)  # the roles of an embedding task's texts
TARGET_SIZE = 4  # numbers for each text
DEPTH = 10
COSINES_AT_ONCE = 2**22


class Text(NamedTuple):
    role: int
    grade: float
    words: str  # without the prefix


def _is_judged(spec: TaskSpec) -> bool:
    """Whether a column grades each pair. Judgements by id have one, or else list only what is relevant."""
    named = not any(isinstance(column, int) for column in spec.text_columns)
    return spec.label is not None or (bool(spec.corpus) and len(spec.text_columns) == 2 and named)


class Embedding(Task):
    """An example has a vector for its query, and one for each positive and each hard negative.

    A text's target is its role, its grade, a hash of its tokens, which its copies share, and a hash of its wording
    without the prefix, which finds a query's own text among the passages.
    """

    label_shape = Shape.SCORES
    pools_only = True
    loss_over = "batch"
    max_texts = None
    can_truncate = True
    skipped_when = "no positive, or no label"
    grouped_by = "query"
    default_metric = "ndcg"
    default_options: ClassVar = {
        "scale": 20.0,
        "similarity": "cosine",
        "pooling": None,
        "normalize": None,
        "query_prefix": "",
        "passage_prefix": "",
    }
    loss_keys = ("weight",)
    unused_keys = ("labels", "skip_labels", "class_weights", "head")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        scale, self._prefix = self.options["scale"], self.options["query_prefix"]
        for key, valid, wanted in (
            ("scale", type(scale) in (int, float) and 0 < scale < math.inf, "a number above 0"),
            ("similarity", self.options["similarity"] in SIMILARITIES, f"one of {', '.join(SIMILARITIES)}"),
            ("pooling", self.options["pooling"] in (None, *POOLINGS), f"one of {', '.join(POOLINGS)}"),
            ("normalize", isinstance(self.options["normalize"], bool | None), "true or false"),
            ("query_prefix", isinstance(self.options["query_prefix"], str), "a text. Put it in quotes"),
            ("passage_prefix", isinstance(self.options["passage_prefix"], str), "a text. Put it in quotes"),
        ):
            if not valid:
                raise self.error(f"options.{key}", f"{self.options[key]!r:.60} is not {wanted}.")
        if self.has_similarities:
            self.metric = self.spec.metric or "spearman"
            if self.spec.weight is not None:
                raise self.error("weight", "the loss compares pairs by their scores, and cannot weigh them.")
        elif self.survey.grades and self.survey.grades[1] <= 0:
            raise self.error("label", "no training row has a label above 0, so there is no positive.")

    @property
    def has_similarities(self) -> bool:
        """Whether the labels say how alike each pair is, and not which passages are relevant."""
        if len(set(self.survey.grades)) < 2:
            return False
        return FRACTIONAL in self.survey.traits or (GRADED in self.survey.traits and not self.spec.corpus)

    @property
    def searches_corpus(self) -> bool:
        return bool(self.spec.corpus) and not self.has_similarities

    @classmethod
    def input_fields(cls, spec: TaskSpec) -> list[Field]:
        if holds_ids(spec, spec.text_columns[0]):
            return [Field("text", Shape.TEXT, "text", titled=True)]
        return [text_field(spec, Shape.TEXT, spec.text_columns[0])]

    @classmethod
    def fields(cls, spec: TaskSpec) -> list[Field]:
        if len(spec.text_columns) < 2:
            raise InputError("text: embedding reads [query, positive], and any further columns as hard negatives.")
        if not _is_judged(spec):
            return search_columns.triplet_fields(spec)
        if len(spec.text_columns) > 2:
            raise InputError("label: it judges pairs, so `text` must be [query, passage], with no further column.")
        query, passage = spec.text_columns
        return [
            text_field(spec, Shape.TEXT, query),
            text_field(spec, Shape.CANDIDATES, passage, "adjacent" if spec.streaming else "anywhere"),
            Field("label", Shape.SCORES, spec.label_column, default="1" if spec.label is None else None),
        ]

    @classmethod
    def labels_in(cls, label: Any) -> Iterable[str]:
        return []

    @classmethod
    def traits_of(cls, label: Any) -> Iterable[str]:
        return search_columns.grade_traits(label)

    def check_columns(self, source: Source) -> list[str]:
        if self.spec.release == 2:
            return []
        texts = search_columns.sampled_texts(self.spec, source)
        search_columns.refuse_ids(self.spec, texts)
        search_columns.refuse_numbers(self.spec, texts)
        if self.spec.label is not None or len(self.spec.text_columns) > 2:
            return []
        unused = search_columns.unused_labels(self.spec, source)
        if _is_judged(self.spec) and matching(self.fields(self.spec)[-1], unused):
            return []
        return [
            f"{self.name} takes every row of {source} as a positive pair, and does not read the column {column!r}. "
            f"If that says which pairs match, set tasks.{self.name}.label={column}."
            for column in unused
        ]

    def group_keys(self, row: Row) -> list[Sequence[Any]]:
        """A query's rows belong together, and so do a pair and its reverse."""
        query, passages = row.values[0], row.values[1 if _is_judged(self.spec) else -1]
        return [[query], *([query, passage] for passage in passages or ())]

    def strata(self, label: Any) -> Iterable[str]:
        """Only a query with a positive is scored, so validation must get its share of those."""
        return ["has a positive"] if _is_judged(self.spec) and max(label) > 0 else []

    def in_role(self, role: str) -> Self:
        """Passages are read from their own column, and get their own prefix."""
        if role == "query":
            return self
        task = copy.copy(self)
        task.spec = self.spec.model_copy(update={"text": self.spec.text_columns[:2][-1]})
        task._prefix = self.options["passage_prefix"]
        return task

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        by_row = [self._texts(row) for row in rows]
        distinct = list({self._prefixed(text) for texts in by_row for text in texts})
        pieces = dict(zip(distinct, self.tokenizer.pieces(distinct), strict=True))
        examples = []
        for row, texts in zip(rows, by_row, strict=True):
            windows = [self._windows_of(text, pieces[self._prefixed(text)]) for text in texts]
            target = [x for text, own in zip(texts, windows, strict=True) for x in _target(text, own)]
            positives = sum(text.role == POSITIVE for text in texts)
            examples.append(Example.of_texts(windows, target, positives).weighted(row.weight))
        return examples

    def _windows_of(self, text: Text, ids: list[int]) -> list[Window]:
        """Each window of a long text starts with its prefix."""
        room = self.max_length - self.tokenizer.special_tokens(1)
        if self.truncation or len(ids) <= room:
            return self.windows(ids)
        (prefix,) = self.tokenizer.pieces([self._prefixed(text._replace(words=""))])
        return [self.tokenizer.window(part) for part in behind_prefix(ids, prefix, room)]

    def pool_windows(self, logits: Tensor) -> Tensor:
        """The direction of the vectors' mean, at their mean length. So unit vectors give a unit vector."""
        return normalize(logits.mean(0), dim=0) * logits.norm(dim=1).mean()

    def _texts(self, row: Row) -> list[Text]:
        query, *cells, last = row.values
        if cells and _is_judged(self.spec):
            graded = list(zip(cells[0], last, strict=True))
        else:
            graded = [(words, 1.0) for words in last or ()] + [(words, 0.0) for cell in cells for words in cell or ()]
        graded += [(words, 0.0) for words in row.unjudged]
        all_count = self.has_similarities
        passages = [Text(POSITIVE if all_count or grade > 0 else NEGATIVE, grade, words) for words, grade in graded]
        return [Text(QUERY, 0.0, query), *passages]

    def _prefixed(self, text: Text) -> str:
        return (self._prefix if text.role == QUERY else self.options["passage_prefix"]) + text.words

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return self._order_loss(logits, batch) if self.has_similarities else self._search_loss(logits, batch)

    def _pair_similarities(self, logits: Tensor, batch: Batch) -> tuple[Tensor, np.ndarray]:
        """Each passage's similarity to its own query, and its grade."""
        roles, grades, *_ = batch.target.reshape(-1, TARGET_SIZE).T
        passages = np.flatnonzero(roles != QUERY)
        queries = np.flatnonzero(roles == QUERY)[np.cumsum(roles == QUERY)[passages] - 1]
        vectors, name = self._compared(logits), self.options["similarity"]
        nearness = paired_similarities(name, vectors[batch.tensor(queries)], vectors[batch.tensor(passages)])
        return nearness, grades[passages]

    def _order_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """CoSENT (Su, 2022): of any two pairs, the one with the higher score should have the higher similarity."""
        nearness, grades = self._pair_similarities(logits, batch)
        excess = (nearness[:, None] - nearness) * self.options["scale"]
        excess = excess.masked_fill(batch.tensor(grades[:, None] >= grades), -math.inf)
        return torch.cat([excess.new_zeros(1), excess.flatten()]).logsumexp(0) * batch.weight

    def _search_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Cross-entropy over similarities. A query's own text, its other positives and their copies are left out."""
        roles, _, hashes, wordings = batch.target.reshape(-1, TARGET_SIZE).T
        passages = np.flatnonzero(roles != QUERY)
        right = np.flatnonzero(roles[passages] == POSITIVE)  # one per pair of a query and a positive
        queries = np.flatnonzero(roles == QUERY)[np.cumsum(roles == QUERY)[passages[right]] - 1]
        query_ids, passage_ids = (np.unique(hashes[rows], return_inverse=True)[1] for rows in (queries, passages))
        relevant = np.zeros((len(queries), len(passages)), bool)
        relevant[query_ids, passage_ids[right]] = True
        left_out = relevant[query_ids][:, passage_ids]
        if self.spec.release != 2:
            left_out |= wordings[queries][:, None] == wordings[passages]
        left_out[np.arange(len(right)), right] = False
        vectors, name, scale = self._compared(logits), self.options["similarity"], self.options["scale"]
        scores = similarities(name, vectors[batch.tensor(queries)], vectors[batch.tensor(passages)], scale)
        scores = scores.masked_fill_(batch.tensor(left_out), -math.inf)
        losses = cross_entropy(scores, batch.tensor(right), reduction="none")
        return batch.weighted_sum(losses, [list(each.target[::TARGET_SIZE]).count(POSITIVE) for each in batch.examples])

    def _compared(self, vectors: Tensor) -> Tensor:
        return normalize(vectors) if self.options["similarity"] == "cosine" else vectors

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        return [{"prediction": vectors[0].tolist()} for vectors in logits.split(self.rows_per_example(batch))]

    def metrics(self) -> dict[str, Metric]:
        if self.has_similarities:
            return {"spearman": Correlation(ranked=True), "pearson": Correlation()}
        how = {"ranks_own_text": self.spec.release == 2, "similarity": self.options["similarity"]}
        return {score: Retrieval(score, **how) for score in ("ndcg", "mrr", "recall")}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.has_similarities:
            nearness, grades = self._pair_similarities(logits, batch)
            return nearness, batch.tensor(grades)
        return self._compared(logits), batch.tensor(batch.target.reshape(-1, TARGET_SIZE))

    def scores_by_example(self, logits: Tensor, batch: Batch) -> list[dict[str, float]] | None:
        """A query is ranked against the passages of all rows. If it has several rows, the first has its scores."""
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

    def explainer(self) -> Explainer:
        return EmbeddingExplainer(self)

    def export_recipe(self) -> ExportRecipe:
        recipe = super().export_recipe()
        prompts = {"query": self.options["query_prefix"], "document": self.options["passage_prefix"]}
        recipe.files["config_sentence_transformers.json"] = {
            "prompts": prompts,
            "default_prompt_name": "query" if prompts["query"] else None,
            "similarity_fn_name": self.options["similarity"],
        }
        return recipe


def _target(text: Text, windows: Sequence[Window]) -> tuple[float, ...]:
    """A hash has 52 bits, which a float64 holds exactly."""
    ids = [token for window in windows for token in window.ids]
    wording = " ".join(text.words.casefold().split())
    return text.role, text.grade, seed_for(*ids) % 2**52, seed_for(wording) % 2**52


class EmbeddingExplainer(Explainer):
    def label_lines(self, label: Any, example: Example, tokens: list[str]) -> dict[str, str]:
        return super().label_lines(label, example, tokens) if _is_judged(self.task.spec) else {}


class Retrieval(Metric):
    """Ranks all distinct passages for each distinct query that has a positive, and scores the first `DEPTH`.

    It holds one vector per distinct text. Every rank gets the whole set, so there is nothing to synchronise.
    """

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = 0.0, 1.0

    def __init__(self, name: str, ranks_own_text: bool = False, similarity: str = "cosine") -> None:
        super().__init__()
        self.name, self.ranks_own_text, self.similarity = name, ranks_own_text, similarity
        # All by the hash of a text's tokens.
        self.queries: dict[float, Tensor] = {}
        self.passages: dict[float, Tensor] = {}
        self.grades: dict[float, dict[float, float]] = defaultdict(dict)  # of each query's positives
        self.wordings: dict[float, float] = {}  # of each query
        self.worded: dict[float, set[float]] = defaultdict(set)  # the passages with each wording

    def update(self, vectors: Tensor, targets: Tensor) -> None:
        """A query comes before its passages."""
        for vector, (role, grade, key, wording) in zip(vectors, targets.tolist(), strict=True):
            if role == QUERY:
                query = key
                self.queries.setdefault(key, vector)
                self.wordings.setdefault(key, wording)
                continue
            self.passages.setdefault(key, vector)
            self.worded[wording].add(key)
            if role == POSITIVE:
                self.grades[query][key] = max(grade, self.grades[query].get(key, 0.0))

    def compute(self) -> Tensor:
        return torch.tensor(list(self.by_query().values()), dtype=torch.float64).mean()

    def by_query(self) -> dict[float, float]:
        if not self.grades:
            return {}
        passages, places = torch.stack(list(self.passages.values())), {key: i for i, key in enumerate(self.passages)}
        parts = torch.stack([self.queries[key] for key in self.grades]).split(max(1, COSINES_AT_ONCE // len(passages)))
        scores = {}
        rows = (row for part in parts for row in similarities(self.similarity, part, passages).numpy())
        for query, nearness in zip(self.grades, rows, strict=True):
            positives, grades = self.grades[query], np.zeros(len(places))
            grades[[places[key] for key in positives]] = list(positives.values())
            if not self.ranks_own_text:
                nearness[[places[key] for key in self.worded[self.wordings[query]] - positives.keys()]] = -np.inf
            scores[query] = score_of(self.name, nearness, grades, DEPTH)
        return scores
