"""HTTP as real clients speak it, and its limits."""

import json
import re
import socket

import pytest

from bidloop.http.scoring import connection
from tests.support.server import ThreadedServer

BODY = b'{"rows": [{}]}'
LIVE = b"GET /v2/health/live HTTP/1.1\r\n\r\n"


def post(*headers, body=BODY):
    lines = [b"POST /score HTTP/1.1", b"Content-Length: %d" % len(body), *headers]
    return b"\r\n".join([*lines, b"", body])


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def exchange(server, *parts):
    """All that the server sends until it closes."""
    with connect(server) as client:
        for part in parts:
            client.sendall(part)
        client.shutdown(socket.SHUT_WR)
        return client.makefile("rb").read()


def statuses(answers):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+)", answers)]


def test_pipelined_requests_are_answered_in_order(server):
    requests = [
        post(body=json.dumps({"rows": [{}] * (n % 5)}).encode()) + LIVE for n in range(1500)
    ]
    answers = exchange(server, b"".join(requests))
    assert statuses(answers) == [200] * 3000
    values = re.findall(rb'"value":(\[.*?\])', answers)
    assert [len(json.loads(each)) for each in values] == [n % 5 for n in range(1500)]


def test_a_request_may_come_byte_by_byte_or_in_chunks(server):
    assert statuses(exchange(server, *(bytes([byte]) for byte in post()))) == [200]
    assert server.ask("/score", BODY)[0] == 200
    head = b"POST /score HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert statuses(exchange(server, head, b'8\r\n{"rows":\r\n', b"3\r\n[]}\r\n0\r\n\r\n")) == [200]


def test_an_offer_of_http2_is_declined_and_the_body_is_kept(server):
    offer = post(b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AA")
    answers = exchange(server, offer + offer)
    assert (statuses(answers), answers.count(b'"value":[3.0]')) == ([200, 200], 2)


def test_a_client_that_expects_a_go_ahead_gets_it(server):
    with connect(server) as client:
        client.sendall(post(b"Expect: 100-continue").removesuffix(BODY))
        assert statuses(client.recv(1000)) == [100]
        client.sendall(BODY)
        assert statuses(client.recv(1000)) == [200]


def test_close_ends_the_connection_and_head_has_no_body(server):
    assert statuses(exchange(server, post(b"Connection: close") + LIVE)) == [200]
    assert exchange(server, b"HEAD /v2 HTTP/1.0\r\n\r\n").endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        pytest.param(b"\x16\x03\x01 a TLS hello", 400, id="not HTTP"),
        pytest.param(post(b"Transfer-Encoding: chunked"), 400, id="two lengths"),
        pytest.param(b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 405, id="proxy"),
        pytest.param(post(body=b" " * 3_000_000), 413, id="large body"),
        pytest.param(
            b"POST /score HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
            + b"1000\r\n%b\r\n" % (b" " * 4096) * 20,
            413,
            id="large chunks",
        ),
        pytest.param(post(b"Cookie: " + b"x" * 60_000), 431, id="large header"),
    ],
)
def test_what_is_beyond_the_limits_gets_an_answer_and_ends_the_connection(
    server, request_bytes, status
):
    assert statuses(exchange(server, LIVE, request_bytes, LIVE)) == [200, status]


def test_a_client_that_never_finishes_its_request_is_dropped(server, monkeypatch):
    monkeypatch.setattr(connection, "REQUEST_TIMEOUT_S", 0.05)
    with connect(server) as client:
        client.sendall(post()[:-1])
        assert client.recv(1000) == b""


def test_connections_are_limited(model):
    with ThreadedServer(model, max_connections=1) as server, connect(server) as first:
        first.sendall(LIVE)
        assert statuses(first.recv(1000)) == [200]
        with connect(server) as second:
            assert statuses(second.recv(1000)) == [429]
