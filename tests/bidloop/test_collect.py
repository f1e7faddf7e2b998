"""`bidloop collect` and `bidloop.Producer`, against a real broker."""

import gzip
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
import uuid
from base64 import urlsafe_b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from functools import partial
from http.client import HTTPConnection

import polars as pl
import psutil
import pytest
from click.testing import CliRunner

import bidloop
from bidloop.bidder import openrtb
from bidloop.cli import cli
from bidloop.config import load_config
from bidloop.http.collecting import route_token
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka.cluster import Cluster
from streams.decoding.codec import Decoder
from streams.kafka.partitioning import partition_of
from tests.support.kafka import Broker, free_port, wait_for
from tests.support.logs import filled, micros

pytestmark = [pytest.mark.kafka, pytest.mark.slow]

TOKEN = "0123456789abcdef"
T = "2024-03-20T10:00:00Z"
CONFIG = """
[impressions]
features = ["os", "size", "creative"]
numeric = ["floor"]
[clicks]
id = "auction"
time = "ts"
[conversions]
[currencies]
USD = 1
EUR = 2
[kafka]
brokers = ["{}"]
prefix = "collect-{}"
"""


def write_config(folder, address):
    (folder / "bidloop.toml").write_text(CONFIG.format(address, uuid.uuid4().hex))
    return folder / "bidloop.toml"


def stored(config_path, kind):
    """The topic's events as a joiner reads them, by id."""
    config = load_config(config_path)
    with Cluster(config.kafka) as cluster:
        partitions = cluster.partitions(config.kafka.input_topic(kind))
        records = [record for partition in partitions for record in cluster.read_all(partition)]
    values, times = [r.value for r in records], [r.timestamp * 1000 for r in records]
    frame, rejections = Decoder(config, kind).decode(values, range(len(values)), times, "")
    assert rejections == []
    assert frame["id"].cast(pl.Binary).to_list() == [record.key for record in records]
    assert partition_of(frame["id"], 4).tolist() == [record.partition for record in records]
    return {event["id"]: event for event in filled(frame)}


class Collector:
    def __init__(self, config, process, port):
        self.config, self.process, self.port = config, process, port

    def ask(self, path, body=None, token=TOKEN, headers=()):
        headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
        body = json.dumps(body) if isinstance(body, dict | list) else body
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("GET" if body is None else "POST", path, body, headers)
            answer = connection.getresponse()
            is_json = "json" in answer.getheader("Content-Type")
            return answer.status, json.loads(answer.read()) if is_json else answer.read().decode()
        except ConnectionRefusedError:
            assert self.process.poll() is None
            return None, None
        finally:
            connection.close()


@contextmanager
def collecting(config, timeout, **options):
    port = free_port()
    command = [sys.executable, "-m", "bidloop", "collect", config, f"--port={port}"]
    environment = os.environ | {"BIDLOOP_COLLECT_TOKEN": TOKEN}
    command.append(f"--timeout={timeout}")
    with subprocess.Popen(command, env=environment, **options) as process:
        try:
            yield Collector(config, process, port)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def service(broker, tmp_path_factory):
    with collecting(write_config(tmp_path_factory.mktemp("collect"), broker), 30) as running:
        wait_for(lambda: running.ask("/health")[0] == 200, "the collector")
        yield running


def test_it_does_not_start_without_a_token(tmp_path):
    command = [sys.executable, "-m", "bidloop", "collect", write_config(tmp_path, "127.0.0.1:1")]
    environment = os.environ | {"BIDLOOP_COLLECT_TOKEN": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, "BIDLOOP_COLLECT_TOKEN" in done.stderr) == (2, True)


def test_events_are_mapped_stamped_and_stored_before_the_answer(service):
    before = time.time() * 1e6
    lines = f'{{"auction": "c1", "ts": "{T}", "received": "{T}"}}\n{{"id": "c2"}}\n'.encode()
    zipped = service.ask("/clicks", gzip.compress(lines), headers={"Content-Encoding": "gzip"})
    assert zipped == (200, {"written": 2, "skipped": 0})
    own = route_token(TOKEN, "/clicks")
    assert service.ask(f"/clicks?auction=c3&token={own}", token=None)[0] == 200
    assert service.ask("/clicks", "auction=c4&ts=1710928800")[0] == 200
    clicks = stored(service.config, Kind.CLICK)
    assert clicks["c1"]["time"] == clicks["c4"]["time"] == micros(T)
    for stamp in (clicks["c1"]["received"], clicks["c2"]["time"], clicks["c3"]["time"]):
        assert before < stamp < time.time() * 1e6


