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


@case(steps=8, layouts=(*FOR_EVERY_CASE, "2 ranks, workers"), marks=[pytest.mark.addon("distil")])
def old_rows_of_joined_streamed_and_taught_tasks(lockstep, folder):
    def tasks(age, names, **keys):
        def row(rng, i):
            return {"text": corpus.sentence(rng, name := names[i % len(names)]), "label": name, "odd": i % 2 or None}

        common = {"kind": "classification", "text": "text", "label": "label"}
        odd = {"kind": "classification", "label": "odd", "labels": [0, 1]}
        cached, stream = (corpus.write_task(folder, f"{age} {n}", common, corpus.rows_from(row)) for n in "ab")
        stream |= {"streaming": True, "shuffle_buffer": 5}
        joined = {"odd": odd | {"joins": "cached"}, "odd_stream": odd | {"joins": "stream"}}
        return corpus.task_override(folder, {"cached": cached | keys, "stream": stream} | joined)

    earlier = lockstep.train(tasks("old", corpus.COLOURS), "trainer.max_steps=2")
    update = tasks("new", ["red", "blue"], teacher=str(earlier.dir))
    return [update, f"init_from={earlier.dir}", "keep_tasks=true"]
