"""Join waiting requests into batches, and keep short requests from waiting for long ones.

A kind tokenises and decodes a text whole, so the work on a long one cannot be cut into short turns. Instead each
size of request has a lane with its own thread, and the system shares the processor among the lanes.
"""

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

from lockstep.addons.predict.answering import Query

# Takes queries, the options of their requests, and a function to call before each pass. Gives a result per query.
Work = Callable[[list[Query], Any, Callable[[], None]], list[Any]]

LANE_BYTES = (2_000, 20_000, 200_000)  # the largest request in each lane but the last
BATCH_BYTES = 20_000  # beyond this, a larger batch is no faster and only delays its first request


class Abandoned(Exception):
    """Nobody waits for this batch any more."""


class _Request(NamedTuple):
    queries: list[Query]
    options: Any
    size: int
    results: asyncio.Future[list[Any]]


class Batcher:
    """It never waits for a batch to fill, so a lone request starts at once.

    Args:
        work: Answers a batch. Several threads call it at once.
        max_inputs: Requests join a batch while it stays within this many inputs.
    """

    def __init__(self, work: Work, max_inputs: int) -> None:
        self._lanes = [_Lane(work, max_inputs) for _ in range(len(LANE_BYTES) + 1)]

    def submit(self, queries: list[Query], options: Any, size: int) -> asyncio.Future[list[Any]]:
        """The results of a request of `size` bytes.

        If the future is cancelled, the request is not begun. A batch that has begun stops before its next pass, once
        all its requests are cancelled.
        """
        request = _Request(queries, options, size, asyncio.get_running_loop().create_future())
        self._lanes[bisect_left(LANE_BYTES, size)].add(request)
        return request.results


class _Lane:
    """Runs one batch at a time."""

    def __init__(self, work: Work, max_inputs: int) -> None:
        self.work, self.max_inputs = work, max_inputs
        self._waiting: deque[_Request] = deque()
        self._runner: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1)

    def add(self, request: _Request) -> None:
        self._waiting = deque([*_still_wanted(self._waiting), request])  # or dropped requests would pile up in memory
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run_all())

    async def _run_all(self) -> None:
        while self._waiting:
            await self._run(self._next_batch())

    def _next_batch(self) -> list[_Request]:
        """The oldest request, and those after it that ask for the same options and still fit."""
        first = self._waiting.popleft()
        batch, left = [first], deque[_Request]()
        inputs, size = len(first.queries), first.size
        for request in self._waiting:
            fits = inputs + len(request.queries) <= self.max_inputs and size + request.size <= BATCH_BYTES
            if fits and request.options == first.options:
                batch.append(request)
                inputs += len(request.queries)
                size += request.size
            else:
                left.append(request)
        self._waiting = left
        return batch

    async def _run(self, batch: list[_Request]) -> None:
        if not (batch := _still_wanted(batch)):
            return
        try:
            answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._answer, batch)
        except Exception as error:
            if len(batch) > 1:
                for request in batch:  # so that only the request that is at fault fails
                    await self._run([request])
            elif _still_wanted(batch):
                batch[0].results.set_exception(error)
            return
        for request, results in zip(batch, answers, strict=True):
            if not request.results.cancelled():
                request.results.set_result(results)

    def _answer(self, batch: list[_Request]) -> list[list[Any]]:
        def stop_if_abandoned() -> None:
            if not _still_wanted(batch):
                raise Abandoned

        queries = [query for request in batch for query in request.queries]
        results = iter(self.work(queries, batch[0].options, stop_if_abandoned))
        return [list(islice(results, len(request.queries))) for request in batch]


def _still_wanted(requests: Iterable[_Request]) -> list[_Request]:
    return [request for request in requests if not request.results.cancelled()]
