"""One HTTP/1.1 connection, parsed by llhttp.

A web framework spends more on a request than the model does, which would leave nothing for
coalescing to save. So requests go from the parser to the routes with no task and no future.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from time import monotonic
from typing import cast

import httptools

from bidloop.http.scoring.messages import Refusal, Reply, Request, Response
from bidloop.http.scoring.settings import ServerSettings

MAX_HEAD_BYTES = 16 * 1024
REQUEST_TIMEOUT_S = 10.0
IDLE_TIMEOUT_S = 300.0

_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_KEEP, _CLOSE = b"connection: keep-alive\r\n", b"connection: close\r\n"


class Connection(asyncio.Protocol):
    """Answers in order, one request at a time. It reads no more while others wait their turn."""

    def __init__(
        self,
        handle: Callable[[Request, Reply], None],
        count: Callable[[int, float | None], None],
        settings: ServerSettings,
        connections: set["Connection"],
    ) -> None:
        self._handle, self._count = handle, count
        self._settings, self._connections = settings, connections
        self._parser = httptools.HttpRequestParser(self)
        self._waiting: deque[tuple[Request | Refusal, bool]] = deque()  # with "keep alive"
        self._expires = monotonic() + REQUEST_TIMEOUT_S
        self._answering = self._dispatching = self._paused = self._clogged = self._ended = False
        self._head_bytes = self._body_bytes = 0
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []

    def expire(self, now: float) -> None:
        """Drop a client that is idle, sends too slowly or does not read its answers."""
        if now > self._expires and not self._answering:
            self._transport.abort()

    def finish(self) -> None:
        """Answer what has been read, and close."""
        self._ended = True
        if not self._waiting:
            self._transport.close()

    # What the event loop calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        if len(self._connections) > self._settings.max_connections:
            self._refuse(Refusal(429, "the server has too many connections"))
            self._dispatch()
            self._transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        del self._parser  # it refers back to this object

    def data_received(self, data: bytes) -> None:
        # In slices, so that the parser never hoards much of an endless header.
        for start in range(0, len(data), MAX_HEAD_BYTES):
            if not self._ended:
                self._parse(data[start : start + MAX_HEAD_BYTES])
        self._dispatch()

    def eof_received(self) -> bool:
        self.finish()
        return True

    def pause_writing(self) -> None:
        self._clogged = True

    def resume_writing(self) -> None:
        self._clogged = False
        self._dispatch()

    # What the parser calls

    def on_message_begin(self) -> None:
        self._url, self._headers, self._body, self._body_bytes = b"", {}, [], 0
        self._expires = monotonic() + REQUEST_TIMEOUT_S

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if int(self._headers.get(b"content-length", 0)) > self._settings.max_bytes:
            self._refuse_size()
        elif b"expect" in self._headers and not self._waiting:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes += len(part)
        if self._body_bytes > self._settings.max_bytes:
            self._refuse_size()
        else:
            self._body.append(part)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self._ended and not self._parser.should_upgrade():
            now, path, keep_alive = monotonic(), self._url, self._parser.should_keep_alive()
            request = Request(
                self._parser.get_method(), path, self._headers, b"".join(self._body), now
            )
            self._waiting.append((request, keep_alive))
            self._ended, self._expires = not keep_alive, now + IDLE_TIMEOUT_S

    def _parse(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(Refusal(400, f"this is not an HTTP/1.1 request: {error}"))
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(Refusal(431, f"the headers are larger than {MAX_HEAD_BYTES} bytes"))

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 by default, and the parser then stops before the body."""
        if self._headers.pop(b"upgrade", None) is None:
            self._refuse(Refusal(405, "this server is no proxy"))
            return
        self._headers.pop(b"expect", None)
        lines = [b"%b %b HTTP/1.1" % (self._parser.get_method(), self._url)]
        lines += [b"%b: %b" % header for header in self._headers.items()]
        self._parser = httptools.HttpRequestParser(self)
        self._parse(b"\r\n".join([*lines, b"", rest]))

    def _refuse_size(self) -> None:
        self._refuse(Refusal(413, f"the body is larger than {self._settings.max_bytes} bytes"))

    def _refuse(self, refusal: Refusal) -> None:
        if not self._ended:
            self._waiting.append((refusal, False))
            self._ended = True

    def _dispatch(self) -> None:
        if self._dispatching:
            return
        self._dispatching = True
        while self._waiting and not (self._answering or self._clogged):
            self._answering, request = True, self._waiting[0][0]
            if isinstance(request, Refusal):
                self._reply(request.response)
            else:
                self._handle(request, self._reply)
        self._dispatching = False
        crowded = len(self._waiting) > 1
        if crowded != self._paused and not self._transport.is_closing():
            self._paused = crowded
            (self._transport.pause_reading if crowded else self._transport.resume_reading)()

    def _reply(self, response: Response) -> None:
        request, keep_alive = self._waiting.popleft()
        self._answering = False
        if self._transport.is_closing():
            self._waiting.clear()
            return
        last = not keep_alive or (self._ended and not self._waiting)
        refused = isinstance(request, Refusal)
        body = response.body if isinstance(request, Refusal) or request.method != b"HEAD" else b""
        self._transport.write(
            b"%b%b%bcontent-length: %d\r\n\r\n%b"
            % (
                _STATUS_LINES[response.status],
                response.headers,
                _CLOSE if last else _KEEP,
                len(response.body),
                body,
            )
        )
        self._count(response.status, None if isinstance(request, Refusal) else request.arrived)
        if refused:
            # Closing on unread bytes would reset the connection, and lose the answer with it.
            self._transport.write_eof()
            self._expires = monotonic() + REQUEST_TIMEOUT_S
        elif last:
            self._transport.close()
        if self._waiting or self._paused:
            self._dispatch()
