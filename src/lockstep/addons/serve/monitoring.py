"""The server's request log and its Prometheus metrics. Neither holds any text that a client chose."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPMethod
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

OTHER = "other"  # stands for a path or a method that the server does not know
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
INPUTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Monitor:
    """ASGI middleware that counts each request for `GET /metrics` and, with `request_log`, logs a line for it.

    Of the paths that clients ask for, only the server's own `paths` are named.
    """

    def __init__(self, app: ASGIApp, paths: Collection[str], request_log: bool) -> None:
        self.app, self.paths, self.request_log = app, paths, request_log
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "lockstep", "registry": self.registry}
        self.requests = Counter("requests", "Requests that have ended.", ["path", "status"], **own)
        self.seconds = Histogram("request_duration_seconds", "A request's time.", ["path"], buckets=SECONDS, **own)
        self.in_progress = Gauge("requests_in_progress", "Requests that have begun and not ended.", ["path"], **own)
        self.batch_inputs = Histogram("batch_inputs", "The inputs in each batch that began.", buckets=INPUTS, **own)
        self.results = Counter("results", "Results that each task gave.", ["task"], **own)
        self.empty_results = Counter("empty_results", "Those of them whose input was empty.", ["task"], **own)
        self.abstentions = Counter("abstentions", "Those of them in which the task abstained.", ["task"], **own)
        ProcessCollector(registry=self.registry)

    def count_results(self, results: Sequence[Mapping[str, Mapping[str, Any]]]) -> None:
        for by_task in results:
            for task, result in by_task.items():
                self.results.labels(task).inc()
                self.empty_results.labels(task).inc(int("empty" in result))
                if "abstained" in result:
                    self.abstentions.labels(task).inc(int(result["abstained"]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["path"] in self.paths else OTHER
        start, status = time.perf_counter(), 500

        async def noting_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            await send(message)

        try:
            with self.in_progress.labels(path).track_inprogress():
                await self.app(scope, receive, noting_status)
        finally:
            seconds = time.perf_counter() - start
            self.requests.labels(path, status).inc()
            self.seconds.labels(path).observe(seconds)
            if self.request_log:
                _log_request(scope, path, status, seconds)


def _log_request(scope: Scope, path: str, status: int, seconds: float) -> None:
    fields = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "client": scope["client"][0] if scope.get("client") else "unknown",
        "method": scope["method"] if scope["method"] in HTTPMethod.__members__ else OTHER,
        "path": path,
        "status": status,
        "bytes": scope["state"].get("bytes", 0),
        "inputs": scope["state"].get("inputs", 0),
        "ms": f"{seconds * 1000:.1f}",
    }
    with suppress(OSError):  # a full disk or a closed pipe is no reason to stop answering
        log.info(" ".join(f"{key}={value}" for key, value in fields.items()))
