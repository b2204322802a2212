"""Small generated files, and tasks of the kinds that are there."""

import json
import random

from lockstep import registry

COLOURS = ["red", "green", "blue"]
PLACES = ["paris", "oslo", "lima"]
FILLER = ["the", "a", "cat", "dog", "walk", "see", "near", "old", "new", "very", "where", "is"]
WORDS = [*COLOURS, *PLACES, *FILLER]
TRAIN_ROWS, VAL_ROWS = 17, 23
WINDOWS = {"max_length": 7, "truncate": False}  # most rows then fill several


def words(rng, low, high):
    return [rng.choice(FILLER) + rng.choice(["", "", "s", "ing"]) for _ in range(rng.randint(low, high))]


def sentence(rng, *extra):
    parts = [*words(rng, 1, 7), *extra]
    return " ".join(rng.sample(parts, len(parts)))


def classification(rng, i):
    return {"text": sentence(rng, COLOURS[i % 3]), "label": COLOURS[i % 3]}


def pair(rng, i):
    return {"a": sentence(rng), "b": sentence(rng, COLOURS[i % 2]), "label": ["no", "yes"][i % 2]}


def multilabel(rng, i):
    labels = [colour for bit, colour in enumerate(COLOURS) if i >> bit & 1]
    return {"text": sentence(rng, *labels), "label": labels}


def regression(rng, i):
    return {"a": sentence(rng, *["very"] * (i % 5)), "b": sentence(rng), "label": 10 + 1.5 * (i % 5)}


def tagging(rng, i):
    before, after = words(rng, 0, 18), words(rng, 0, 3)
    entity, tags = (["new", rng.choice(PLACES)], ["B-LOC", "I-LOC"]) if i % 2 else ([COLOURS[i % 3]], ["B-COL"])
    return {"text": [*before, *entity, *after], "label": ["O"] * len(before) + tags + ["O"] * len(after)}


def qa(rng, i):
    before, place = " ".join(words(rng, 1, 22)) + " ", rng.choice(PLACES)
    answers = [{"text": place, "answer_start": len(before)}]
    return {"question": "where is?", "context": f"{before}{place} {sentence(rng)}", "answers": answers}


def mlm(rng, i):
    return {"text": " ".join(words(rng, 1, 25))}


ROWS = {
    "colour": classification,
    "pair": pair,
    "colours": multilabel,
    "amount": regression,
    "places": tagging,
    "where": qa,
    "cloze": mlm,
    "flow": classification,
}
TASKS = {
    "colour": {"kind": "classification", "class_weights": {"red": 3.0}},
    "pair": {"kind": "classification", "text": ["a", "b"], "loss_weight": 0.5},
    "colours": {"kind": "multilabel"},
    "amount": {"kind": "regression", "text": ["a", "b"]},
    "places": {"kind": "tagging", "max_length": 16, "class_weights": "balanced"},
    "where": {"kind": "qa", "max_length": 20},
    "cloze": {"kind": "mlm", "max_length": 16},
    "flow": {"kind": "classification", "streaming": True, "shuffle_buffer": 5},
}
ADDON_OF = {"colours": "multilabel", "where": "qa"}
TEMPLATE_TASKS = [name for name in TASKS if name not in ADDON_OF]
TASKS = {name: task for name, task in TASKS.items() if name not in ADDON_OF or ADDON_OF[name] in registry.addons()}


def present(*names):
    """These tasks, but for those whose kind is of a deleted add-on."""
    return [name for name in names if name in TASKS]


def rows(name, split):
    rng = random.Random(f"{name} {split}")
    return [ROWS[name](rng, i) for i in range(TRAIN_ROWS if split == "train" else VAL_ROWS)]


def rows_from(make_row):
    """Like `rows`, for a function of a random generator and the row's number."""

    def made(name, split):
        rng = random.Random(f"{name} {split}")
        return [make_row(rng, i) for i in range(TRAIN_ROWS if split == "train" else 11)]

    return made


def write_rows(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_tasks(path, tasks):
    path.write_text("# @package _global_\n" + json.dumps({"tasks": tasks}))
    return path


def write_task(folder, name, task, rows=rows):
    """Writes the sets that `rows(name, split)` gives, and returns `task` with their paths."""
    return task | {s: str(write_rows(folder / f"{name}.{s}.jsonl", rows(name, s))) for s in ("train", "val")}


def task_override(folder, tasks):
    return f"task={write_tasks(folder / 'tasks.yaml', tasks)}"


def write(folder):
    tasks = {}
    for name, task in TASKS.items():
        tasks[name] = write_task(folder, name, task)
        write_tasks(folder / f"{name}.yaml", {name: tasks[name]})
    write_tasks(folder / "all.yaml", tasks)
