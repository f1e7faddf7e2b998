"""The server's processes: one event loop and one copy of the model each, on one shared socket."""

import asyncio
import logging
import multiprocessing
import signal
import socket
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import wait
from typing import Any

import uvloop

from bidloop.bidder import Model
from bidloop.bidder.profiles import Profiles
from bidloop.http.scoring.connection import Connection
from bidloop.http.scoring.metrics import Metrics, shared_cells
from bidloop.http.scoring.routes import Routes
from bidloop.http.scoring.settings import ServerSettings
from streams.errors import InputError

_BACKLOG = 1024
_SWEEP_S = 0.25
_GRACE_S = 5.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InputError(
            f"Port {settings.port} of {settings.host} cannot be used: {error.strerror}. "
            "Choose another with --host or --port."
        ) from None


def serve(
    open_model: Callable[[], Model],
    settings: ServerSettings,
    listener: socket.socket,
    open_profiles: Callable[[], Profiles] | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. If a worker dies, the others stop and this raises."""
    cells = shared_cells(settings.workers)
    if settings.workers == 1:
        _work(open_model, settings, listener, cells, 0, open_profiles)
        return
    spawn = multiprocessing.get_context("spawn").Process
    workers = [
        spawn(target=_work, args=(open_model, settings, listener, cells, number, open_profiles))
        for number in range(settings.workers)
    ]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            for worker in workers:
                worker.start()
            wait([worker.sentinel for worker in workers])
    finally:
        listener.close()
        started = [worker for worker in workers if worker.pid]
        for worker in started:
            worker.terminate()
        for worker in started:
            worker.join()
    if failed := [w.exitcode for w in started if w.exitcode not in (0, -signal.SIGTERM)]:
        raise ChildProcessError(f"a worker ended with status {failed[0]}")


def _work(
    open_model: Callable[[], Model],
    settings: ServerSettings,
    listener: socket.socket,
    cells: Any,
    number: int,
    open_profiles: Callable[[], Profiles] | None,
) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("bidloop").setLevel(logging.INFO)
    logging.getLogger("kafka").setLevel(logging.CRITICAL)  # the follower says it in one line
    with open_model() as model, open_profiles() if open_profiles else nullcontext() as profiles:
        uvloop.run(_until_signal(model, settings, listener, Metrics(cells, number), profiles))


async def _until_signal(
    model: Model,
    settings: ServerSettings,
    listener: socket.socket,
    metrics: Metrics,
    profiles: Profiles | None,
) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stopping.set)
    if parent := multiprocessing.parent_process():
        loop.add_reader(parent.sentinel, stopping.set)  # an orphan must not keep the port
    await answer_until(stopping, model, settings, listener, metrics, profiles)


async def answer_until(
    stopping: asyncio.Event,
    model: Model,
    settings: ServerSettings,
    listener: socket.socket,
    metrics: Metrics,
    profiles: Profiles | None = None,
) -> None:
    """One worker's work. At the end it answers the requests that it has read."""
    routes, connections = Routes(model, settings, metrics, profiles), set[Connection]()
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(routes.handle, metrics.count_response, settings, connections),
        sock=listener,
        backlog=_BACKLOG,
    )
    while not stopping.is_set():
        metrics.note_model(model)
        now = time.monotonic()
        for connection in list(connections):
            connection.expire(now)
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), _SWEEP_S)
    server.close()
    for connection in list(connections):
        connection.finish()
    deadline = time.monotonic() + _GRACE_S
    while connections and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
