"""Choose the rows of a file that are most worth labelling.

  lockstep select input=F output=F.csv rows=200 random=true       a fair sample, to score models on
  lockstep select input=F output=F.csv rows=300 exclude=[F,F]     rows that cover the data
  lockstep select input=F output=F.csv rows=150 run_dir=R         rows that this model needs, with its predictions
                  [text=[subject,body]] [format=doccano|label_studio] [name=TASK] [model=minilm] [pool=50000] [seed=0]

It writes the rows with all their columns, in a random order. It never picks an empty text, a copy, a text in a file
of `exclude`, or one that the model has been trained or scored on. Of a larger file it looks at a random `pool` of
texts. `text` names the columns to read. Other reader keys are the task's, as in tasks.TASK.encoding=, and without a
model the task is called `input`.
"""

import logging
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from lockstep.addons.predict.answering import answer, progress_bar
from lockstep.addons.predict.file_input import FileInput
from lockstep.addons.predict.file_results import FileSettings, file_results, open_input
from lockstep.addons.predict.import_files import Answered
from lockstep.addons.predict.writers import check_format, write_output
from lockstep.addons.saved_runs.folders import find_model_or_export, is_onnx
from lockstep.addons.saved_runs.network import saved_network
from lockstep.addons.saved_runs.recorded import recorded_settings
from lockstep.addons.saved_runs.saved import refuse_unused_keys, saved_settings
from lockstep.addons.select.method import TOP_K, can_select_for, chosen_rows, direction, expected_errors
from lockstep.addons.select.pool import draw_pool, known_hashes
from lockstep.addons.select.untrained import Unlabelled, untrained_network
from lockstep.config.arguments import Arguments, key_of, parse, quoted
from lockstep.config.checking import settings_from
from lockstep.distributed.launch import launch
from lockstep.distributed.layout import Layout
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.files import Spool
from lockstep.model.inference import AnyNetwork, Result
from lockstep.readers.columns import ALL_COLUMNS
from lockstep.registry import import_path
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)

MOST_ROWS = 10_000
POOL = 50_000


class SelectSettings(FileSettings):
    input: str
    rows: int = Field(gt=0, le=MOST_ROWS)
    random: bool = False
    exclude: Annotated[tuple[str, ...], BeforeValidator(lambda each: [each] if isinstance(each, str) else each)] = ()
    pool: int | None = None

    def used_keys(self) -> set[str]:
        keys = super().used_keys() - {"speed", "model.packed", "model.attention", "model.kernels"}
        return keys | {"seed", *(["data.cache_dir"] if self.run_dir else ["model", "model.encoder", "data.max_length"])}


def run(arguments: Arguments) -> int:
    return launch(f"{__name__}:select_rows", select_settings(arguments))


def select_settings(arguments: Arguments) -> SelectSettings:
    if arguments.value("input") is None or arguments.value("rows") is None:
        raise InputError("Give the file to choose from and the number of rows, as in input=pile.csv rows=300.")
    names = ["input"]
    if run_dir := arguments.value("run_dir"):
        if is_onnx(folder := find_model_or_export(run_dir)):
            raise InputError("run_dir: an ONNX export has no record of the texts that it has seen. Give its run.")
        names = [name for name in recorded_settings(folder)["tasks"] if arguments.value("name") in (None, name)]
    # In float64, the layout changes only digits that `method` rounds away.
    words = ["trainer.precision=64-true", *(word for word in arguments.words if key_of(word) != "text")]
    if (text := arguments.value("text")) is not None:
        is_parsed = not isinstance(text, str) or text.startswith("[") or text.isdecimal()
        words += parse([f"tasks.{name}.text={text if is_parsed else quoted(text)}" for name in names], "select").words
    arguments = replace(arguments, words=tuple(words))
    if run_dir:
        settings = saved_settings(arguments, SelectSettings)
    else:
        task = {"kind": import_path(Unlabelled), "train": arguments.value("input")}
        settings = settings_from(arguments, SelectSettings, {"tasks": {"input": task}})
        refuse_unused_keys(arguments, settings)
    if settings.output and settings.output.is_file():
        raise InputError(f"output: {settings.output} exists, and may hold labels. Choose another name, or delete it.")
    if settings.pool is not None and (settings.random or settings.pool < settings.rows):
        raise InputError("pool is how many texts to choose from. It is at least `rows`, and is not for random=true.")
    return settings.completed(arguments)


