"""A column that gives the label away gets a warning, and ids, free texts and strong features get none."""

import random
import re

import pytest

from lockstep.data.checks import inspect_data
from tests.support import corpus

ROWS = 300


def warned(lockstep, folder, kind, rows):
    task = {"kind": kind, "text": [name for name in rows[0] if name != "label"]}
    task = corpus.write_task(folder, "t", task, lambda *_: rows)
    verdicts = inspect_data(lockstep.job(corpus.task_override(folder, {"t": task})).data.splits)
    found = [verdict for verdict in verdicts if verdict.subject == "t: columns"]
    assert all(verdict.level == "warning" for verdict in found)
    return {re.search("'(.)'", verdict.finding)[1] for verdict in found}


def harmless(rng, number):
    """An id that counts along a file which is sorted by label, a free text, a constant, and two sparse columns."""
    sparse = {"d": rng.choice(["", "", "oslo"]), "e": "lima" if number < 3 else ""}
    return {"a": number, "b": corpus.sentence(rng), "c": "red"} | sparse


@pytest.mark.parametrize("kind", ["classification", pytest.param("multilabel", marks=pytest.mark.addon("multilabel"))])
def test_labels(lockstep, tmp_path, kind):
    rng, sound, leaky = random.Random(0), [], []
    for number in range(ROWS):
        label = 3 * number // ROWS
        strong = {"f": label if rng.random() < 0.9 else rng.randrange(3), "g": round(label + rng.gauss(0, 0.4), 3)}
        leaks = {"w": corpus.PLACES[label], "x": f"note {number}" if label == 1 and number % 2 else ""}
        leaks |= {"y": "" if label == 2 and number % 2 else "x", "z": round(label + rng.random(), 3)}
        sound.append(harmless(rng, number) | strong | {"label": corpus.COLOURS[label]})
        leaky.append(strong | leaks | {"label": corpus.COLOURS[label]})
    assert warned(lockstep, tmp_path, kind, sound) == set()
    assert warned(lockstep, tmp_path, kind, leaky) == {*"wxyz"}


def test_numbers(lockstep, tmp_path):
    rng = random.Random(0)
    values = sorted(rng.lognormvariate(3, 1) for _ in range(ROWS))
    rows = [
        harmless(rng, number) | {"f": round(value * rng.lognormvariate(0, 0.4), 2), "y": -value, "label": value}
        for number, value in enumerate(values)
    ]
    assert warned(lockstep, tmp_path, "regression", rows) == {"y"}
    rng.shuffle(rows)
    rows = [row | {"a": number, "z": round(100 * row["label"])} for number, row in enumerate(rows)]
    assert warned(lockstep, tmp_path, "regression", rows) == {"y", "z"}
