"""Runs an application on a port until it is told to stop."""

import asyncio
import signal
import socket
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from time import monotonic

from aiohttp import web

from bidloop.http.connections import Connection, ConnectionRules, Handler, connection_of
from bidloop_contract.errors import InputError

_SWEEP_SECONDS = 0.25


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise InputError(
            f"Port {port} of {host} cannot be used: {error.strerror}. "
            "Choose another with --host or --port."
        ) from None


def stop_signal() -> asyncio.Event:
    """An event that SIGINT and SIGTERM set."""
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    return stopping


async def serve_until(
    stopping: asyncio.Event,
    runner: web.BaseRunner,
    listener: socket.socket,
    rules: ConnectionRules,
    backlog: int,
) -> None:
    """At the end, requests in progress have the runner's `shutdown_timeout` to finish."""
    await runner.setup()
    try:
        assert runner.server
        runner.server.request_handler = partial(_through_connection, runner.server.request_handler)
        connections: dict[Connection, None] = {}
        accept = partial(Connection, runner.server, rules, connections)
        loop = asyncio.get_running_loop()
        server = await loop.create_server(accept, sock=listener, backlog=backlog)
        while not stopping.is_set():
            now = monotonic()
            for connection in list(connections):
                connection.expire(now)
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _SWEEP_SECONDS)
        server.close()
    finally:
        await runner.cleanup()


def _through_connection(
    handler: Handler, request: web.BaseRequest
) -> Awaitable[web.StreamResponse]:
    return connection_of(request).answer(request, handler)
