"""How the process frees memory: glibc's heap, and Python's garbage collector."""

import ctypes
import gc
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
UNTRIMMED_PASSES = 4
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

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


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """For a loop over many rows. Its collections would take a third of its time to walk the libraries' objects."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
