"""The HTTP interface of `lockstep serve`. It needs the `serve` extra."""

import json
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from lockstep.errors import InputError
from lockstep.predict.answering import Query, check_top_k
from lockstep.predict.batcher import Batcher, Work
from lockstep.predict.inputs import chosen_tasks, in_role, queries_of
from lockstep.predict.writers import as_json
from lockstep.schema import validated
from lockstep.tasks.base import Task


class Body(BaseModel):
    """What `POST /predict` takes: the arguments of `Predictor.predict_all`."""

    model_config = ConfigDict(extra="forbid")

    inputs: list[Any]
    tasks: list[StrictStr] | None = None
    top_k: Annotated[StrictInt, Field(gt=0)] | None = None
    role: StrictStr | None = None


class Options(NamedTuple):
    """Requests share a batch only if these are equal."""

    top_k: int | None
    role: str | None


def make_app(tasks: dict[str, Task], work: Work, max_inputs: int, max_bytes: int) -> Starlette:
    """The ASGI application.

    Args:
        tasks: The model's tasks.
        work: Answers a batch of queries.
        max_inputs: The most inputs in a request, and in a batch of requests.
        max_bytes: The largest body of a request.
    """
    batcher = Batcher(work, max_inputs)

    def read(content: bytes) -> tuple[list[Query], Options]:
        body = validated(Body, _parsed(content))
        if len(body.inputs) > max_inputs:
            raise HTTPException(413, f"There are {len(body.inputs):,} inputs, and max_inputs is {max_inputs:,}.")
        chosen = in_role(chosen_tasks(tasks, body.tasks), body.role)
        check_top_k(body.top_k, chosen.values())
        return queries_of(chosen, body.inputs, every_task=body.tasks is not None), Options(body.top_k, body.role)

    async def predict(request: Request) -> Response:
        queries, options = await run_in_threadpool(read, await _content(request, max_bytes))
        return _response(await batcher.submit(queries, options))

    async def health(_: Request) -> Response:
        described = {name: {"kind": task.spec.kind, "labels": task.labels} for name, task in tasks.items()}
        return _response({"status": "ok", "tasks": described})

    return Starlette(
        routes=[Route("/predict", predict, methods=["POST"]), Route("/health", health)],
        exception_handlers=dict.fromkeys((HTTPException, InputError, ClientDisconnect), _refusal),
    )


async def _content(request: Request, max_bytes: int) -> bytes:
    """The body. What exceeds the limit is read and dropped, or a client that is still sending would miss the answer."""
    content, size = bytearray(), 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) <= max_bytes:
            content += chunk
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
    return _response({"error": str(error)}, 422)


def _response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(as_json(content), status, headers, "application/json")
