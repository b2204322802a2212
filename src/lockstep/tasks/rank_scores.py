"""Scores of ranked lists, as `trec_eval` defines them. A tie counts against the relevant item."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.tasks.scores import Mean

QUERY, POSITIVE, NEGATIVE = range(3)  # the roles of an embedding task's texts
DEPTH = 10
COSINES_AT_ONCE = 2**22


def ranks_of(relevant: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The ranks, from 1 and in order, of the items with the scores `relevant` among those with the scores `others`."""
    return np.arange(1, len(relevant) + 1) + np.array([(~(others < score)).sum() for score in -np.sort(-relevant)])


def score_of(name: str, ranks: np.ndarray, depth: float = np.inf) -> float:
    """One query's score, from the ranks of its relevant items. Those below `depth` count as not found."""
    found, best = ranks[ranks <= depth], np.arange(1, min(len(ranks), depth) + 1)
    scores = {
        "ndcg": (1 / np.log2(found + 1)).sum() / (1 / np.log2(best + 1)).sum(),
        "mrr": (1 / found[:1]).sum(),
        "map": (np.arange(1, len(found) + 1) / found).sum() / len(ranks),
        "recall": len(found) / len(ranks),
        "accuracy": ranks[0] == 1,
    }
    return float(scores[name])


class ListScore(Mean):
    """The mean over queries of a score of their own candidates."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def update(self, ranks: Sequence[np.ndarray]) -> None:  # type: ignore[override]
        super().update(torch.tensor([score_of(self.name, each) for each in ranks], dtype=torch.float64))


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
