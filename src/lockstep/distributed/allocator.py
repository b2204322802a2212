"""By default glibc hands each large tensor back to the system, and the next step faults it in again."""

import ctypes
import platform
from collections.abc import Iterable, Iterator
from typing import TypeVar

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
UNTRIMMED_PASSES = 4
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

Item = TypeVar("Item")


def reuse_freed_memory() -> None:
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
