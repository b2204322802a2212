"""Join the requests that wait while the model is busy into one batch."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from lockstep.predict.answering import Query

Work = Callable[[list[Query], Any], list[Any]]  # queries and the options of their request to a result per query


class _Request(NamedTuple):
    queries: list[Query]
    options: Any
    results: asyncio.Future[list[Any]]


class Batcher:
    """Runs one batch at a time, in a thread. It never waits for a batch to fill, so a lone request starts at once.

    Args:
        work: Answers a batch.
        max_inputs: Requests join a batch while it stays within this many inputs.
    """

    def __init__(self, work: Work, max_inputs: int) -> None:
        self.work, self.max_inputs = work, max_inputs
        self._waiting: deque[_Request] = deque()
        self._runner: asyncio.Task[None] | None = None

    async def submit(self, queries: list[Query], options: Any) -> list[Any]:
        """The results of one request."""
        request = _Request(queries, options, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run_all())
        return await asyncio.shield(request.results)  # a request that is given up must not disturb its batch

    async def _run_all(self) -> None:
        while self._waiting:
            await self._run(self._next_batch())

    def _next_batch(self) -> list[_Request]:
        """The oldest request, and those after it that ask for the same options and still fit."""
        batch, left = [self._waiting.popleft()], deque[_Request]()
        size = len(batch[0].queries)
        for request in self._waiting:
            if request.options == batch[0].options and size + len(request.queries) <= self.max_inputs:
                batch.append(request)
                size += len(request.queries)
            else:
                left.append(request)
        self._waiting = left
        return batch

    async def _run(self, batch: list[_Request]) -> None:
        queries = [query for request in batch for query in request.queries]
        try:
            results = iter(await asyncio.to_thread(self.work, queries, batch[0].options))
        except Exception as error:
            if len(batch) == 1:
                return batch[0].results.set_exception(error)
            for request in batch:  # so that only the request that is at fault fails
                await self._run([request])
        else:
            for request in batch:
                request.results.set_result([next(results) for _ in request.queries])
