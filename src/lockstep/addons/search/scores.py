"""How well an embedding task's vectors retrieve passages."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.addons.search.embedding import POSITIVE, QUERY, similarities
from lockstep.addons.search.query import has_something_to_rank, score_of

DEPTH = 10
COSINES_AT_ONCE = 2**22


class Retrieval(Metric):
    """Ranks all distinct passages for each distinct query that has something to rank, and scores the first `DEPTH`.

    It holds one vector per distinct text. Every rank gets the whole set, so there is nothing to synchronise.
    """

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = 0.0, 1.0

    def __init__(self, name: str, similarity: str) -> None:
        super().__init__()
        self.name, self.similarity = name, similarity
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
            nearness[[places[key] for key in self.worded[self.wordings[query]] - positives.keys()]] = -np.inf
            if has_something_to_rank(grades[nearness != -np.inf]):
                scores[query] = score_of(self.name, nearness, grades, DEPTH)
        return scores
