"""Messages and tables in the terminal. Users' text is never read as markup or as control codes."""

import logging
import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from lockstep.tasks.base import Task

log = logging.getLogger("lockstep")
_backlog: deque[logging.LogRecord] = deque(maxlen=100)  # for the log file, which opens after the checks

QUIET = "LOCKSTEP_QUIET"  # set in the environment, it leaves only errors
TUNED = "_tuned"  # ends the name of a split whose scores use thresholds that were tuned on its own rows
UNSEEN = "_unseen"  # ends the name of a split without the rows that it shares with training
WORST_SLICES = 5  # of each column

# Advice that does not apply here, or that is addressed to the libraries' own authors.
_NOISE = (
    ".*does not have many workers.*",
    ".*`isinstance\\(treespec, LeafSpec\\)` is deprecated.*",
    ".*The ``compute`` method of metric .* was called before the ``update``.*",
    ".*This DataLoader will create \\d+ worker processes.*",
    ".*The `srun` command is available on your system but is not used.*",
    ".*Experiment logs directory .* exists and is not empty.*",
    ".*GPU available but not used.*",
    ".*is smaller than the logging interval.*",
    ".*SWA is currently only supported every epoch.*",  # it replaces the scheduler, as it should
    ".*`lr_scheduler.step\\(\\)` before `optimizer.step\\(\\)`.*",  # after a step that fp16 skipped, or under ZeRO
    ".*Checkpoint directory .* exists and is not empty.*",
    ".*`gradient_checkpointing_enable` is deprecated.*",  # its successor is newer than the oldest release we take
    ".*`torch.distributed.\\w+` is deprecated.*",
)


def plain(text: object) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(text))


class _Terminal(logging.Handler):
    """Looks up the stream at each message, so that a progress bar can keep messages above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        _backlog.append(record)
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        stream.write(f"{prefix}{plain(record.getMessage())}\n")
        stream.flush()


def set_up_messages(rank: int) -> None:
    """Rank 0 speaks for the job, and the others report only their own faults."""
    log.handlers, log.propagate = [_Terminal()], False
    log.setLevel(logging.ERROR if rank or os.environ.get(QUIET) else logging.INFO)
    logging.raiseExceptions = False  # a log that cannot be written must not hide the reason
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


@contextmanager
def silenced() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def silenced_libraries() -> Iterator[None]:
    """No log and no warning, for a call in which a library gives advice to its own users."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def quiet_libraries() -> None:
    """Call it after the libraries have loaded, since they set their own levels as they do."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # DeepSpeed loads later, also to save a transformers model, and then resets its level but not a filter.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Copy messages to a file, from the ones before it on. After a failure it stays open for the reason."""
    for earlier in log.handlers[1:]:
        log.removeHandler(earlier)
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for record in _backlog if log.isEnabledFor(logging.INFO) else ():
        handler.handle(record)
    log.addHandler(handler)
    yield
    log.removeHandler(handler)
    handler.close()
    _backlog.clear()


def show_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(Text(column), justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    console = Console(width=240, color_system=None, force_jupyter=False)
    with console.capture() as drawn:
        console.print(table)
    log.info("\n".join(["", title, *(line.rstrip() for line in drawn.get().splitlines()), ""]))


def figure(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}" if abs(value) < 1e4 else f"{value:.4g}"


def as_range(bounds: Sequence[float] | None) -> str:
    """An interval, to fewer places than its score."""
    if not bounds:
        return ""
    return " to ".join(f"{each:.3f}" if 0.01 <= abs(each) < 1e3 or not each else f"{each:.3g}" for each in bounds)


def scored_splits(metrics: Mapping[str, Any]) -> list[str]:
    """The keys of `metrics.json` that hold the scores of sets."""
    splits = {split + ending for split in ("train", "val", "test") for ending in ("", TUNED, UNSEEN)}
    return [key for key in metrics if key in splits]


def score_table(metrics: Mapping[str, Any], tasks: Iterable["Task"]) -> tuple[list[str], list[list[str]]]:
    """Columns and rows, from what `metrics.json` holds. The last column has the interval of each task's main score."""
    sets = [(name, split, values) for split in scored_splits(metrics) for name, values in metrics[split].items()]
    keys = list(dict.fromkeys(key for *_, values in sets for key in values))
    main_scores, rows = {task.name: task.metric for task in tasks}, []
    for name, split, values in sets:
        main = main_scores.get(name.partition("/")[0])
        bounds = metrics.get("intervals", {}).get(split, {}).get(name, {}).get(main)
        figures = [figure(values[key]) if key in values else "" for key in keys]
        rows.append([name, split, *figures, f"{main} {as_range(bounds)}" if bounds else ""])
    return ["task", "split", *keys, "95% interval"], rows


def score_notes(metrics: Mapping[str, Any], tasks: Iterable["Task"] = ()) -> list[str]:
    """What a reader of `score_table` must know: which scores flatter the model, and what the `tasks` add."""
    notes = [
        f"{split} uses the saved thresholds, which were tuned on these same rows, so it is optimistic. "
        f"{split.removesuffix(TUNED)} does not use them."
        for split in scored_splits(metrics)
        if split.endswith(TUNED)
    ]
    for split in ("val", "test"):
        for name, unseen in metrics.get(split + UNSEEN, {}).items():
            rows = metrics[split][name]["examples"]
            shared = f"{rows - unseen['examples']:,} of its {rows:,} {split} rows"
            notes.append(f"{name} shares {shared} with the training data. {split}{UNSEEN} leaves them out.")
    return notes + [note for task in tasks if (note := task.note_on_scores())]


def show_scores(metrics: Mapping[str, Any], tasks: Collection["Task"]) -> None:
    columns, rows = score_table(metrics, tasks)
    if rows:
        title = f"Scores of the saved model (step {metrics['step']})"
        if "folds" in metrics:
            title = f"Scores over {metrics['folds']} folds, each row by the model that did not train on it"
        show_table(title, columns, rows, text_columns=2)
        for note in score_notes(metrics, tasks):
            log.info(note)


def show_slices(metrics: Mapping[str, Any], tasks: Mapping[str, "Task"]) -> None:
    """The slices with the worst main score. The report and `metrics.json` have them all."""
    rows = []
    for split, sets in metrics["slices"].items():
        for name, columns in sets.items():
            task = tasks[name.partition("/")[0]]
            for column, slices in columns.items():
                for value, scores in worst_first(slices, task)[:WORST_SLICES]:
                    score = f"{task.metric} {figure(scores.get(task.metric))}"
                    rows.append([name, split, column, value[:40], figure(scores["examples"]), score])
    if rows:
        show_table("The weakest slices", ["task", "split", "column", "value", "examples", "score"], rows, 4)


def worst_first(slices: Mapping[str, dict[str, Any]], task: "Task") -> list[tuple[str, dict[str, Any]]]:
    """Slices and their scores, by the task's main score. Those where it is undefined come last."""
    defined = [item for item in slices.items() if item[1].get(task.metric) is not None]
    defined.sort(key=lambda item: item[1][task.metric], reverse=not task.higher_is_better)
    return defined + [item for item in slices.items() if item[1].get(task.metric) is None]
