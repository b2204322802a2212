"""Small generated files for the kinds `embedding` and `ranking`."""

import random

from tests.support import corpus
from tests.support.corpus import COLOURS, PLACES, sentence

TOPICS = [*COLOURS, *PLACES]


def pair(rng, i):
    """Every fifth row has the same passage, and some have hard negatives."""
    topic, other = TOPICS[i % 6], TOPICS[(i + 1) % 6]
    passage = "the red cat" if i % 5 == 0 else sentence(rng, topic, "near")
    return {"q": sentence(rng, topic), "p": passage, "n": [sentence(rng, other) for _ in range(i % 3)]}


def candidates(rng, i):
    query, count = sentence(rng, TOPICS[i % 6]), 2 + i % 4
    grades = [2 * (k == i % count) or int(k == 3) for k in range(count)]
    return [
        {"id": i, "q": query, "c": sentence(rng, TOPICS[(i + (not grade)) % 6]), "label": grade} for grade in grades
    ]


def choice(rng, i):
    options = {key: sentence(rng, "very" if k == i % 3 else "old") for k, key in enumerate("abc")}
    return {"q": sentence(rng), **options, "label": i % 3}


ROWS = {"search": pair, "rerank": candidates, "choose": choice}
TASKS = {
    "search": {"kind": "embedding", "text": ["q", "p", "n"], "options": {"query_prefix": "where ", "scale": 10}},
    "rerank": {"kind": "ranking", "text": ["q", "c"], "group": "id"},
    "choose": {"kind": "ranking", "text": ["q", "a", "b", "c"]},
}


def rows(name, split):
    rng = random.Random(f"{name} {split}")
    made = [ROWS[name](rng, i) for i in range(corpus.TRAIN_ROWS if split == "train" else corpus.VAL_ROWS)]
    return [row for each in made for row in (each if isinstance(each, list) else [each])]


def write(folder):
    """Returns the override that chooses these tasks."""
    tasks = {
        name: task
        | {
            split: str(corpus.write_rows(folder / f"{name}.{split}.jsonl", rows(name, split)))
            for split in ("train", "val")
        }
        for name, task in TASKS.items()
    }
    return f"task={corpus.write_tasks(folder / 'search.yaml', tasks)}"
