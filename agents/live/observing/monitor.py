"""A worker's HTTP port: /metrics for Prometheus, and /healthz and /readyz for its supervisor."""

import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector
from prometheus_client import generate_latest as render

from agents.live.observing.metrics import RoleMetrics
from agents.live.role import Role
from bidloop_contract.errors import InputError

_USUAL_PORTS = range(9464, 9496)
_STUCK_S = 600

_log = logging.getLogger(__name__)


@contextmanager
def serve_monitor(roles: Sequence[Role], host: str, port: int | None) -> Iterator[None]:
    """Without a port, the first free one from 9464, so that workers can share a machine."""
    registry = CollectorRegistry()
    registry.register(RoleMetrics(roles))
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._answer(200, render(registry), CONTENT_TYPE_LATEST)
            elif path == "/healthz":
                self._judge({r: "is stuck" for r in roles if monotonic() - r.stirred_at > _STUCK_S})
            elif path == "/readyz":
                self._judge({role: trouble for role in roles if (trouble := role.trouble)})
            else:
                self._answer(404, b"Try /metrics, /healthz or /readyz.\n")

        def log_message(self, format: str, *args: object) -> None:
            """A line for each probe would bury the rest."""

        def _judge(self, failing: dict[Role, str]) -> None:
            text = "".join(f"The {role.duty.name} {fault}.\n" for role, fault in failing.items())
            self._answer(503 if failing else 200, (text or "ok\n").encode())

        def _answer(self, status: int, body: bytes, kind: str = "text/plain") -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with _listen(host, _USUAL_PORTS if port is None else [port], Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        facts = {"host": host, "port": server.server_address[1]}
        _log.info("Metrics and health are on %(host)s:%(port)d", facts, extra={"facts": facts})
        try:
            yield
        finally:
            server.shutdown()


def _listen(
    host: str, ports: Sequence[int], handler: type[BaseHTTPRequestHandler]
) -> ThreadingHTTPServer:
    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    for port in ports:
        try:
            return Server((host, port), handler)
        except OSError as error:
            problem = f"{host}:{port} cannot be used for metrics: {error.strerror}."
    raise InputError(f"{problem} Choose another with --host and --port.")
