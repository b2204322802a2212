import pytest

from tests.support import corpus
from tests.support.contract import FOR_EVERY_CASE, case


@case(steps=len(corpus.TASKS) + 1, layouts=(*FOR_EVERY_CASE, "ZeRO 3"))
def rehearsal(lockstep, folder):
    earlier = lockstep.train(lockstep.tasks(*(name for name in corpus.TASKS if name != "pair")), "trainer.max_steps=8")
    return [lockstep.tasks("pair"), f"init_from={earlier.dir}", "keep_tasks=true"]


@case(steps=6, marks=[pytest.mark.addon("multilabel")])
def kept_tasks_and_labels_without_their_data(lockstep, folder):
    def task(name, *labels):
        rows = corpus.rows_from(lambda rng, i: corpus.classification(rng, i) | {"label": list(labels[: i % 3])})
        return corpus.write_task(folder, name, {"kind": "multilabel"} | corpus.WINDOWS, rows)

    tasks = {"tags": task("old", "red", "green"), "kept": task("kept", "cat", "dog")}
    earlier = lockstep.train(corpus.task_override(folder, tasks), "trainer.max_steps=2")
    update = corpus.task_override(folder, {"tags": task("new", "blue", "grey")})
    return [update, f"init_from={earlier.dir}", "keep_tasks=true", "protection.rehearse=false"]
