"""The plain route, the queue, the token and the metrics."""

import json
import re
from pathlib import Path

import pytest

import bidloop.http
from bidloop.bidder import Model
from bidloop.bidder.scoring.scorer import Scorer
from bidloop.http.scoring.settings import ServerSettings
from bidloop_contract.errors import InputError
from tests.support.server import ThreadedServer, read_answer

TOKEN = "a-token-for-tests"


def all_at_once(server, bodies):
    """The answers to requests that the server finds waiting together."""
    connections = [server.connect() for _ in bodies]
    for connection in connections:
        connection.request("GET", "/v2/health/live")
        read_answer(connection)
    with server.stalled():
        for connection, body in zip(connections, bodies, strict=True):
            connection.request("POST", "/score", json.dumps(body).encode())
    answers = [read_answer(connection) for connection in connections]
    for connection in connections:
        connection.close()
    return answers


def test_the_plain_route_answers_as_the_client_does(server, model):
    rows = [{"campaign": "東京"}, {"tags": ["a"], "floor": float("nan")}]
    shared = {"site": 4, "floor": 2, "time": 0}
    expected = model.score(rows, shared=shared).p_click.tolist()
    answer = server.ask("/score", {"rows": rows, "shared": shared})
    assert answer == (200, {"version": 3, "p_click": expected, "value": [3, 3]})
    assert server.ask("/score", {"rows": []}) == (200, {"version": 3, "p_click": [], "value": []})
    assert server.ask("/manifest?fresh")[1]["sha256"] == model.manifest.sha256


@pytest.mark.parametrize(
    ("body", "status", "problem"),
    [
        (b"", 400, "not JSON"),
        (b'{"rows": [{"site": "\xff"}]}', 400, "not JSON"),
        pytest.param(b"[" * 40_000, 400, "not JSON", id="nested"),
        ([{"site": "a"}], 400, "JSON object"),
        ({"site": "a"}, 400, '{"rows"'),
        ({"rows": [{}], "share": {}}, 400, '"shared"'),
        ({"rows": ["site"]}, 400, "a dict of fields"),
        ({"rows": [{"floor": "x"}]}, 400, '"floor" takes a number'),
        ({"rows": [{"site": "\ud800"}]}, 400, "surrogate"),
        ({"rows": [{}] * 11}, 413, "10 rows, not 11"),
    ],
)
def test_a_bad_request_is_told_why(server, body, status, problem):
    found, answer = server.ask("/score", body)
    assert (found, problem in answer["error"]) == (status, True), answer


def test_a_shared_value_is_limited_by_the_rows_that_it_is_copied_to(model):
    def status(size, rows):
        return server.ask("/score", {"rows": [{}] * rows, "shared": {"site": "x" * size}})[0]

    with ThreadedServer(model) as server:
        assert [status(900_000, 1024), status(900_000, 2), status(2000, 1024)] == [413, 200, 200]
        assert server.ask("/score", {"rows": [{"site": "x" * 900}] * 1024})[0] == 200


def test_every_status_that_the_server_gives_is_counted(server):
    folder = Path(bidloop.http.__file__).parent
    source = "".join(
        path.read_text() for path in [*folder.glob("*.py"), *folder.glob("scoring/*.py")]
    )
    given = set(re.findall(r"Refusal\(\s*(\d+)", source))
    assert "421" in given
    assert {f"responses_total {status}" for status in given} <= server.metrics().keys()


def test_a_wrong_path_method_or_encoding_is_refused(server):
    assert server.ask("/predict", {})[0] == 404
    assert server.ask("/score")[0] == server.ask("/metrics", {})[0] == 405
    assert server.ask("/score", b"...", {"Content-Encoding": "gzip"})[0] == 415


def own_rows(number):
    return [{"site": f"{number}-{at}", "time": 0} for at in range(number % 4)]


