"""What aiohttp leaves to us of connections: how many may be open, and for how long."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import chain
from time import monotonic
from typing import cast

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from bidloop.http.answers import Refusal
from bidloop.http.limits import BODY_SECONDS, MAX_HEADER_BYTES

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_LARGE_HEADERS = f"the headers are larger than {MAX_HEADER_BYTES} bytes"
_MALFORMED = "this is not an HTTP/1.1 request with a Host header and at most 128 headers"
# It goes out before there is a request, so aiohttp cannot send it.
_TOO_MANY = (
    b"HTTP/1.1 429 Too Many Requests\r\nContent-Type: application/json\r\nConnection: close\r\n"
    b'Content-Length: 48\r\n\r\n{"error": "the server has too many connections"}'
)


@dataclass(frozen=True)
class ConnectionRules:
    most: int
    header_seconds: float
    """To send a request's headers, from its first byte or from the start of the connection."""
    idle_seconds: float
    """To read an answer and begin the next request."""
    on_refusal: Callable[[Refusal], None]
    """Told of refusals that the application does not see."""
    on_eviction: Callable[[], None] | None = None
    """With this, a connection beyond `most` displaces an idle one. Without, it gets 429."""


class Connection(web.RequestHandler):
    def __init__(
        self, server: web.Server, rules: ConnectionRules, others: dict["Connection", None]
    ) -> None:
        """`others` has the open connections, the oldest first. This one joins them."""
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # URLs may hold tokens
            auto_decompress=False,  # or the limit on bodies would not hold for what was sent
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self._rules, self._open = rules, others
        self.received_at = monotonic()
        """When its last byte was read."""
        self._expires = self.received_at + rules.header_seconds
        self._is_busy = self._has_spoken = self._owes_answer = self._is_half_closed = False

    def expire(self, now: float) -> None:
        """Drop a client that is idle, sends too slowly or does not read its answers."""
        if now > self._expires and not self._is_busy:
            self._drop()

    async def answer(self, request: web.BaseRequest, handler: Handler) -> web.StreamResponse:
        self._is_busy = self._has_spoken = True
        try:
            if sum(map(len, chain(*request.raw_headers))) > MAX_HEADER_BYTES:
                return self._refuse(Refusal(431, _LARGE_HEADERS))
            response = await handler(request)
            if self._is_half_closed or not request.content.is_eof():
                response.force_close()
            return response
        finally:
            self._is_busy = self._owes_answer = False
            self._expires = monotonic() + self._rules.idle_seconds

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if len(self._open) < self._rules.most:
            self._open[self] = None
        elif self._rules.on_eviction:
            self._evict_one(self._rules.on_eviction)
            self._open[self] = None
        else:
            self._rules.on_refusal(Refusal(429, "the server has too many connections"))
            cast(asyncio.Transport, transport).write(_TOO_MANY)
            self.force_close()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._open.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.received_at = monotonic()
        if not self._owes_answer:
            self._owes_answer, self._expires = True, self.received_at + self._rules.header_seconds
        super().data_received(data)

    def eof_received(self) -> bool:  # type: ignore[override]
        """A client that has only closed its sending side still gets its answer."""
        self._is_half_closed, self._expires = True, monotonic() + BODY_SECONDS
        return self._owes_answer

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would quote a malformed request, with its token, in the log."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong):
            return self._refuse(Refusal(431, _LARGE_HEADERS))
        return self._refuse(Refusal(400, _MALFORMED))

    def _refuse(self, refusal: Refusal) -> web.Response:
        self._rules.on_refusal(refusal)
        response = refusal.response()
        response.force_close()
        return response

    def _evict_one(self, count: Callable[[], None]) -> None:
        """The oldest idle one, and first of those that never spoke."""
        if idle := [other for other in self._open if not other._is_busy]:
            min(idle, key=lambda other: other._has_spoken)._drop()
            count()

    def _drop(self) -> None:
        self._open.pop(self, None)
        if self.transport:
            self.transport.abort()


def connection_of(request: web.BaseRequest) -> Connection:
    return cast(Connection, request.protocol)
