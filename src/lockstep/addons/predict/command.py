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
from typing import Annotated

from pydantic import BeforeValidator, PositiveInt

from lockstep.addons.predict.answering import answer, check_options, encode
from lockstep.addons.predict.file_input import Line
from lockstep.addons.predict.file_results import FileSettings, file_results, open_input
from lockstep.addons.predict.import_files import Answered
from lockstep.addons.predict.inputs import check_keep, chosen_tasks, queries_of
from lockstep.addons.predict.results import result_keys
from lockstep.addons.predict.writers import FORMATS, check_format, write_output
from lockstep.addons.saved_runs import saved
from lockstep.addons.saved_runs.network import network_on_all_ranks, suited_to_the_gpu
from lockstep.addons.saved_runs.saved import check_output, data_files, saved_settings
from lockstep.addons.tables.writing import output_format
from lockstep.config.arguments import Arguments
from lockstep.distributed.launch import launch
from lockstep.distributed.layout import Layout
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.readers.columns import ALL_COLUMNS
from lockstep.schema import Column

log = logging.getLogger(__name__)

Columns = Annotated[tuple[Column, ...], BeforeValidator(lambda keys: [keys] if isinstance(keys, str | int) else keys)]


class PredictSettings(FileSettings):
    text: str | None = None
    pair: str | None = None
    top_k: PositiveInt | None = None
    min_score: float | None = None
    role: str | None = None
    keep: Columns = ()

    def used_keys(self) -> set[str]:
        if self.text is None or self.input is not None:
            return super().used_keys()
        keys = saved.DEVICE_KEYS | saved.LAUNCH_KEYS
        if self.trainer.precision in ("32-true", "64-true"):  # a typed text never runs in 16 bits
            keys.add("trainer.precision")
        return keys | {"model.packed"}


def run(arguments: Arguments) -> int:
    settings = saved_settings(arguments, PredictSettings).completed(arguments)
    check_output(settings.output, data_files(settings))
    if (settings.input is None) == (settings.text is None):
        raise InputError("Give either input=FILE or text='…'.")
    if settings.input is None and settings.keep:
        raise InputError("keep copies columns of a file, so it needs input=FILE.")
    if settings.format and settings.top_k:
        raise InputError(f"top_k: an import file for {settings.format} holds only the likeliest answer.")
    if settings.text is None and settings.pair is not None:
        raise InputError("pair goes with text='…'. For a file, name both columns with tasks.TASK.text=[a,b].")
    return launch("lockstep.addons.predict.command:predict", settings)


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
        keep = settings.keep or ([ALL_COLUMNS] if settings.format else [])
        lines = ranks.rank_zero_first(lambda: open_input(str(settings.input), tasks, settings, keep))
        tasks, ask = lines.tasks, partial(answer, network, top_k=settings.top_k, min_score=settings.min_score)
        check_options(tasks.values(), settings.top_k, settings.min_score)
        printing = settings.output is None and sys.stdout.isatty()  # which shows the progress itself
        total = None if printing else len(lines)
        results = file_results(ask, tasks, lines, total, settings, layout, with_docs=bool(settings.format))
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
