"""Label a file, or a typed text.

  lockstep predict run_dir=R input=F [name=TASK] [output=F.csv] [top_k=3] [min_score=0.8] [keep=[id]]
                   [format=doccano|label_studio] [trainer.devices=4]
  lockstep predict run_dir=R text='Where is my parcel?' [pair='a second text'] [name=TASK]

Without `name`, every task that fits the input answers. There is one result per input, in order, and that of an
empty text says `empty` and has no prediction. `output` is CSV, TSV, Parquet or a JSON list if its name says so, and
otherwise JSON lines, as on the terminal. `top_k` adds the likeliest labels with their probabilities, and `keep` copies
columns of the input. `min_score` leaves out the entities, and the labels of a multi-label answer, that score less. With
role=passage, an embedding task takes the inputs as passages, and not as queries. `format` writes that annotation
tool's import file, with the predictions as suggestions, and with all columns unless `keep` names some.

The file needs the tasks' text columns and no labels. Name other columns with tasks.TASK.text=, and override
reader keys in the same way. For question answering, `text` is the question and `pair` the context.
"""

import logging
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt

from lockstep.addons.predict.answering import Encoded, answer, check_options, encode, progress_bar
from lockstep.addons.predict.file_input import FileInput, Line
from lockstep.addons.predict.import_files import Answered, Tool
from lockstep.addons.predict.inputs import check_keep, chosen_tasks, queries_of
from lockstep.addons.predict.results import result_keys
from lockstep.addons.predict.writers import FORMATS, check_format, write_output
from lockstep.addons.saved_runs import saved
from lockstep.addons.saved_runs.network import network_on_all_ranks, running, suited_to_the_gpu
from lockstep.addons.saved_runs.saved import SavedSettings, check_output, data_files, saved_settings
from lockstep.addons.tables.writing import output_format
from lockstep.config.arguments import Arguments
from lockstep.data.prepare import FORMAT_KEYS
from lockstep.distributed.launch import launch
from lockstep.distributed.layout import Layout
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError, suggest
from lockstep.mixing.steps import map_in_workers
from lockstep.model.inference import AnyNetwork
from lockstep.readers.columns import ALL_COLUMNS
from lockstep.schema import Column, Place
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)

TASK_KEYS = ("text", "group", "batch_size", *FORMAT_KEYS)  # for an input file

Columns = Annotated[tuple[Column, ...], BeforeValidator(lambda keys: [keys] if isinstance(keys, str | int) else keys)]


class PredictSettings(SavedSettings):
    name: str | None = None
    input: str | None = None
    text: str | None = None
    pair: str | None = None
    output: Place | None = None
    format: Tool | None = None
    top_k: PositiveInt | None = None
    min_score: float | None = None
    role: str | None = None
    keep: Columns = ()
    typed_keys: dict[str, list[str]] = Field(default_factory=dict)  # by task: those typed, as against saved with it

    def used_keys(self) -> set[str]:
        keys = saved.DEVICE_KEYS | saved.LAUNCH_KEYS
        if self.text is None or self.input is not None:
            keys |= saved.SPEED_KEYS | saved.BATCH_KEYS | saved.LOOP_KEYS | {"data.root", "trainer.enable_progress_bar"}
            keys |= {"tasks.*.label"} if self.format == "label_studio" else set()  # it names the control
            return keys | {f"tasks.*.{key}" for key in TASK_KEYS}
        if self.trainer.precision in ("32-true", "64-true"):  # a typed text never runs in 16 bits
            keys.add("trainer.precision")
        return keys | {"model.packed"}


def run(arguments: Arguments) -> int:
    settings = saved_settings(arguments, PredictSettings)
    check_output(settings.output, data_files(settings))
    name = next(iter(settings.tasks)) if settings.name is None and len(settings.tasks) == 1 else settings.name
    if name is not None and name not in settings.tasks:
        raise InputError(f"name: the model has no task {name!r}. {suggest(name, settings.tasks)}")
    if (settings.input is None) == (settings.text is None):
        raise InputError("Give either input=FILE or text='…'.")
    if settings.input is None and settings.keep:
        raise InputError("keep copies columns of a file, so it needs input=FILE.")
    if settings.format and settings.top_k:
        raise InputError(f"top_k: an import file for {settings.format} holds only the likeliest answer.")
    if settings.text is None and settings.pair is not None:
        raise InputError("pair goes with text='…'. For a file, name both columns with tasks.TASK.text=[a,b].")
    given = {key for key, value in arguments.changes() if value is not None}
    typed = {task: [key for key, _ in spec if f"tasks.{task}.{key}" in given] for task, spec in settings.tasks.items()}
    return launch(
        "lockstep.addons.predict.command:predict", settings.model_copy(update={"name": name, "typed_keys": typed})
    )


