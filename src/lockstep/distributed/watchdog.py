"""End a job that has stopped making progress, and say where each rank stood."""

import multiprocessing
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.distributed.processes import leave, say
from lockstep.distributed.signals import SHOW_STACK

SLOW_START = 20  # times the limit, for a step that compiles or has to find its place in a stream
ROLL_CALL_S = 3
LOADING = "waiting for data"


class Watchdog:
    """A context in which `beat` must be called at least every `timeout_s` seconds."""

    def __init__(self, timeout_s: float, rank: int, ranks: int, folder: Path | None = None) -> None:
        self.timeout_s, self.rank, self.ranks = timeout_s, rank, ranks
        self.roll = folder / ".stalled" if folder else None
        self._done = threading.Event()
        self.beat("starting", slow=True)

    def beat(self, doing: str, slow: bool = False) -> None:
        self._state = doing, time.monotonic(), self.timeout_s * (SLOW_START if slow else 1)

    def following(self, batches: Iterable[Any], doing: str) -> Iterator[Any]:
        """Beat at each of `batches`."""
        for batch in batches:
            self.beat(f"{doing}, task {batch.task!r}")
            yield batch

    def __enter__(self) -> "Watchdog":
        if self.roll and self.rank == 0:
            shutil.rmtree(self.roll, ignore_errors=True)
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._done.set()

    def _watch(self) -> None:
        while not self._done.wait(min(0.5, self.timeout_s / 4)):
            doing, since, limit = self._state
            if time.monotonic() - since > limit:
                self._report(doing, limit)
                leave(1)

    def _report(self, doing: str, limit: float) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack = "".join(traceback.format_stack(frame, limit=12))
        say(f"Error: rank {self.rank} stalled for {limit:g} s (timeout_s), {doing}. Its stack:\n{stack}")
        if doing.startswith(LOADING):
            for worker in multiprocessing.active_children():
                os.kill(worker.pid or 0, SHOW_STACK)
        # The ranks time out together. One that does not even get this far is frozen or gone.
        with suppress(OSError):
            if self.roll:
                self.roll.mkdir(exist_ok=True)
                (self.roll / str(self.rank)).touch()
            time.sleep(ROLL_CALL_S)
            if self.roll and (silent := [r for r in range(self.ranks) if not (self.roll / str(r)).exists()]):
                say(f"Error: no word from rank {', '.join(map(str, silent))}, which is the likely cause.")
