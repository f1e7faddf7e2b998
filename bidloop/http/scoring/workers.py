"""The server's processes: one event loop and one copy of the model each, on one shared socket."""

import asyncio
import logging
import multiprocessing
import signal
import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import wait

import uvloop
from aiohttp import web

from bidloop.bidder import Model
from bidloop.bidder.profiles import Profiles
from bidloop.http.connections import ConnectionRules
from bidloop.http.listening import serve_until, stop_signal
from bidloop.http.scoring.metrics import Metrics, shared_by_workers
from bidloop.http.scoring.routes import Routes
from bidloop.http.scoring.settings import ServerSettings

HEADER_SECONDS = 10
_IDLE_SECONDS = 300
_GRACE_SECONDS = 5
_NOTE_SECONDS = 0.25


def serve(
    open_model: Callable[[], Model],
    settings: ServerSettings,
    listener: socket.socket,
    open_profiles: Callable[[], Profiles] | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. If a worker dies, the others stop and this raises."""
    if settings.workers == 1:
        _work(open_model, settings, listener, 0, open_profiles)
    else:
        with shared_by_workers():
            _supervise(open_model, settings, listener, open_profiles)


def _supervise(
    open_model: Callable[[], Model],
    settings: ServerSettings,
    listener: socket.socket,
    open_profiles: Callable[[], Profiles] | None,
) -> None:
    spawn = multiprocessing.get_context("spawn").Process
    workers = [
        spawn(target=_work, args=(open_model, settings, listener, number, open_profiles))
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
    number: int,
    open_profiles: Callable[[], Profiles] | None,
) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("bidloop").setLevel(logging.INFO)
    logging.getLogger("kafka").setLevel(logging.CRITICAL)  # the follower says it in one line
    metrics = Metrics(number, settings.workers)
    with open_model() as model, open_profiles() if open_profiles else nullcontext() as profiles:
        uvloop.run(_until_signal(model, settings, listener, metrics, profiles))


async def _until_signal(
    model: Model,
    settings: ServerSettings,
    listener: socket.socket,
    metrics: Metrics,
    profiles: Profiles | None,
) -> None:
    loop, stopping = asyncio.get_running_loop(), stop_signal()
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
    server = web.Server(Routes(model, settings, metrics, profiles).answer)
    runner = web.ServerRunner(server, shutdown_timeout=_GRACE_SECONDS)
    rules = ConnectionRules(
        most=settings.max_connections,
        header_seconds=HEADER_SECONDS,
        idle_seconds=_IDLE_SECONDS,
        on_refusal=lambda refusal: metrics.count_response(refusal.status),
    )
    noting = asyncio.create_task(_keep_noting(model, metrics))
    await serve_until(stopping, runner, listener, rules, backlog=1024)
    noting.cancel()


async def _keep_noting(model: Model, metrics: Metrics) -> None:
    """Another worker may be the one that is asked about this one's version."""
    while True:
        metrics.note_model(model)
        await asyncio.sleep(_NOTE_SECONDS)
