"""A vector per text, trained so that a query is nearer to its passage than to any other in the global batch."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from torchmetrics import Metric

from lockstep.errors import InputError
from lockstep.readers.rows import Field, Row, Shape
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.export_recipe import ExportRecipe
from lockstep.tasks.scores import ranks_of, score_of
from lockstep.tasks.spec import TaskSpec

POOLINGS = ("mean", "first", "last", "max")
QUERY, POSITIVE, NEGATIVE = range(3)  # the roles of an embedding task's texts
DEPTH = 10
COSINES_AT_ONCE = 2**22


class Embedding(Task):
    """An example has a window for its query, and one for each positive and each hard negative.

    A window's target is its role and a hash of its tokens. Windows with the same hash are copies of one text.
    """

    label_shape = None
    pools_only = True
    loss_over = "batch"
    max_texts = None
    skipped_when = "no positive"
    default_metric = "ndcg"
    default_options: ClassVar = {
        "scale": 20.0,
        "pooling": None,
        "normalize": None,
        "query_prefix": "",
        "passage_prefix": "",
    }
    loss_keys = ("weight",)
    unused_keys = ("label", "labels", "class_weights", "head")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        scale, self._prefix = self.options["scale"], self.options["query_prefix"]
        for key, valid, wanted in (
            ("scale", type(scale) in (int, float) and 0 < scale < math.inf, "a number above 0"),
            ("pooling", self.options["pooling"] in (None, *POOLINGS), f"one of {', '.join(POOLINGS)}"),
            ("normalize", isinstance(self.options["normalize"], bool | None), "true or false"),
            ("query_prefix", isinstance(self.options["query_prefix"], str), "a text. Put it in quotes"),
            ("passage_prefix", isinstance(self.options["passage_prefix"], str), "a text. Put it in quotes"),
        ):
            if not valid:
                raise self.error(f"options.{key}", f"{self.options[key]!r:.60} is not {wanted}.")

    @classmethod
    def input_fields(cls, spec: TaskSpec) -> list[Field]:
        return [Field("text", Shape.TEXT, spec.text_columns[0])]

    @classmethod
    def fields(cls, spec: TaskSpec) -> list[Field]:
        """The positives come last, in the label's place, so a row without one is skipped."""
        if len(spec.text_columns) < 2:
            raise InputError("text: embedding reads [query, positive], and any further columns as hard negatives.")
        _, positive, *negatives = spec.text_columns
        return cls.input_fields(spec) + [Field("text", Shape.TEXTS, column) for column in (*negatives, positive)]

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
        distinct = list({text for texts in by_row for _, text in texts})
        pieces = dict(zip(distinct, self.tokenizer.pieces(distinct), strict=True))
        room, examples = self.max_length - self.tokenizer.special_tokens(1), []
        for row, texts in zip(rows, by_row, strict=True):
            windows = [self.tokenizer.window(pieces[text][:room]) for _, text in texts]
            roles = [role for role, _ in texts]
            # 52 bits, which a float64 holds exactly.
            target = [x for role, w in zip(roles, windows, strict=True) for x in (role, seed_for(*w.ids) % 2**52)]
            truncated = any(len(pieces[text]) > room for _, text in texts)
            examples.append(Example.of(windows, target, roles.count(POSITIVE), truncated).weighted(row.weight))
        return examples

    def _texts(self, row: Row) -> list[tuple[int, str]]:
        query, *negatives, positives = row.values
        passages = [(POSITIVE, text) for text in positives or ()]
        passages += [(NEGATIVE, text) for cell in negatives for text in cell or ()]
        prefix = self.options["passage_prefix"]
        return [(QUERY, self._prefix + query), *((role, prefix + text) for role, text in passages)]

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Cross-entropy over scaled cosines. Other positives of the same query, and their copies, are left out."""
        roles, hashes = batch.target.reshape(-1, 2).T
        passages = np.flatnonzero(roles != QUERY)
        right = np.flatnonzero(roles[passages] == POSITIVE)  # one per pair of a query and a positive
        queries = np.flatnonzero(roles == QUERY)[np.cumsum(roles == QUERY)[passages[right]] - 1]
        query_ids, passage_ids = (np.unique(hashes[rows], return_inverse=True)[1] for rows in (queries, passages))
        relevant = np.zeros((len(queries), len(passages)), bool)
        relevant[query_ids, passage_ids[right]] = True
        left_out = relevant[query_ids][:, passage_ids]
        left_out[np.arange(len(right)), right] = False
        vectors = normalize(logits)
        scores = vectors[batch.tensor(queries)] * self.options["scale"] @ vectors[batch.tensor(passages)].T
        scores = scores.masked_fill_(batch.tensor(left_out), -math.inf)
        losses = cross_entropy(scores, batch.tensor(right), reduction="none")
        return batch.weighted_sum(losses, [list(each.target[::2]).count(POSITIVE) for each in batch.examples])

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        return [{"prediction": vectors[0].tolist()} for vectors in logits.split(self.rows_per_example(batch))]

    def metrics(self) -> dict[str, Metric]:
        return {score: Retrieval(score) for score in ("ndcg", "mrr", "recall")}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return normalize(logits), batch.tensor(batch.target.reshape(-1, 2), torch.long)

    def export_recipe(self) -> ExportRecipe:
        recipe = super().export_recipe()
        prompts = {"query": self.options["query_prefix"], "document": self.options["passage_prefix"]}
        recipe.files["config_sentence_transformers.json"] = {
            "prompts": prompts,
            "default_prompt_name": "query" if prompts["query"] else None,
            "similarity_fn_name": "cosine",
        }
        return recipe


class Retrieval(Metric):
    """Ranks all distinct passages for each distinct query, by cosine, and scores the first `DEPTH`.

    It holds one vector per distinct text. Every rank gets the whole set, so there is nothing to synchronise.
    """

    higher_is_better = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.queries: dict[int, Tensor] = {}
        self.passages: dict[int, Tensor] = {}
        self.relevant: dict[int, set[int]] = defaultdict(set)

    def update(self, vectors: Tensor, texts: Tensor) -> None:
        """`texts` has each vector's role and hash. A query comes before its passages."""
        for vector, (role, key) in zip(vectors, texts.tolist(), strict=True):
            (self.queries if role == QUERY else self.passages).setdefault(key, vector)
            if role == QUERY:
                query = key
            elif role == POSITIVE:
                self.relevant[query].add(key)

    def compute(self) -> Tensor:
        passages, places = torch.stack(list(self.passages.values())), {key: i for i, key in enumerate(self.passages)}
        parts = torch.stack(list(self.queries.values())).split(max(1, COSINES_AT_ONCE // len(passages)))
        scores = []
        for query, cosines in zip(self.queries, (row for p in parts for row in (p @ passages.T).numpy()), strict=True):
            own = [places[key] for key in self.relevant[query]]
            scores.append(score_of(self.name, ranks_of(cosines[own], np.delete(cosines, own)), DEPTH))
        return torch.tensor(scores, dtype=torch.float64).mean()
