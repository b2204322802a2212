"""The HTTP interface of `lockstep serve`. It needs the `serve` extra."""

import asyncio
import json
import logging
import traceback
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, StrictStr
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from lockstep.addons.predict.answering import Query, answer, check_options, encode
from lockstep.addons.predict.inputs import chosen_tasks, queries_of
from lockstep.addons.serve.batcher import Batcher, Work
from lockstep.addons.serve.connections import ClientTimer
from lockstep.addons.serve.monitoring import Monitor
from lockstep.addons.tables.writing import as_json
from lockstep.errors import InputError, OutOfMemory
from lockstep.model.inference import AnyNetwork
from lockstep.schema import validated
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it. It is only logged and counted, as nobody is there to read it.
REFUSALS = (HTTPException, InputError, ClientDisconnect)


class Body(BaseModel):
    """What `POST /predict` takes: the arguments of `Predictor.predict_all`."""

    model_config = ConfigDict(extra="forbid")

    inputs: list[Any]
    tasks: list[StrictStr] | None = None
    top_k: Annotated[StrictInt, Field(gt=0)] | None = None
    min_score: StrictFloat | None = None
    role: StrictStr | None = None


class Options(NamedTuple):
    """Requests share a batch only if these are equal."""

    top_k: int | None
    min_score: float | None
    role: str | None


def answering(network: AnyNetwork, batch_size: int | None, max_tokens: int | None, precision: str) -> Work:
    """The work of a server for `network`. The other arguments are those of `answer`."""

    def work(queries: list[Query], options: Options, before_pass: Callable[[], None]) -> list[Any]:
        inputs = encode(chosen_tasks(network.tasks, None, options.role), queries)
        return answer(network, inputs, options.top_k, options.min_score, batch_size, max_tokens, precision, before_pass)

    return work


def device_fault(device: torch.device) -> str | None:
    """After an error such as an illegal memory access, every CUDA call fails until the process ends."""
    try:
        if device.type == "cuda":
            torch.cuda.current_stream(device).query()  # it does not wait for the work under way
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


class App:
    """The ASGI application, for a `connections.Server`.

    `max_inputs` bounds a request, and also a batch of them. `fault` says why the server can answer no more, if so.
    """

    def __init__(
        self,
        tasks: dict[str, Task],
        work: Work,
        max_inputs: int,
        max_bytes: int,
        request_log: bool = True,
        fault: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.tasks, self.work, self.max_inputs, self.max_bytes = tasks, work, max_inputs, max_bytes
        self.fault = fault
        self.batcher = Batcher(self._counted_work, max_inputs)
        routes = [
            Route("/predict", self.predict, methods=["POST"]),
            Route("/health", self.health),
            Route("/metrics", self.show_metrics),
        ]
        router = Starlette(routes=routes, exception_handlers=dict.fromkeys(REFUSALS, _refusal))
        self.monitor = Monitor(router, [route.path for route in routes], request_log)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ClientTimer.of(scope).restart()  # a connection may serve many requests
        await self.monitor(scope, receive, send)

    async def predict(self, request: Request) -> Response:
        content = await _content(request, self.max_bytes)
        try:
            with ClientTimer.of(request.scope).paused():
                return await _unless_client_leaves(request, asyncio.create_task(self._answer(request, content)))
        except REFUSALS:
            raise
        except OutOfMemory as error:
            log.error(f"A request failed: {error}")
            raise HTTPException(500, str(error)) from None
        except Exception as error:
            # An exception's message may quote the input, so only the client gets it.
            stack = "".join(traceback.format_tb(error.__traceback__))
            log.error(f"A request failed with {type(error).__name__}:\n{stack.rstrip()}")
            raise HTTPException(500, f"{type(error).__name__}: {error!s:.300}") from None

    async def health(self, _: Request) -> Response:
        if fault := self.fault():
            return _response({"status": "failed", "error": f"The GPU has failed ({fault}). Restart the server."}, 503)
        described = {name: {"kind": task.spec.kind, "labels": task.labels} for name, task in self.tasks.items()}
        return _response({"status": "ok", "tasks": described})

    async def show_metrics(self, request: Request) -> Response:
        encoder, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encoder(self.monitor.registry), media_type=media_type)

    async def _answer(self, request: Request, content: bytes) -> Response:
        queries, options = await asyncio.to_thread(self._read, content)
        request.state.inputs = len(queries)
        results = await self.batcher.submit(queries, options, len(content))
        self.monitor.count_results(results)
        return await asyncio.to_thread(_response, results)

    def _read(self, content: bytes) -> tuple[list[Query], Options]:
        body = validated(Body, _parsed(content))
        if len(body.inputs) > self.max_inputs:
            raise HTTPException(413, f"There are {len(body.inputs):,} inputs, and max_inputs is {self.max_inputs:,}.")
        chosen = chosen_tasks(self.tasks, body.tasks, body.role)
        check_options(chosen.values(), body.top_k, body.min_score)
        options = Options(body.top_k, body.min_score, body.role)
        return queries_of(chosen, body.inputs, every_task=body.tasks is not None), options

    def _counted_work(self, queries: list[Query], options: Options, before_pass: Callable[[], None]) -> list[Any]:
        self.monitor.batch_inputs.observe(len(queries))
        return self.work(queries, options, before_pass)


async def _unless_client_leaves(request: Request, response: asyncio.Task[Response]) -> Response:
    """Wait for `response`, or cancel it if the connection closes first. The body must have been read."""
    leaving = asyncio.ensure_future(request.receive())  # after the body, the only message left is a disconnect
    try:
        await asyncio.wait([response, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not response.done():
            raise ClientDisconnect
        return response.result()
    finally:
        leaving.cancel()
        response.cancel()


async def _content(request: Request, max_bytes: int) -> bytes:
    """The body. What exceeds the limit is read and dropped, or a client that is still sending would miss the answer."""
    content, size = bytearray(), 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) <= max_bytes:
            content += chunk
    request.state.bytes = size
    if size > max_bytes:
        raise HTTPException(413, f"The body has {size:,} bytes, and max_bytes is {max_bytes:,}.")
    return bytes(content)


def _parsed(content: bytes) -> dict[str, Any]:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise InputError('The body must be an object, such as {"inputs": ["a text"]}.')
    return body


def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _response({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    return _response({"error": str(error)}, 422)


def _response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(as_json(content), status, headers, "application/json")