def test_a_billing_notice_becomes_the_impression_that_the_bidder_scored(service):
    imp = {"id": "1", "banner": {"w": 300, "h": 250}, "bidfloor": 0.5}
    (offer,) = openrtb.read_request({"id": "r&1", "imp": [imp], "device": {"os": "iOS"}})
    url = openrtb.billing_url("", TOKEN, offer, campaign="spring", creative="a b+é")
    assert service.ask(url.replace("${AUCTION_PRICE}", "AUDIT"), token=None)[1]["skipped"] == 1
    url = url.replace("${AUCTION_PRICE}", "2.0").replace("${AUCTION_CURRENCY}", "EUR")
    assert service.ask(url, token=None) == (200, {"written": 1, "skipped": 0})
    event = stored(service.config, Kind.IMPRESSION)["r&1:1"]
    assert (event["campaign"], event["price"]) == ("spring", 0.004)
    features = [event[f"features.{name}"] for name in ("os", "size", "creative", "floor")]
    assert features == ["ios", "300x250", "a b+é", 0.5]


def test_a_url_from_a_bid_shows_no_secret_and_writes_only_its_own_impression(service, monkeypatch):
    imp = {"id": "1", "qty": {"multiplier": 2.5}}
    (offer,) = openrtb.read_request({"id": "own", "imp": [imp], "user": {"id": "user-77"}})
    url = openrtb.billing_url("", TOKEN, offer).replace("${AUCTION_PRICE}", "2")
    url = url.replace("${AUCTION_CURRENCY}", "USD")
    notice = re.search("notice=([^&]*)", url)[1]
    assert not re.search(
        f"{TOKEN}|user-77".encode(), url.encode() + urlsafe_b64decode(notice + "==")
    )

    forged = "id=forged&auction=forged&clickid=forged&value=9&user=other&campaign=other"
    for route in ("impressions", "clicks", "conversions", "appsflyer", "adjust", "metrics"):
        assert (
            service.ask(f"/{route}?notice={notice}&token={notice}&{forged}", token=notice)[0] == 401
        )
    altered = notice[:40] + ("B" if notice[40] == "A" else "A") + notice[41:]
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: 1e9)
        expired = openrtb.billing_url("", TOKEN, offer)
    strangers = openrtb.billing_url("", TOKEN[::-1], offer)
    for bad in (url.replace(notice, altered), url.replace(notice, ""), expired, strangers):
        assert service.ask(f"{bad}&{forged}", token=None)[0] == 401
    body = json.dumps([{"id": "forged", "bidloop": 1}] * 2)
    assert service.ask(f"{url}&{forged}", body, token=None) == (200, {"written": 1, "skipped": 0})

    events = stored(service.config, Kind.IMPRESSION)
    assert (events["own:1"]["user"], events["own:1"]["price"]) == ("user-77", 0.005)
    assert "campaign" not in events["own:1"]
    assert not any("forged" in stored(service.config, kind) for kind in Kind)


def test_a_notice_carries_a_refusal_of_consent_and_a_test_is_not_billed(service):
    request = {"id": "eu", "imp": [{"id": "1"}], "user": {"id": "ann"}, "regs": {"gdpr": 1}}
    for own, written in ((request, 1), (request | {"id": "trial", "test": 1}, 0)):
        url = openrtb.billing_url("", TOKEN, *openrtb.read_request(own)).partition("&price")[0]
        assert service.ask(url, token=None)[1]["written"] == written
    event = stored(service.config, Kind.IMPRESSION)["eu:1"]
    assert (event["consent"], event.get("user")) == (False, None)


def test_a_token_in_a_url_opens_only_its_own_route(service):
    printed = CliRunner(env={"BIDLOOP_COLLECT_TOKEN": TOKEN}).invoke(
        cli, ["collect", str(service.config), "--token-for", "adjust"]
    )
    own, session = printed.output.strip(), "activity_kind=session&click_id=a&id=a"
    assert service.ask(f"/adjust?token={own}&{session}", token=None)[0] == 200
    assert service.ask(f"/conversions?token={own}&{session}", token=None)[0] == 401
    assert service.ask(f"/appsflyer?{session}", token=own)[0] == 401
    status, said = service.ask(f"/adjust?token={TOKEN}&{session}", token=None)
    assert (status, "--token-for" in said["error"]) == (401, True)


