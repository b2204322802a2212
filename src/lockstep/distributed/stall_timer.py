"""A timer that ends a job which has stopped making progress, and says what each rank was doing."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.distributed.processes import leave, say
from lockstep.distributed.signals import SHOW_STACK
from lockstep.errors import LockstepError

SLOW_START = 20  # times the limit, for a step that compiles or has to find its place in a stream
ROLL_CALL_S = 3
LOADING = "waiting for data"


def _raise_stall(*_: Any) -> None:
    raise LockstepError("The run made no progress within timeout_s.")


class StallTimer:
    """A context in which `beat` must be called at least every `timeout_s` seconds.

    After a stall, a process on its own gets an exception. One of several ranks exits, since it may be stuck in a
    collective.
    """

    def __init__(self, timeout_s: float, rank: int, ranks: int, folder: Path | None = None) -> None:
        self.timeout_s, self.rank, self.ranks = timeout_s, rank, ranks
        self.roll = folder / ".stalled" if folder else None
        self._done = threading.Event()
        self.beat("starting", slow=True)

    def beat(self, doing: str | Callable[[], str], slow: bool = False) -> None:
        """Restart the timer. `doing` describes what follows, and `slow` allows it `SLOW_START` times as long."""
        self._state = doing, time.monotonic(), self.timeout_s * (SLOW_START if slow else 1)

    def __enter__(self) -> "StallTimer":
        if self.roll and self.rank == 0:
            shutil.rmtree(self.roll, ignore_errors=True)
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._raises = self.ranks == 1 and in_main_thread and hasattr(signal, "SIGALRM")  # Windows has none
        if self._raises:
            self._handler = signal.signal(signal.SIGALRM, _raise_stall)
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._done.set()
        if self._raises:
            signal.signal(signal.SIGALRM, self._handler)

    def _watch(self) -> None:
        while not self._done.wait(min(0.5, self.timeout_s / 4)):
            doing, since, limit = self._state
            if time.monotonic() - since > limit:
                self._report(doing if isinstance(doing, str) else doing(), limit)
                if self._raises and not self._done.is_set():
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)
                if not (self._raises and self._done.wait(ROLL_CALL_S)):
                    leave(1)

    def _report(self, doing: str, limit: float) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack = "".join(traceback.format_stack(frame, limit=12))
        say(f"Error: rank {self.rank} stalled for {limit:g} s (timeout_s), {doing}. Its stack:\n{stack}")
        if SHOW_STACK and doing.startswith(LOADING):
            for worker in multiprocessing.active_children():
                os.kill(worker.pid or 0, SHOW_STACK)
        with suppress(OSError):
            self._call_the_roll()

    def _call_the_roll(self) -> None:
        """All live ranks time out at about the same moment and leave a file. A rank without one is frozen or dead."""
        if self.roll is None:
            time.sleep(ROLL_CALL_S)  # for the other ranks and the workers to print their stacks
            return
        self.roll.mkdir(exist_ok=True)
        (self.roll / str(self.rank)).touch()
        time.sleep(ROLL_CALL_S)
        silent = [str(rank) for rank in range(self.ranks) if not (self.roll / str(rank)).exists()]
        if silent:
            say(f"Error: no word from rank {', '.join(silent)}, which is the likely cause.")