def predict(settings: PredictSettings, layout: Layout) -> None:
    """One rank's part."""
    ranks, several_tasks = Ranks(layout.rank, layout.world_size), settings.name is None
    output_format(settings.output, FORMATS[settings.format])
    settings = suited_to_the_gpu(settings, layout) if settings.text is None else settings.in_full_precision()
    network = network_on_all_ranks(settings, layout)
    tasks = chosen_tasks(network.tasks, settings.name or sorted(settings.tasks), settings.role)
    if not settings.format:
        check_keep(settings.keep, ["line", *result_keys(tasks[settings.name])] if settings.name else ["line", "tasks"])
    if settings.text is None:
        lines = ranks.rank_zero_first(lambda: _file_input(tasks, settings))
        tasks, results = lines.tasks, _file_results(network, lines, settings, layout)
        results = results if settings.format else _with_line_numbers(results)
    else:
        typed = settings.text if settings.pair is None else (settings.text, settings.pair)
        queries = queries_of(tasks, [typed], every_task=not several_tasks)
        check_options([tasks[name] for name in queries[0]], settings.top_k, settings.min_score)
        (by_task,) = answer(network, encode(tasks, queries), settings.top_k, settings.min_score)
        tasks, results = {name: tasks[name] for name in by_task}, iter([(Line(1, {}, queries[0]), by_task)])
    check_format(settings.format, settings.output, tasks)
    if ranks.rank == 0:
        write_output(results, settings.output, tasks, settings.format, several_tasks)
    else:
        deque(results, maxlen=0)  # does this rank's share of the work
    if settings.output:
        log.info(f"The predictions are in {settings.output}")


def _file_input(tasks: dict[str, Task], settings: PredictSettings) -> FileInput:
    roots = [Path.cwd(), settings.data.root]  # a typed path is first looked for where it was typed
    root = next((root for root in roots if (root / str(settings.input)).exists()), roots[0])
    keep = settings.keep or ([ALL_COLUMNS] if settings.format else [])
    lines = FileInput(tasks, str(settings.input), root, settings.typed_keys, keep)
    check_output(settings.output, lines.files)
    check_options(lines.tasks.values(), settings.top_k, settings.min_score)
    return lines


def _file_results(
    network: AnyNetwork, lines: FileInput, settings: PredictSettings, layout: Layout
) -> Iterator[Answered]:
    """On rank 0, every input and its results in order. The other ranks work and yield nothing.

    The ranks take whole batches in turn, so a batch holds the same inputs on any number of ranks.
    """
    ranks, precision = Ranks(layout.rank, layout.world_size), settings.trainer.precision
    size = min(task.spec.batch_size or settings.data.batch_size for task in lines.tasks.values())
    # Results that are printed to the terminal show the progress themselves.
    printing = settings.output is None and sys.stdout.isatty()
    wants_bar = settings.trainer.enable_progress_bar and ranks.rank == 0 and not printing
    with running(settings, layout) as (loading, timer), progress_bar(len(lines), wants_bar) as advance:
        limits = (None if loading.exact else loading.micro_batch_size, loading.micro_batch_tokens)
        batches = _own_batches(iter(lines), size, ranks)
        prepare = partial(_encode, lines.tasks, bool(settings.format))
        for batch, inputs in map_in_workers(prepare, batches, num_workers=loading.num_workers):
            timer.beat(f"predicting, tasks {', '.join(lines.tasks)}")
            results = answer(network, inputs, settings.top_k, settings.min_score, *limits, precision)
            everyone = list(chain(*ranks.gather(list(zip(batch, results, strict=True)))))
            timer.beat("writing predictions", slow=True)  # whatever reads the output may be slow
            yield from everyone
            advance(len(everyone))


def _with_line_numbers(results: Iterator[Answered]) -> Iterator[Answered]:
    """Pass `results` on with a cell `line`, and then say how many of them are flagged as empty."""
    total = empty = first_line = 0
    for line, by_task in results:
        total += 1
        if any("empty" in result for result in by_task.values()):
            empty += 1
            first_line = first_line or line.number
        yield line._replace(kept={"line": line.number} | line.kept), by_task
    if empty:
        log.warning(
            f"no text in {empty:,} of {total:,} rows, first on line {first_line}. "
            "They are flagged as `empty`, and have no prediction."
        )


def _own_batches(lines: Iterator[Line], size: int, ranks: Ranks) -> Iterator[list[Line]]:
    """This rank's batch of each round. In the last round it may be empty."""
    while taken := list(islice(lines, size * ranks.world_size)):
        yield taken[ranks.rank * size :][:size]


def _encode(tasks: dict[str, Task], with_docs: bool, lines: list[Line]) -> tuple[list[Line], list[Encoded]]:
    """The lines go on to rank 0, which needs their documents only for an import file."""
    encoded = encode(tasks, [line.query for line in lines])
    return lines if with_docs else [line._replace(query={}) for line in lines], encoded
