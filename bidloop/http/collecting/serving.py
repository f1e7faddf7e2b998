"""Runs the collector, and keeps silent connections from using up its open files."""

import resource
import socket

from aiohttp import web

from bidloop.http.collecting.routes import METRICS, UNKNOWN_ROUTE
from bidloop.http.connections import ConnectionRules
from bidloop.http.listening import serve_until, stop_signal

MAX_CONNECTIONS = 2048
_IDLE_SECONDS = 3600  # longer than a proxy keeps its connections
_BACKLOG = 100
_FILES_EACH = 4
"""In a burst, several backlogs of connections are accepted before the first can be closed."""


async def collect(app: web.Application, listener: socket.socket, grace_seconds: float) -> None:
    """Until SIGINT or SIGTERM. Requests in progress then have `grace_seconds` to finish."""
    metrics = app[METRICS]
    rules = ConnectionRules(
        most=_room(),
        header_seconds=_IDLE_SECONDS,
        idle_seconds=_IDLE_SECONDS,
        on_refusal=lambda why: metrics.count_response(UNKNOWN_ROUTE, why.status, str(why)),
        on_eviction=metrics.count_eviction,
    )
    runner = web.AppRunner(app, shutdown_timeout=grace_seconds)
    await serve_until(stop_signal(), runner, listener, rules, _BACKLOG)


def _room() -> int:
    """How many connections may be open, once the limit on files is as high as is needed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = _FILES_EACH * MAX_CONNECTIONS
    if hard != resource.RLIM_INFINITY:
        files = min(files, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return files // _FILES_EACH
