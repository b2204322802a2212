from tests.support import corpus
from tests.support.contract import EXACT_AND_ZERO, case


@case(steps=6, layouts=EXACT_AND_ZERO)
def folds(lockstep, folder):
    tasks = {}
    for name in corpus.present("colour", "colours", "places", "amount"):
        rows = [
            row | {"customer": i // 8} for i, row in enumerate(corpus.rows(name, "train") + corpus.rows(name, "val"))
        ]
        train = corpus.write_rows(folder / f"{name}.jsonl", rows)
        tasks[name] = corpus.TASKS[name] | {"train": str(train), "slices": "customer"}
    return [corpus.task_override(folder, tasks), "folds=2"]
