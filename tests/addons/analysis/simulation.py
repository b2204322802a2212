"""Simulated sets whose true scores are known, and how often the intervals of their tables cover those."""

import json
from types import SimpleNamespace

import numpy as np
import torch
from scipy import stats

from lockstep.addons.analysis.differences import Scored, changes_between
from lockstep.addons.analysis.statistics import RowStatistics, Tally
from lockstep.addons.analysis.summary import intervals_from, label_scores
from lockstep.addons.analysis.table import Table
from lockstep.addons.analysis.units import Grouping
from lockstep.model.inference import ScoredBatch
from lockstep.seeds import generator_for
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.scores import F1, Accuracy, Correlation

SHARED = 0.3  # of the variance in how hard a text is, the part that its group shares


def in_groups(sizes):
    return Grouping(np.repeat(np.arange(len(sizes)), sizes), np.arange(sum(sizes)))


def copied(copies):
    return Grouping(*[np.repeat(np.arange(len(copies)), copies)] * 2)


SHAPES = {
    "100 independent rows": lambda rng: in_groups([1] * 100),
    "5 groups of 40": lambda rng: in_groups([40] * 5),
    "10 groups of 20": lambda rng: in_groups([20] * 10),
    "60 groups of 3": lambda rng: in_groups([3] * 60),
    "20 groups of unequal size": lambda rng: in_groups(np.ceil(rng.lognormal(2, 1, 20)).astype(int)),
    "50 texts, 4 times each": lambda rng: copied([4] * 50),
    "60 texts, and 12 more 10 times each": lambda rng: copied([1] * 60 + [10] * 12),
}


class TableInMemory(Table):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def chunks(self, column):
        yield [record[column] for record in self.records]


def scored(name, metric, predicted, true):
    """A model's answers as the recorder would keep them, with their score `name`."""
    task = SimpleNamespace(
        head="sequence", metric=name, metrics=lambda: {name: metric()}, metric_inputs=lambda rows, _: [*rows.T]
    )
    rows, batch = torch.as_tensor(np.c_[predicted, true]), Batch([Example.of([Window([0], [0])])] * len(true))
    records = []
    for (found, wanted), statistics in zip(
        rows.tolist(), RowStatistics(task).of(ScoredBatch(task, batch, rows)), strict=True
    ):
        record = {
            "prediction": found,
            "wrong": found != wanted,
            "statistics": json.dumps(statistics),
            "explanation": "{}",
        }
        if isinstance(found, int):
            sides = ([], [wanted], [found]) if record["wrong"] else ([found], [], [])
            record["explanation"] = json.dumps(dict(zip(("found", "missed", "extra"), sides, strict=True)))
        records.append(record)
    whole = metric()
    whole.update(*rows.T)
    return Scored(task, {"loss": None, name: float(whole.compute())}, TableInMemory(records))


def interval_of(model, grouping):
    labels, units = label_scores(model.table, np.ones(len(model.table), bool)), grouping.units()
    tally = Tally(model.task, model.table.chunks("statistics"), units.of_row)
    return intervals_from(model.table, tally, model.scores, grouping, units, labels)[model.task.metric]


def noise(rng, grouping):
    """A standard normal number for each row. Copies have the same, and a group's are alike."""
    of_group, of_text = (rng.normal(size=each.max() + 1)[each] for each in (grouping.groups, grouping.texts))
    return SHARED**0.5 * of_group + (1 - SHARED) ** 0.5 * of_text


def classified(rng, grouping):
    """The answers of a model that is right on 75% of the texts, those of a like one with 85%, and the two classes."""
    true, hardness = (noise(rng, grouping) < stats.norm.ppf(0.4)) * 1, noise(rng, grouping)
    later = 0.8 * hardness + 0.6 * noise(rng, grouping)
    return true ^ (hardness > stats.norm.ppf(0.75)), true ^ (later > stats.norm.ppf(0.85)), true


def true_f1(right):
    return 2 * 0.4 * right / (2 * 0.4 * right + 1 - right)


def score(name, metric):
    return lambda rng, grouping: interval_of(scored(name, metric, *classified(rng, grouping)[1:]), grouping)


def pearson(rng, grouping):
    true = noise(rng, grouping)
    return interval_of(scored("pearson", Correlation, 0.8 * true + 0.6 * noise(rng, grouping), true), grouping)


def change(name, metric):
    def interval(rng, grouping):
        *answers, true = classified(rng, grouping)
        changes, _ = changes_between(*(scored(name, metric, each, true) for each in answers), grouping.units())
        return changes[name]["interval"]

    return interval


SCORES = {  # how to draw a set and get its interval, and the truth
    "Accuracy": (score("accuracy", lambda: Accuracy(2)), 0.85),
    "F1": (score("f1", lambda: F1(2)), true_f1(0.85)),
    "Pearson": (pearson, 0.8),
    "Change of accuracy": (change("accuracy", lambda: Accuracy(2)), 0.1),
    "Change of F1": (change("f1", lambda: F1(2)), true_f1(0.85) - true_f1(0.75)),
}


def coverage(shape, name, sets):
    rng, (interval, truth) = generator_for(shape, name), SCORES[name]
    return np.mean([low <= truth <= high for low, high in (interval(rng, SHAPES[shape](rng)) for _ in range(sets))])
