"""The progress bar of a prediction. It is drawn on the error stream, and only where that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


@contextmanager
def progress_bar(total: int, wanted: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each number of inputs that are done, out of `total`."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda _: None
        return
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    # A thread that refreshes the bar would hold the terminal's lock, which does not survive a worker's fork.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as bar:
        row = bar.add_task("", total=total)
        yield lambda done: bar.update(row, advance=done, refresh=True)
