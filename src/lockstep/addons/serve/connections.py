"""The server's connections: accept them, and close those whose clients stall. It needs the `serve` extra.

uvicorn waits for a silent client for ever, even after SIGTERM. And once file descriptors run out, the accept loop of
asyncio logs thousands of tracebacks a second.
"""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Scope

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024  # beyond them the answer is 503, which bounds the memory of requests that wait
HURRIED_TIMEOUT_S = 5.0  # a client's time while the server is stopping, or has no room for more connections
RETRY_S = 0.1
REPEAT_WARNING_S = 60


class ClientTimer:
    """How long a connection has waited for its client, to send a request or to read an answer."""

    def __init__(self) -> None:
        self.restart()

    @classmethod
    def of(cls, scope: Scope) -> "ClientTimer":
        """The timer of a request's connection."""
        return scope["state"]["client_timer"]

    def restart(self) -> None:
        self._since = time.monotonic()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the time in which the client waits for the server."""
        self._since = math.inf
        try:
            yield
        finally:
            self.restart()

    def exceeds(self, seconds: float) -> bool:
        return time.monotonic() - self._since > seconds


class Server(uvicorn.Server):
    """Serves `app` at `listener`, and gives each client `client_timeout_s` to send a request or read an answer."""

    def __init__(self, app: ASGIApp, listener: socket.socket, client_timeout_s: float) -> None:
        plain_http: dict[str, Any] = {"loop": "asyncio", "ws": "none", "lifespan": "off", "proxy_headers": False}
        super().__init__(uvicorn.Config(app, log_level="warning", limit_concurrency=MAX_CONNECTIONS, **plain_http))
        self.listener, self.client_timeout_s = listener, client_timeout_s
        self._clients: dict[socket.socket, tuple[asyncio.Transport, ClientTimer]] = {}
        self._cannot_accept = False
        for logger in (log, logging.getLogger("uvicorn.error")):
            logger.filters = [_RareWarnings()]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self.listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())
        self._closing_stalled = asyncio.create_task(self._close_stalled())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown([self.listener])
        self._closing_stalled.cancel()

    async def _accept(self) -> None:
        while True:
            try:
                await self._accept_one()
                self._cannot_accept = False
            except ConnectionError:  # the client has left already
                continue
            except OSError as error:
                log.warning(
                    f"cannot accept connections: {error.strerror}. New clients wait until others have left. "
                    "`ulimit -n` sets how many files a process may have open."
                )
                self._cannot_accept = True
                await asyncio.sleep(RETRY_S)

    async def _accept_one(self) -> None:
        loop = asyncio.get_running_loop()
        client, _ = await loop.sock_accept(self.listener)
        timer = ClientTimer()
        protocol: Any = self.config.http_protocol_class
        made = partial(protocol, config=self.config, server_state=self.server_state, app_state={"client_timer": timer})
        transport, _ = await loop.connect_accepted_socket(made, client)
        self._clients[client] = transport, timer

    async def _close_stalled(self) -> None:
        while True:
            await asyncio.sleep(RETRY_S)
            self._clients = {client: each for client, each in self._clients.items() if client.fileno() != -1}
            limit = self.client_timeout_s
            if self.should_exit or self._cannot_accept or len(self._clients) >= MAX_CONNECTIONS:
                limit = min(limit, HURRIED_TIMEOUT_S)
            for transport, timer in self._clients.values():
                if timer.exceeds(limit):
                    transport.abort()


class _RareWarnings(logging.Filter):
    """Lets each warning through once a minute, since clients can cause them as fast as they can connect."""

    def __init__(self) -> None:
        super().__init__()
        self._last_shown: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        now = time.monotonic()
        if now - self._last_shown.get(record.msg, -math.inf) < REPEAT_WARNING_S:
            return False
        self._last_shown[record.msg] = now
        return True
