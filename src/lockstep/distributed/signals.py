"""Signals only set a flag. Ranks act on it together, between steps.

This module imports nothing heavy, so that it is listening before torch loads.
"""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

# Windows has neither SIGUSR1 nor SIGUSR2.
REQUEUE = getattr(signal, "SIGUSR1", None)
STOPS = tuple(number for number in (signal.SIGINT, REQUEUE, signal.SIGTERM) if number is not None)
SHOW_STACK = getattr(signal, "SIGURG" if "SUBMITIT_EXECUTOR" in os.environ else "SIGUSR2", None)  # submitit takes USR2
PR_SET_PDEATHSIG = 1

_received = 0
_received_at = 0.0
_deferred = False
_agent = 0  # the process id of torchrun, if it started this process


def _note(number: int, _: Any) -> None:
    global _received, _received_at
    # One Ctrl-C can arrive twice, from the terminal and from the launcher.
    again = number == _received == signal.SIGINT and time.monotonic() - _received_at > 1
    if again or not (_deferred or number == REQUEUE):
        os._exit(128 + number)
    if not _received:
        _received, _received_at = number, time.monotonic()


def listen() -> None:
    """With nothing to save yet, SIGTERM and Ctrl-C end the process. SIGUSR1 waits for a step boundary."""
    for number in STOPS:
        signal.signal(number, _note)


def received() -> int:
    """The number of the signal that asked this process to stop, or 0."""
    return _received


def forget() -> None:
    """Clear the flag, once a run has stopped."""
    global _received
    _received = 0


def raise_pending() -> None:
    """Hand a signal that no run has acted on to the caller's own handler. SIGUSR1 waits for a step boundary."""
    if (number := _received) and number != REQUEUE:
        forget()
        signal.raise_signal(number)


@contextmanager
def deferred() -> Iterator[None]:
    """In this context the stop signals only set the flag that `received` reads. A second Ctrl-C still ends the process.

    The caller's own handlers come back afterwards. Outside the main thread, Python can set no handlers.
    The flag stays set, so a signal that comes after a run's last step stops the next run, such as the next fold.
    """
    global _deferred
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, _note) for number in STOPS if in_main_thread}
    _deferred = True
    try:
        yield
    finally:
        _deferred = False
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def forwarded(targets: Callable[[], list[int]], send: int | None = None) -> Iterator[None]:
    """In this context, pass stop signals on to the process ids that `targets` returns; as `send`, if it is given."""

    def forward(number: int, _: Any) -> None:
        global _received
        _received = number  # for children that start later
        for pid in targets():
            with suppress(ProcessLookupError):
                os.kill(pid, send or number)

    before = {number: signal.signal(number, forward) for number in STOPS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def blocking_sigterm() -> Iterator[None]:
    """For `scontrol requeue`, which inherits the block. The SIGTERM that it sets off could otherwise kill it too."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def follow_torchrun() -> None:
    """If torchrun started this process, end with it. A rank that outlived it would keep the run's folder locked."""
    global _agent
    # A rank leads its own session. A process that it starts has the variable too, but another parent.
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0) == os.getpid():
        _agent = os.getppid()
        die_with_parent()


def stop_torchrun() -> None:
    """End this node's torchrun, which would otherwise restart the ranks whatever their exit code."""
    if _agent and _agent == os.getppid():
        os.kill(_agent, signal.SIGTERM)


@cache
def shield_workers() -> None:
    """Make loader workers ignore stop signals except from their parent.

    Otherwise a signal to the process group would kill them before the save. The signals are blocked during the
    fork, so that none arrives before the worker is ready.
    """
    if SHOW_STACK:
        faulthandler.register(SHOW_STACK, file=2)
    if sys.platform == "linux":
        os.register_at_fork(
            before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOPS),
            after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS),
            after_in_child=_in_worker,
        )


def _in_worker() -> None:
    die_with_parent()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's threads did not survive the fork

    def obey_parent() -> None:
        while signal.sigwaitinfo(STOPS).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_parent, daemon=True).start()
