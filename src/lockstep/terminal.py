"""Messages and tables in the terminal. Users' text is never read as markup or as control codes."""

import logging
import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lockstep.credentials import masked

log = logging.getLogger("lockstep")
_backlog: deque[logging.LogRecord] = deque(maxlen=100)  # for the log file, which opens after the checks

QUIET = "LOCKSTEP_QUIET"  # set in the environment, it leaves only errors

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
    ".*You have overridden the `LightningModule.backward` hook.*",  # DeepSpeed's own is meant to run
)


def plain(text: object) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(text))


class _Terminal(logging.Handler):
    """Looks up the stream at each message, so that a progress bar can keep messages above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = masked(record.getMessage()), None  # for the log file too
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
