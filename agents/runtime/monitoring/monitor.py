"""A worker's HTTP port: /metrics for Prometheus, and /healthz and /readyz for its supervisor."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector
from prometheus_client import generate_latest as render

from agents.runtime.monitoring.metrics import RoleMetrics
from agents.runtime.task_manager import TaskManager
from bidloop_contract.errors import InputError

_USUAL_PORTS = range(9464, 9496)
_STUCK_S = 600
_IDLE_S = 10

_log = logging.getLogger(__name__)


@contextmanager
def serve_monitor(managers: Sequence[TaskManager], host: str, port: int | None) -> Iterator[None]:
    """Without a port, the first free one from 9464, so that workers can share a machine."""
    # No access log, since a line for each probe would bury the rest.
    runner = web.AppRunner(
        _application(managers), access_log=None, keepalive_timeout=_IDLE_S, shutdown_timeout=1
    )
    ports = _USUAL_PORTS if port is None else [port]
    with _listen(host, ports) as listener, _in_own_thread(runner, listener):
        facts = {"host": host, "port": listener.getsockname()[1]}
        _log.info("Metrics and health are on %(host)s:%(port)d", facts, extra={"facts": facts})
        yield


def _application(managers: Sequence[TaskManager]) -> web.Application:
    registry = CollectorRegistry()
    registry.register(RoleMetrics(managers))
    ProcessCollector(registry=registry)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=render(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def health(_: web.Request) -> web.Response:
        return _verdict({r: "is stuck" for r in managers if monotonic() - r.stirred_at > _STUCK_S})

    async def readiness(_: web.Request) -> web.Response:
        return _verdict({manager: trouble for manager in managers if (trouble := manager.trouble)})

    async def hint(_: web.Request) -> web.Response:
        return web.Response(status=404, text="Try /metrics, /healthz or /readyz.\n")

    app = web.Application()
    routes = {"/metrics": metrics, "/healthz": health, "/readyz": readiness, "/{other:.*}": hint}
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    return app


def _verdict(failing: dict[TaskManager, str]) -> web.Response:
    text = "".join(f"The {manager.role.name} {fault}.\n" for manager, fault in failing.items())
    return web.Response(status=503 if failing else 200, text=text or "ok\n")


@contextmanager
def _in_own_thread(runner: web.AppRunner, listener: socket.socket) -> Iterator[None]:
    """So that it answers whatever holds up a role or the worker's event loop."""
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener).start())
    thread = threading.Thread(target=loop.run_forever, name="monitor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


def _listen(host: str, ports: Sequence[int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            problem = f"{host}:{port} cannot be used for metrics: {error.strerror}."
    raise InputError(f"{problem} Choose another with --host and --port.")
