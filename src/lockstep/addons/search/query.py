"""The base of the kinds that learn from a query and its candidates, and the scores of one query."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep.doc import Doc
from lockstep.tasks.labels import Statistics as BaseStatistics
from lockstep.tasks.long_inputs import ReadsInWindows


class QueryTask(ReadsInWindows):
    grouped_by = "query"

    @dataclass
    class Statistics(BaseStatistics):
        grades: list[float] = field(default_factory=list)  # the lowest and the highest
        graded: int = 0  # queries with a grade other than 0, 1 and -1
        fractional: int = 0  # queries with a grade that is no whole number
        no_positive: int = 0  # queries with no grade above 0

        def add(self, doc: Doc) -> None:
            if grades := {grade for _, grade in doc.candidates or () if grade is not None}:
                self.grades = [min(grades.union(self.grades)), max(grades.union(self.grades))]
                self.graded += not grades <= {-1, 0, 1}
                self.fractional += not all(grade.is_integer() for grade in grades)
                self.no_positive += max(grades) <= 0

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.statistics = self.Statistics.of(self.survey)


def ranks_of(relevant: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The ranks, from 1 and in order, of the items with the scores `relevant` among those with the scores `others`.

    A tie counts against the relevant item.
    """
    return np.arange(1, len(relevant) + 1) + np.array([(~(others < score)).sum() for score in -np.sort(-relevant)])


def has_something_to_rank(grades: np.ndarray) -> bool:
    """Whether the items' order can change a score. If not, the query would only raise or lower the mean for nothing."""
    return bool(grades.min() < grades.max())


def score_of(name: str, scores: np.ndarray, grades: np.ndarray, depth: float = np.inf) -> float:
    """One query's score as `trec_eval` defines it. Items with a grade above 0 are relevant, and nDCG gains that grade.

    One item must be relevant. A tie counts against the higher grade. Items ranked below `depth` are missed.
    """
    relevant = grades > 0
    ranks = ranks_of(scores[relevant], scores[~relevant])
    gains = grades[relevant][np.lexsort((grades[relevant], -scores[relevant]))]
    found, best = ranks[ranks <= depth], np.arange(1, min(len(ranks), depth) + 1)
    ideal = (np.sort(gains)[::-1][: len(best)] / np.log2(best + 1)).sum()
    by_name = {
        "ndcg": (gains[ranks <= depth] / np.log2(found + 1)).sum() / ideal,
        "mrr": (1 / found[:1]).sum(),
        "map": (np.arange(1, len(found) + 1) / found).sum() / len(ranks),
        "recall": len(found) / len(ranks),
        "accuracy": ranks[0] == 1,
    }
    return float(by_name[name])