def test_postbacks(service):
    flyer = "/appsflyer?event_time=2024-03-20+10:00:00.000&event_name=buy&event_revenue_USD=3"
    adjust = "/adjust?created_at=1710928800&revenue=250&revenue_float=2.5&currency=EUR&click_id="
    assert service.ask(f"{flyer}&clickid=f1&blocked_reason=")[1]["written"] == 1
    assert service.ask(f"{flyer}&clickid=f2&blocked_reason=bots")[1]["skipped"] == 1
    assert service.ask(f"{adjust}j1&activity_kind=event")[1]["written"] == 1
    assert service.ask(f"{adjust}j2&activity_kind=session")[1]["skipped"] == 1
    assert service.ask(f"{adjust}j3")[0] == 400
    assert service.ask(f"{adjust}{{click_id}}&activity_kind=event")[0] == 400
    orders = stored(service.config, Kind.CONVERSION)
    found = {id: (order["time"], order["value"]) for id, order in orders.items()}
    assert found == {"f1": (micros(T), 3), "j1": (micros(T), 5)}


def test_a_refused_request_writes_nothing_and_takes_little_memory(service):
    good, zipped = {"id": "no"}, {"Content-Encoding": "gzip"}
    bomb = gzip.compress(bytes(300 << 20))
    memory = psutil.Process(service.process.pid).memory_info().rss
    for status, problem, request in [
        (401, "token", {"body": good, "token": None}),
        (401, "token", {"body": good, "token": TOKEN[::-1]}),
        (400, 'record 2: column "time"', {"body": [good, good | {"time": "?"}]}),
        (400, "currency JPY", {"body": good | {"value": 1, "currency": "JPY"}}),
        (400, "not valid JSON", {"body": "{"}),
        (400, "not UTF-8", {"body": b"id=\xff"}),
        (400, "given twice", {"body": "id=no&id=yes"}),
        (400, "nested", {"body": "[" * 100_000}),
        (400, "gzip", {"body": gzip.compress(b"id=no")[:-4], "headers": zipped}),
        (413, "1,000 records", {"body": [good] * 1001}),
        (413, "1 MiB", {"body": " " * (2**20 + 1)}),
        (413, "1 MiB", {"body": bomb, "headers": zipped}),
        (415, "gzip", {"body": good, "headers": {"Content-Encoding": "br"}}),
    ]:
        answer = service.ask("/conversions", **request)
        assert (answer[0], problem in answer[1]["error"]) == (status, True), answer
    assert psutil.Process(service.process.pid).memory_info().rss - memory < 100 << 20
    assert "no" not in stored(service.config, Kind.CONVERSION)


def test_requests_that_come_together_get_their_own_answers(service):
    bodies = [{"auction": f"m{n}", "ts": "?" if n % 3 == 0 else T} for n in range(90)]
    with ThreadPoolExecutor(16) as pool:
        statuses = [answer[0] for answer in pool.map(lambda b: service.ask("/clicks", b), bodies)]
    assert statuses == [400, 200, 200] * 30
    found = {id for id in stored(service.config, Kind.CLICK) if id.startswith("m")}
    assert found == {f"m{n}" for n in range(90) if n % 3}


def test_silent_connections_do_not_stop_it_and_refusals_are_logged_and_counted(broker, tmp_path):
    few_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (1024, 1024))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        options = {
            "preexec_fn": few_files,
            "stderr": stack.enter_context((tmp_path / "log").open("w")),
        }
        service = stack.enter_context(collecting(write_config(tmp_path, broker), 30, **options))
        wait_for(lambda: service.ask("/health")[0] == 200, "the collector")
        proxy = stack.enter_context(closing(HTTPConnection("127.0.0.1", service.port, timeout=60)))

        def health_by_proxy():
            proxy.request("GET", "/health")
            return json.load(proxy.getresponse())

        health_by_proxy()
        for _ in range(1100):
            stack.enter_context(socket.create_connection(("127.0.0.1", service.port), 60))
        assert service.ask("/clicks?auction=heard")[0] == 200
        assert health_by_proxy() == {"kafka": True}
        for _ in range(3):
            service.ask(f"/clicks?auction=a&ts=never&token={TOKEN}")
        assert (service.ask("/metrics", token=None)[0], service.ask(f"/{TOKEN}")[0]) == (401, 404)
        metrics = service.ask("/metrics")[1]
    assert service.process.returncode == 0
    assert 'responses_total{route="/clicks",status="400"} 3.0' in metrics
    assert float(re.search(r"^\w+evicted_total (.*)", metrics, re.MULTILINE)[1]) > 800
    log = (tmp_path / "log").read_text()
    assert log.count('/clicks was refused with 400: record 1: column "ts"') == 1
    assert "Traceback" not in log and TOKEN not in log


