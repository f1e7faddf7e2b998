"""Listens for the collector, and keeps silent connections from using up its open files."""

import asyncio
import resource
import signal
from collections.abc import Callable
from weakref import WeakSet

from aiohttp import web
from aiohttp.typedefs import Handler

from bidloop.http.collecting.routes import METRICS

MAX_CONNECTIONS = 2048
_FILES_EACH = 4
"""In a burst, several rounds of connections are accepted before the first can be closed."""


async def listen(
    app: web.Application, host: str, port: int, grace_seconds: float, started: Callable[[], None]
) -> None:
    """Until SIGINT or SIGTERM. Requests in progress then have `grace_seconds` to finish."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    connections = _Connections(_room(), app[METRICS].count_eviction)
    app.middlewares.append(connections.watch)
    # URLs hold the token, so there is no access log.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=grace_seconds)
    await runner.setup()
    try:
        server = runner.server
        assert server
        listener = await loop.create_server(lambda: connections.admit(server), host, port)
        started()
        await stopping.wait()
        listener.close()
    finally:
        await runner.cleanup()


class _Connections:
    def __init__(self, most: int, evicted: Callable[[], None]) -> None:
        self._most, self._evicted = most, evicted
        self._busy: set[asyncio.Transport | None] = set()
        self._spoken = WeakSet[asyncio.Transport]()

    @web.middleware
    async def watch(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if transport := request.transport:
            self._spoken.add(transport)
        self._busy.add(transport)
        try:
            return await handler(request)
        finally:
            self._busy.discard(transport)

    def admit(self, server: web.Server) -> web.RequestHandler:
        """A new connection displaces the oldest idle one, first of those that never spoke."""
        held = [t for c in server.connections if (t := c.transport) and not t.is_closing()]
        if (excess := len(held) + 1 - self._most) > 0:
            idle = [transport for transport in held if transport not in self._busy]
            for transport in sorted(idle, key=self._spoken.__contains__)[:excess]:
                transport.abort()
                self._evicted()
        return server()


def _room() -> int:
    """How many connections may be open, once the limit on files is as high as is needed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = _FILES_EACH * MAX_CONNECTIONS
    if hard != resource.RLIM_INFINITY:
        files = min(files, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return files // _FILES_EACH
