"""Run a model over a file's rows, on any number of ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Self

from pydantic import Field

from lockstep.addons.predict.answering import Encoded, encode, progress_bar
from lockstep.addons.predict.file_input import FileInput, Line
from lockstep.addons.predict.import_files import Answered, Tool
from lockstep.addons.saved_runs import saved
from lockstep.addons.saved_runs.network import running
from lockstep.addons.saved_runs.saved import SavedSettings, check_output
from lockstep.config.arguments import Arguments
from lockstep.data.prepare import FORMAT_KEYS
from lockstep.distributed.layout import Layout
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError, suggest
from lockstep.mixing.steps import map_in_workers
from lockstep.model.inference import Result
from lockstep.schema import Place
from lockstep.tasks.base import Task

TASK_KEYS = ("text", "group", "batch_size", *FORMAT_KEYS)  # for an input file


class FileSettings(SavedSettings):
    name: str | None = None
    input: str | None = None
    output: Place | None = None
    format: Tool | None = None
    typed_keys: dict[str, list[str]] = Field(default_factory=dict)  # by task: those typed, as against saved with it

    def used_keys(self) -> set[str]:
        keys = saved.DEVICE_KEYS | saved.LAUNCH_KEYS | saved.SPEED_KEYS | saved.BATCH_KEYS | saved.LOOP_KEYS
        keys |= {"tasks.*.label"} if self.format == "label_studio" else set()  # it names the control
        return keys | {"data.root", "trainer.enable_progress_bar", *(f"tasks.*.{key}" for key in TASK_KEYS)}

    def completed(self, arguments: Arguments) -> Self:
        """With `typed_keys`, and with the `name` of a model's only task."""
        name = next(iter(self.tasks)) if self.name is None and len(self.tasks) == 1 else self.name
        if name is not None and name not in self.tasks:
            raise InputError(f"name: the model has no task {name!r}. {suggest(name, self.tasks)}")
        given = {key for key, value in arguments.changes() if value is not None}
        typed = {task: [key for key, _ in spec if f"tasks.{task}.{key}" in given] for task, spec in self.tasks.items()}
        return self.model_copy(update={"name": name, "typed_keys": typed})


def root_of(location: str, settings: FileSettings) -> Path:
    """A typed path is first looked for where it was typed."""
    roots = [Path.cwd(), settings.data.root]
    return next((root for root in roots if (root / location).exists()), roots[0])


def open_input(
    location: str, tasks: Mapping[str, Task], settings: FileSettings, keep: Sequence[str | int] = ()
) -> FileInput:
    lines = FileInput(tasks, location, root_of(location, settings), settings.typed_keys, keep)
    check_output(settings.output, lines.files)
    return lines


def file_results(
    ask: Callable[..., list[dict[str, Result]]],
    tasks: Mapping[str, Task],
    lines: Iterable[Line],
    total: int | None,
    settings: FileSettings,
    layout: Layout,
    with_docs: bool,
) -> Iterator[Answered]:
    """On rank 0, each of `lines` and its results in order. The other ranks work and yield nothing.

    The ranks take whole batches in turn, so a batch holds the same inputs on any number of ranks.

    Args:
        ask: `answer`, with its network and its options.
        total: The number of lines, for a progress bar, or None for no bar.
        with_docs: Whether the lines keep their documents on the way to rank 0.
    """
    ranks, precision = Ranks(layout.rank, layout.world_size), settings.trainer.precision
    size = min(task.spec.batch_size or settings.data.batch_size for task in tasks.values())
    wants_bar = settings.trainer.enable_progress_bar and ranks.rank == 0 and total is not None
    with running(settings, layout) as (loading, timer), progress_bar(total or 0, wants_bar) as advance:
        at_once = None if loading.exact else loading.micro_batch_size
        batches, prepare = _own_batches(iter(lines), size, ranks), partial(_encode, tasks, with_docs)
        for batch, inputs in map_in_workers(prepare, batches, num_workers=loading.num_workers):
            timer.beat(f"predicting, tasks {', '.join(tasks)}")
            results = ask(inputs, batch_size=at_once, max_tokens=loading.micro_batch_tokens, precision=precision)
            everyone = list(chain(*ranks.gather(list(zip(batch, results, strict=True)))))
            timer.beat("writing predictions", slow=True)  # whatever reads the output may be slow
            yield from everyone
            advance(len(everyone))


def _own_batches(lines: Iterator[Line], size: int, ranks: Ranks) -> Iterator[list[Line]]:
    """This rank's batch of each round. In the last round it may be empty."""
    while taken := list(islice(lines, size * ranks.world_size)):
        yield taken[ranks.rank * size :][:size]


def _encode(tasks: Mapping[str, Task], with_docs: bool, lines: list[Line]) -> tuple[list[Line], list[Encoded]]:
    encoded = encode(tasks, [line.query for line in lines])
    return lines if with_docs else [line._replace(query={}) for line in lines], encoded