@pytest.mark.parametrize("shared", [{}, {"campaign": "a"}])
@pytest.mark.parametrize(("coalesce", "calls"), [(True, 1), (False, 12)])
def test_waiting_requests_share_a_call_and_each_gets_its_own_rows(model, shared, coalesce, calls):
    with ThreadedServer(model, coalesce=coalesce) as server:
        answers = all_at_once(server, [{"rows": own_rows(n), "shared": shared} for n in range(12)])
        assert server.metrics()["model_calls_total"] == calls
    for number, (_, answer) in enumerate(answers):
        expected = model.score(own_rows(number), shared=shared).p_click.tolist()
        assert answer["p_click"] == pytest.approx(expected, abs=1e-6)


def test_a_bad_row_spoils_only_its_own_request(server, model):
    bodies = [{"rows": own_rows(1)}, {"rows": [{"floor": "x"}]}, {"rows": own_rows(2)}]
    answers = all_at_once(server, [*bodies, {"rows": [{}], "shared": {"site": "a"}}])
    assert [status for status, _ in answers] == [200, 400, 200, 200]
    assert answers[2][1]["p_click"] == pytest.approx(model.score(own_rows(2)).p_click.tolist())


def test_a_full_queue_sheds_load_and_recovers(model):
    with ThreadedServer(model, queue_rows=10) as server:
        answers = all_at_once(server, [{"rows": [{}, {}]}] * 20)
        assert sorted(status for status, _ in answers) == [200] * 5 + [429] * 15
        assert server.ask("/score", {"rows": [{}]})[0] == 200
        metrics = server.metrics()
    assert (metrics["responses_total 429"], metrics["rows_total"]) == (15, 11)
    assert (metrics["queue_rows"], metrics["version 0"], metrics["in_step 0"]) == (0, 3, 1)
    assert metrics["request_seconds_count"] == metrics["responses_total 200"]


def test_a_request_past_its_deadline_is_not_scored(model):
    with ThreadedServer(model, deadline_ms=1e-6) as server:
        assert server.ask("/score", {"rows": [{}]})[0] == 504
        assert server.metrics()["rows_total"] == 0
        assert server.ask("/score", {"rows": [{}]}, {"Deadline-Ms": "60000"})[0] == 200
        assert server.ask("/score", {"rows": [{}]}, {"Deadline-Ms": "nan"})[0] == 400


def test_a_failure_of_the_model_answers_every_request(server, monkeypatch):
    monkeypatch.setattr(Scorer, "run", lambda *_: 1 / 0)
    assert [status for status, _ in all_at_once(server, [{"rows": [{}]}] * 3)] == [500] * 3
    monkeypatch.undo()
    assert server.ask("/score", {"rows": [{}]})[0] == 200


def test_without_a_version_it_is_live_but_not_ready():
    with ThreadedServer(Model()) as server:
        assert server.ask("/v2/health/live")[0] == 200
        assert server.ask("/v2/health/ready")[0] == server.ask("/score", {"rows": []})[0] == 503


def test_a_token_guards_all_but_the_health_checks(model):
    with ThreadedServer(model, token=TOKEN) as server:
        assert server.ask("/v2/health/live")[0] == server.ask("/v2/health/ready")[0] == 200
        for path in ("/score", "/v2/models/bidloop/infer", "/v2", "/manifest", "/metrics"):
            for wrong in ("", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é"):
                assert server.ask(path, None, {"Authorization": wrong})[0] == 401
        assert server.ask("/score", {"rows": []}, {"Authorization": f"Bearer {TOKEN}"})[0] == 200


def test_a_token_is_required_off_loopback():
    for host in ("0.0.0.0", "::", "", "scorer.example"):
        with pytest.raises(InputError, match="BIDLOOP_SERVE_TOKEN"):
            ServerSettings(host=host)
    with pytest.raises(InputError, match="at least 16"):
        ServerSettings(token="short")
    assert ServerSettings(host="::1").token is None
    assert TOKEN not in repr(ServerSettings(host="0.0.0.0", token=TOKEN))
