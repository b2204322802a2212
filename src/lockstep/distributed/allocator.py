"""How the process frees memory, in glibc's heap and Python's collector, and what it says when a GPU has none left."""

from __future__ import annotations

import atexit
import ctypes
import gc
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from lockstep.errors import LockstepError, OutOfMemory

if TYPE_CHECKING:
    from lockstep.tasks.batch import Batch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
UNTRIMMED_PASSES = 4
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_loops = 0  # how many are `collecting_only_new_objects`, one inside the other

Item = TypeVar("Item")


def reuse_freed_memory() -> None:
    """By default glibc hands each large tensor back to the system, and the next step faults it in again."""
    if _GLIBC:
        _GLIBC.mallopt(M_MMAP_MAX, 0)
        _GLIBC.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def trim_heap() -> None:
    """Hand free memory back to the system. Large tensors of changing sizes leave gaps in the heap, which add up."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def trimming_heap(passes: Iterable[Item]) -> Iterator[Item]:
    """Yield the passes of one step. After the first few, as in a long document, trim the heap before each."""
    for number, item in enumerate(passes):
        if number >= UNTRIMMED_PASSES:
            trim_heap()
        yield item


@contextmanager
def importing_libraries() -> Iterator[None]:
    """For a command's imports. What they build lasts as long as the process, so no collection needs to walk it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    """Triton's bindings list frozen objects as leaks. Without Triton, the exit is spared the slow collection."""
    if "triton" in sys.modules:
        gc.unfreeze()


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """For a loop over many rows. Its collections would take a third of its time to walk the libraries' objects."""
    global _loops
    gc.freeze()
    _loops += 1
    try:
        yield
    finally:
        _loops -= 1
        if not _loops:
            gc.unfreeze()


@contextmanager
def explaining_out_of_memory(batches: Iterable[Batch] = (), max_tokens: int | None = None) -> Iterator[None]:
    """For the passes over `batches`, which have `max_tokens` each at most. Or for other work, with no arguments."""
    try:
        yield
    except RuntimeError as error:
        # torch's allocator, CUDA, Triton and cuBLAS each raise another class.
        if isinstance(error, LockstepError) or not re.search("out of memory|_STATUS_ALLOC_FAILED", str(error)):
            raise
        raise _shortage(list(batches), max_tokens) from None


def _shortage(batches: list[Batch], max_tokens: int | None) -> OutOfMemory:
    if not batches:
        return OutOfMemory(
            "The GPU ran out of memory outside the encoder's passes, so a smaller batch will not help. See whether "
            "another program uses it. In training, model.freeze and strategy=deepspeed leave less on each GPU."
        )
    tokens = min(max(len(batch.ids) for batch in batches), max_tokens or sys.maxsize)
    longest = max(int(batch.lengths.max()) for batch in batches)
    if tokens <= longest:  # the budget cannot part a window
        return OutOfMemory(
            f"The GPU ran out of memory on one text of {longest:,} tokens. See whether another program uses it, or "
            f"train with model.gradient_checkpointing=true or data.max_length={longest // 2}."
        )
    error = OutOfMemory(
        f"The GPU ran out of memory on {tokens:,} tokens at once. data.micro_batch_tokens is {max_tokens or 'null'}: "
        f"lower it to {2 ** ((tokens // 2).bit_length() - 1)}."
    )
    error.inputs = max(batch.size for batch in batches)
    return error
