"""Start processes, pass signals on to them, and end them all when one fails.

Lightning's launchers rerun the command line in each child, and kill a job whose ranks leave with 143
after saving. So Lockstep starts the ranks itself, and Lightning sees them as launched from outside.
"""

import errno
import logging
import math
import multiprocessing
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from lockstep.distributed import signals
from lockstep.distributed.layout import env_number, restartable
from lockstep.errors import Exit, InputError, LockstepError

GRACE_S = 3  # for the other ranks to print their side of a fault
SAVED_GRACE_S = 60  # for them to follow a rank that left after a signal
FIRST_RANK_S = 10  # for rank 0 to report an error that all ranks have
LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


def exit_code(work: Callable[[], int | None], rank: int = 0) -> int:
    """Do `work`, and turn its failure into a message: short for known causes, a traceback for bugs."""
    try:
        code = work() or 0
        sys.stdout.flush()
        return code
    except Exit as stop:
        return stop.code
    except LockstepError as error:
        _report_known(error, rank)
    except Exception as error:
        if (_is_lost_peer(error) or isinstance(error, BrokenPipeError)) and _output_is_closed():
            return 128 + signal.SIGPIPE  # quietly, as other programs do in `… | head`
        say(_describe_unexpected(error, rank))
    return 1


def _report_known(error: LockstepError, rank: int) -> None:
    if restartable() and (error.on_all_ranks or isinstance(error, InputError)):
        if env_number("LOCAL_RANK"):  # each node has its own terminal, and its first rank speaks there
            time.sleep(FIRST_RANK_S)
        say(f"Error: {error}\nA restart would fail in the same way, so torchrun is stopped on this node.")
        signals.stop_torchrun()
        return
    if rank == 0:
        say(f"Error: {error}")
        return
    if error.on_all_ranks or isinstance(error, InputError):
        time.sleep(FIRST_RANK_S)  # the launcher ends this rank first if rank 0 said the same
    if not error.on_all_ranks:
        say(f"Error on rank {rank}: {error}")


def _describe_unexpected(error: Exception, rank: int) -> str:
    if _is_lost_peer(error):
        return f"Rank {rank} lost contact with another rank, and stops."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"Error on rank {rank}: {error}. Free some space, then repeat the command."
    return f"{traceback.format_exc()}Rank {rank} failed: {type(error).__name__}: {str(error)[:300]}"


def _is_lost_peer(error: Exception) -> bool:
    return "gloo" in str(error) and any(sign in str(error) for sign in LOST_PEER)


def _output_is_closed() -> bool:
    """Whether standard output is a pipe whose reader has gone."""
    if not hasattr(select, "poll"):  # Windows
        return False
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def flush_output() -> None:
    """Flush standard output. What cannot be written is dropped, or Python would complain of it again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def say(message: str) -> None:
    """Report a fault on the terminal and in `train.log`."""
    logging.getLogger("lockstep").error(message)


def leave(code: int) -> NoReturn:
    """End at once: after a fault, an orderly shutdown would wait for ranks and workers that never answer."""
    logging.shutdown()
    flush_output()
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(code)


def _child(work: Callable[[], int | None], rank: int) -> None:
    signals.die_with_parent()
    signals.listen()
    leave(exit_code(work, rank))


def supervise(works: Sequence[Callable[[], int | None]], fork: bool, first_rank: int = 0) -> int:
    """Run each of `works` in a process of its own. Returns 0, or the first failure's exit code."""
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    children = [context.Process(target=_child, args=(work, first_rank + i)) for i, work in enumerate(works)]
    running: dict[int, BaseProcess] = {}
    sys.stdout.flush()
    with signals.forwarded(lambda: [child.pid for child in children if child.pid and child.exitcode is None]):
        try:
            for rank, child in enumerate(children, first_rank):
                child.start()
                running[rank] = child
            return _wait_for(running)
        finally:
            for child in running.values():
                child.kill()
                child.join()


def _wait_for(running: dict[int, BaseProcess]) -> int:
    """Take each rank out of `running` as it ends. After a failure, the others have only a short time to follow."""
    code, deadline = 0, math.inf
    while running and time.monotonic() < deadline:
        # A dead rank's workers may hold its sentinel open, so look at the exit codes as well.
        wait([child.sentinel for child in running.values()], timeout=0.2)
        for rank, child in list(running.items()):
            status = child.exitcode
            if status is None:
                continue
            del running[rank]
            if status < 0:
                _report_kill(rank, signal.Signals(-status))
            if status and not code:
                code = status if status > 0 else 128 - status  # as a shell reports a signal
                deadline = time.monotonic() + (SAVED_GRACE_S if status > 128 else GRACE_S)
    return code


def _report_kill(rank: int, cause: signal.Signals) -> None:
    hint = " It may have run out of memory." if cause.name == "SIGKILL" else ""
    say(f"Error: rank {rank} was killed by {cause.name}.{hint}")
