"""HTTP as real clients speak it, and its limits."""

import json
import re
import socket

import pytest

from bidloop.bidder.scoring.scorer import Scorer
from bidloop.http import bodies
from bidloop.http.scoring import workers
from tests.support.server import ThreadedServer

BODY = b'{"rows": [{}]}'
LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n"
CLOSE = b"Connection: close"
CHUNKED = b"POST /score HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n"


def post(*headers, body=BODY):
    lines = [b"POST /score HTTP/1.1", b"Host: test", b"Content-Length: %d" % len(body), *headers]
    return b"\r\n".join([*lines, b"", body])


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def exchange(server, *parts):
    """All that the server sends until it closes."""
    with connect(server) as client:
        for part in parts:
            client.sendall(part)
        return client.makefile("rb").read()


def statuses(answers):
    return [int(status) for status in re.findall(rb"HTTP/1\.[01] (\d+) ", answers)]


def in_turn(server, *requests):
    """The answers on one connection, to requests that each wait for the one before."""
    with connect(server) as client:
        for request in requests:
            client.sendall(request)
            answer = b""
            while not answer.endswith(b"}"):
                answer += (more := client.recv(1000))
                assert more
            yield answer


def test_pipelined_requests_are_answered_in_order(server):
    requests = [
        post(body=json.dumps({"rows": [{}] * (n % 5)}).encode()) + LIVE for n in range(1500)
    ]
    answers = exchange(server, b"".join(requests), post(CLOSE))
    assert statuses(answers) == [200] * 3001
    values = re.findall(rb'"value":(\[.*?\])', answers)
    assert [len(json.loads(each)) for each in values[:-1]] == [n % 5 for n in range(1500)]


def test_a_request_may_come_byte_by_byte_or_in_chunks(server):
    assert statuses(exchange(server, *(bytes([byte]) for byte in post(CLOSE)))) == [200]
    chunks = b'8\r\n{"rows":\r\n', b"3\r\n[]}\r\n0\r\n\r\n"
    assert statuses(exchange(server, CHUNKED, *chunks, post(CLOSE))) == [200, 200]


def test_a_client_that_has_closed_its_sending_side_gets_its_answer(server):
    with connect(server) as client:
        with server.stalled():
            client.sendall(post())
            client.shutdown(socket.SHUT_WR)
        assert statuses(client.makefile("rb").read()) == [200]


def test_an_offer_of_http2_is_declined_and_the_body_is_kept(server):
    offer = post(b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AA")
    answers = b"".join(in_turn(server, offer, offer))
    assert (statuses(answers), answers.count(b'"value":[3.0]')) == ([200, 200], 2)
    apart = exchange(
        server, *(bytes([byte]) for byte in offer.replace(b"Upgrade,", b"close, Upgrade,"))
    )
    assert b'"value":[3.0]' in apart


def test_a_client_that_expects_a_go_ahead_gets_it(server):
    with connect(server) as client:
        client.sendall(post(b"Expect: 100-continue").removesuffix(BODY))
        assert statuses(client.recv(1000)) == [100]
        client.sendall(BODY)
        assert statuses(client.recv(1000)) == [200]


def test_close_ends_the_connection_and_head_has_no_body(server):
    assert statuses(exchange(server, post(CLOSE))) == [200]
    assert exchange(server, b"HEAD /v2 HTTP/1.0\r\n\r\n").endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        pytest.param(b"\x16\x03\x01 a TLS hello", 400, id="not HTTP"),
        pytest.param(b"GET /v2 HTTP/1.1\r\n\r\n", 400, id="no host"),
        pytest.param(post(b"Transfer-Encoding: chunked"), 400, id="two lengths"),
        pytest.param(b"CONNECT localhost:1 HTTP/1.1\r\nHost: test\r\n\r\n", 404, id="proxy"),
        pytest.param(post(body=b" " * 3_000_000), 413, id="large body"),
        pytest.param(
            CHUNKED + b"1000\r\n%b\r\n" % (b" " * 4096) * 20 + b"0\r\n\r\n", 413, id="large chunks"
        ),
        pytest.param(post(b"Cookie: " + b"x" * 60_000), 431, id="large header"),
        pytest.param(post(*[b"Cookie: " + b"x" * 1000] * 20), 431, id="large headers"),
    ],
)
def test_what_is_beyond_the_limits_is_refused_and_counted(server, request_bytes, status, caplog):
    before = server.metrics()[f"responses_total {status}"]
    answers = list(in_turn(server, LIVE, request_bytes))
    assert statuses(b"".join(answers)) == [200, status]
    assert json.loads(answers[1].partition(b"\r\n\r\n")[2]).keys() == {"error"}
    assert (server.metrics()[f"responses_total {status}"], caplog.text) == (before + 1, "")


@pytest.mark.parametrize("sent", [b"", LIVE[:-1]], ids=["silent", "slow"])
def test_a_client_that_never_finishes_its_headers_is_dropped(model, monkeypatch, sent):
    monkeypatch.setattr(workers, "HEADER_SECONDS", 0.5)
    with ThreadedServer(model) as server, connect(server) as kept:
        kept.sendall(LIVE)
        assert statuses(kept.recv(1000)) == [200]
        assert exchange(server, sent) == b""
        kept.sendall(LIVE)  # between requests it may rest for longer
        assert statuses(kept.recv(1000)) == [200]
        kept.sendall(LIVE[:-1])
        assert kept.recv(1000) == b""


def test_a_client_that_never_finishes_its_body_gets_408(server, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.05)
    (answer,) = in_turn(server, post()[:-1])
    assert (statuses(answer), CLOSE in answer) == ([408], True)


def test_connections_are_limited(model):
    with ThreadedServer(model, max_connections=1) as server, connect(server) as first:
        first.sendall(LIVE)
        assert statuses(first.recv(1000)) == [200]
        head, _, body = exchange(server).partition(b"\r\n\r\n")
        assert statuses(head) == [429]
        assert b"Content-Length: %d" % len(body) in head and "error" in json.loads(body)


def test_when_it_stops_it_answers_what_it_has_read(model, monkeypatch):
    run = Scorer.run
    with ThreadedServer(model, coalesce=False) as server:
        clients = [connect(server) for _ in range(5)]
        for client in clients:
            client.sendall(LIVE)
            client.recv(1000)
        monkeypatch.setattr(Scorer, "run", lambda *given: server.stop() or run(*given))
        with server.stalled():
            for client in clients:
                client.sendall(post(body=json.dumps({"rows": [{}] * 200}).encode()))
        for client in clients:
            with client:
                assert statuses(client.makefile("rb").read()) == [200]
