"""One pool of loader workers for all tasks."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from lockstep.errors import LockstepError

T = TypeVar("T")


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, argument: Any) -> Any:
        try:
            return self.function(argument)
        except LockstepError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _unchanged(item: Any) -> Any:
    return item


def map_in_workers(function: Callable[[Any], T], arguments: Iterable[Any], **options: Any) -> Iterator[T]:
    """Yield `function(argument)` for each argument, in order.

    `arguments` is read in this process and `function` runs in the workers. `options` go to the `DataLoader`.
    """
    if options.get("num_workers") and sys.platform == "linux":
        options.setdefault("multiprocessing_context", "fork")  # also inside a rank that was spawned
    loader = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=arguments,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # or the loader would draw from the global generator
        **options,
    )
    for result in loader:
        if isinstance(result, LockstepError):
            raise result
        yield result
