"""Three tasks on the rows of one file, of which two join the first."""

import random
from dataclasses import replace

from lockstep.doc import Doc, Meta
from tests.support import corpus

LABELS = ("intent", "slots", "amount")


def rows(count, gaps):
    """Some are longer than a window. With `gaps`, each label is missing on some rows, and row 0 has none."""
    rng, made = random.Random(count), []
    for i in range(count):
        row = corpus.tagging(rng, i)
        labels = {"intent": corpus.COLOURS[i % 3], "slots": " ".join(row["label"]), "amount": i / 4}
        kept = {
            key: None if gaps and i % every == 0 else labels[key] for key, every in zip(LABELS, (4, 3, 5), strict=True)
        }
        made.append({"text": " ".join(row["text"]), **kept})
    return made


def labelled_doc(name, text, label):
    if name == "slots":
        return replace(Doc.from_words(text.split()), tags=label.split(), meta=Meta(labelled=True))
    return Doc((text,), **{"labels" if name == "intent" else "values": [label]}, meta=Meta(labelled=True))


def task_file(folder, records, **keys):
    train, val = (corpus.write_rows(folder / f"{n}.jsonl", r) for n, r in (("train", records), ("val", rows(5, False))))
    tasks = {
        "intent": {"kind": "classification", "train": str(train), "val": str(val), "label": "intent", "max_length": 16},
        "slots": {"kind": "tagging", "joins": "intent", "label": "slots", "loss_weight": 2},
        "amount": {"kind": "regression", "joins": "intent", "label": "amount"},
    }
    tasks["intent"] |= keys
    return f"task={corpus.write_tasks(folder / 'joint.yaml', tasks)}"