def select_rows(settings: SelectSettings, layout: Layout) -> None:
    """One rank's part of the command."""
    with redirect_stdout(sys.stdout if settings.output else sys.stderr):  # messages stay apart from printed rows
        rows, tasks = selected(settings, layout)
    if layout.rank == 0:
        write_output(rows, settings.output, tasks, settings.format, len(tasks) > 1)
    if settings.output:
        log.info(f"The {len(rows):,} rows to label are in {settings.output}")
    if settings.output and settings.random:
        log.info(f"To keep them for scoring, give later selections exclude={settings.output}")


def selected(settings: SelectSettings, layout: Layout) -> tuple[list[Answered], dict[str, Task]]:
    """The chosen rows with their results, which only rank 0 gets, and the tasks that have read them."""
    ranks = Ranks(layout.rank, layout.world_size)
    network = ranks.rank_zero_first(partial(saved_network if settings.run_dir else untrained_network, settings, layout))
    lines = ranks.on_every_rank(lambda: open_input(settings.input, _tasks(network, settings), settings, [ALL_COLUMNS]))
    check_format(settings.format, settings.output, lines.tasks)
    if not settings.run_dir:  # it tells which of many columns make a row a copy
        lines.tasks["input"].survey = lines.survey
    pool = ranks.on_rank_zero(lambda: _pool(lines, settings))
    place = {row: at for at, row in enumerate(pool)}

    ask = partial(answer, network, top_k=TOP_K, with_vectors=True)
    in_pool = (line for row, line in enumerate(lines) if row in place)
    found = file_results(ask, lines.tasks, in_pool, len(pool), settings, layout, with_docs=True)
    order, vectors, errors = np.argsort(np.argsort(pool)), [], []  # from the pool's order to the file's
    with Spool[Answered]() as spool:
        for _, results in spool.recording(found):
            vectors.append(direction(each["vector"] for each in results.values() if "vector" in each))
            errors.append(sum(map(expected_errors, results.values())))
        if layout.rank:
            return [], lines.tasks
        if len(pool) > settings.rows:
            log.info("Clustering them.")
        chosen = order[chosen_rows(np.stack(vectors)[order], np.array(errors)[order], settings.rows, settings.seed)]
        wanted = set(chosen.tolist())
        by_place = {at: row for at, row in enumerate(spool) if at in wanted}
    rows = (by_place[at] for at in chosen)
    return [(line, _suggestions(results) if settings.run_dir else {}) for line, results in rows], lines.tasks


def _tasks(network: AnyNetwork, settings: SelectSettings) -> dict[str, Task]:
    asked = {name: network.tasks[name] for name in ([settings.name] if settings.name else sorted(settings.tasks))}
    if tasks := {name: task for name, task in asked.items() if can_select_for(task)}:
        return tasks
    kinds = ", ".join(f"{name} is {task.spec.kind}" for name, task in asked.items())
    raise InputError(f"select needs a task of classes, numbers, tags or spans, and {kinds}. Leave out run_dir.")


def _pool(lines: FileInput, settings: SelectSettings) -> list[int]:
    known = known_hashes(lines.tasks, settings, settings.exclude)
    size = settings.rows if settings.random else settings.pool or POOL
    log.info(f"Reading {len(lines):,} rows.")
    with progress_bar(len(lines), settings.trainer.enable_progress_bar) as advance:
        pool, left_out = draw_pool(lines, known, size, settings.seed, advance)
    if left_out or settings.exclude:
        log.info(f"Leaving out {left_out:,} rows whose texts are excluded{' or seen' if settings.run_dir else ''}.")
    if not pool:
        raise InputError(f"input: {settings.input} has no new text to label.")
    if len(pool) < settings.rows:
        log.warning(f"rows is {settings.rows:,}, and the file has only {len(pool):,} distinct new texts.")
    elif not settings.random:
        more = " of them, drawn at random. pool= raises that" if len(pool) == size else " distinct texts"
        log.info(f"Choosing from {len(pool):,}{more}.")
    return pool


def _suggestions(results: dict[str, Result]) -> dict[str, Result]:
    """As `predict` gives them, but a model that would abstain still suggests its likeliest label."""
    shown = {}
    for name, result in results.items():
        shown[name] = {key: value for key, value in result.items() if key not in ("vector", "scores", "abstained")}
        if result.get("abstained") and result["scores"]:
            shown[name]["prediction"] = next(iter(result["scores"]))
    return shown
