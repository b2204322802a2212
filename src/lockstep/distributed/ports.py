"""Choose the port at which the ranks meet, so that no two jobs on a node have the same one."""

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lockstep.distributed.layout import env_number
from lockstep.errors import LockstepError

POLL_S = 0.1


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free port that the system gives to nobody else during this context. torch can still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


@contextmanager
def published_port(rank: int, folders: Sequence[Path], timeout_s: float) -> Iterator[int]:
    """The port of this SLURM job step. Rank 0 reserves one, and names an empty file after it for the others to find.

    Args:
        rank: This process's rank. All ranks must meet before they leave the context, which deletes the files.
        folders: Each gets such a file. One of them must be writable and shared by the nodes.
        timeout_s: How long the other ranks look for it.
    """
    job, restarts = f".lockstep-job-{env_number('SLURM_JOB_ID')}", env_number("SLURM_RESTART_COUNT")
    prefix = f"{job}-try-{restarts}-step-{env_number('SLURM_STEP_ID', 'SLURM_STEPID')}-port-"
    earlier_tries = [f"{job}-try-{earlier}-" for earlier in range(restarts)]
    if rank != 0:
        yield _wait_for_port(prefix, folders, timeout_s)
        return
    with reserved_port() as port, ExitStack() as files:
        written = False
        for folder in folders:
            with suppress(OSError):
                for start in (prefix, *earlier_tries):
                    for left_by_a_kill in folder.glob(f"{start}*"):
                        left_by_a_kill.unlink()
                file = folder / f"{prefix}{port}"
                file.touch()
                files.callback(file.unlink, missing_ok=True)
                written = True
        if not written:
            raise LockstepError(f"Cannot write to {_listed(folders)} to tell the ranks their port. Set MASTER_PORT.")
        yield port


def _wait_for_port(prefix: str, folders: Sequence[Path], timeout_s: float) -> int:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        for folder in folders:
            for file in folder.glob(f"{prefix}*"):
                return int(file.name.removeprefix(prefix))
        time.sleep(POLL_S)
    raise LockstepError(f"Rank 0 named no port in {_listed(folders)}. If the nodes share none, set MASTER_PORT.")


def _listed(folders: Sequence[Path]) -> str:
    return " or ".join(map(str, folders))