def test_503_while_kafka_is_away_and_success_once_it_is_back(tmp_path):
    kafka = Broker(tmp_path / "kafka")
    with collecting(write_config(tmp_path, kafka.address), 2) as service:

        def click(id):
            return service.ask("/clicks", {"id": id})[0]

        assert wait_for(lambda: click("early"), "the collector") == 503
        with kafka:
            wait_for(lambda: click("first") == 200, "the first write")
            kafka.process.send_signal(signal.SIGSTOP)
            assert (click("frozen"), service.ask("/health")[0]) == (503, 503)
        assert click("killed") == 503
        with kafka:
            wait_for(lambda: click("again") == 200, "a write after the restart")
            assert {"first", "again"} <= stored(service.config, Kind.CLICK).keys()


def test_the_producer_checks_each_event_and_sends_it_by_its_id(broker, tmp_path):
    config, before = write_config(tmp_path, broker), time.time() * 1e6
    with bidloop.Producer(config) as producer:
        for number in range(20):
            producer.impression(number, {"os": 17, "floor": 0.5, "other": []}, campaign="c")
        producer.click(3, time=datetime.fromisoformat(T))
        producer.conversion(3, event_id="o1", value=10, currency="eur")
        for problem, fields in [
            ("no rate for JPY", {"value": 1, "currency": "JPY"}),
            ('no field "revenue"', {"revenue": 1}),
            ('"value" is not a number', {"value": "ten"}),
            ("without a time zone", {"time": datetime(2024, 3, 20)}),
            ("in the future", {"time": "2099-01-01T00:00:00Z"}),
        ]:
            with pytest.raises(InputError, match=problem):
                producer.conversion("bad", **fields)
    shown = stored(config, Kind.IMPRESSION)
    assert (len(shown), shown["3"]["features.os"], shown["3"]["features.floor"]) == (20, "17", 0.5)
    assert before < shown["3"]["time"] < time.time() * 1e6
    assert stored(config, Kind.CLICK)["3"]["time"] == micros(T)
    assert [order["value"] for order in stored(config, Kind.CONVERSION).values()] == [20]


def test_the_producer_makes_a_retry_known_and_needs_no_rates(broker, tmp_path):
    config = write_config(tmp_path, broker)
    config.write_text(config.read_text().replace("USD = 1\nEUR = 2\n", ""))
    with bidloop.Producer(config) as producer:
        for auction, value in enumerate([5, 5.0, 6]):
            producer.conversion(auction, value=value, currency="jpy")
        producer.conversion(3, value=5, time=T)
    orders = stored(config, Kind.CONVERSION)
    assert orders["0"]["event_id"] == orders["1"]["event_id"] != orders["2"]["event_id"]
    assert ("event_id" in orders["3"], orders["0"]["currency"]) == (False, "JPY")


def test_a_packing_producer_sends_the_same_events_in_few_records(broker, tmp_path):
    def send(producer):
        for number in range(300):
            times = {"time": T, "received": T}
            producer.impression(number, {"os": number % 7, "floor": 0.5}, campaign="c", **times)

    with bidloop.Producer(plain := write_config(tmp_path, broker)) as producer:
        send(producer)
    expected = stored(plain, Kind.IMPRESSION)
    config = load_config(write_config(tmp_path, broker))
    with bidloop.Producer(config, packed=True) as producer, Cluster(config.kafka) as cluster:
        send(producer)
        partitions = cluster.partitions(config.kafka.input_topic(Kind.IMPRESSION))

        def arrived():
            records = [r for partition in partitions for r in cluster.read_all(partition)]
            values, homes = [r.value for r in records], [r.partition for r in records]
            now = [time.time_ns() // 1000] * len(records)
            frame, _ = Decoder(config, Kind.IMPRESSION).decode(values, homes, now, "")
            return len(frame) == 300 and (frame, len(records))

        frame, records = wait_for(arrived, "the events, without a flush")
    assert records < 100 and partition_of(frame["id"], 4).tolist() == frame["position"].to_list()
    for event in filled(frame):
        assert event | {"position": 0} == expected[event["id"]] | {"position": 0}
