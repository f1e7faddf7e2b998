"""The parts of the live loop that need no broker."""

import asyncio
import json
import logging
import shutil
import ssl
import subprocess
from contextlib import suppress
from itertools import chain, repeat
from types import SimpleNamespace

import polars as pl
import pytest
from aiokafka.cluster import ClusterMetadata
from hypothesis import given
from hypothesis import strategies as st
from kafka.partitioner.default import murmur2

from agents.learner.agent import thin_out
from agents.runtime.faust_hooks import Assignor, SliceApp
from agents.runtime.monitoring.log_lines import log_to_stderr
from bidloop.status import gathering
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.durations import DAY, HOUR, MINUTE
from bidloop_contract.events.kinds import Kind
from state.checkpoints import Checkpoint
from streams.frames import LogSlice
from streams.kafka.control import Control
from streams.kafka.partitioning import partition_of
from streams.kafka.replay import stretches
from streams.kafka.reports import JoinerReport, LearnerReport, Reports
from streams.kafka.snapshot_topic import SnapshotAssembler, SnapshotName
from tests.support.needs import need


@given(st.lists(st.text(), max_size=20), st.integers(1, 12))
def test_ids_go_where_kafkas_own_producer_puts_them(ids, partitions):
    expected = [(murmur2(id_.encode()) & 0x7FFFFFFF) % partitions for id_ in ids]
    assert partition_of(pl.Series(ids, dtype=pl.String), partitions).tolist() == expected


@given(st.lists(st.integers(0, 30), min_size=1).map(sorted), st.integers(1, 9), st.integers(1, 9))
def test_a_stretch_holds_exactly_the_events_between_two_ticks(times, read_size, size):
    logs = [
        LogSlice(
            {Kind.CLICK: pl.DataFrame({"received": times[at : at + read_size]})},
            times[at + read_size] - 1 if at + read_size < len(times) else times[-1],
        )
        for at in range(0, len(times), read_size)
    ]
    sent, set_watermark = [], -2
    for stretch in stretches(logs, size):
        received = stretch.frames[Kind.CLICK]["received"].to_list()
        assert received == [time for time in times if set_watermark < time <= stretch.until]
        sent, set_watermark = sent + received, stretch.until
    assert sent == times


def test_checkpoints_stay_few_and_reach_back_as_far_as_asked():
    kept = []
    for clock in range(0, 5 * DAY, 10 * MINUTE):
        kept = thin_out([Checkpoint(rank=(clock,), facts={}, files={}), *kept], DAY)
        assert len(kept) <= 28 and kept[0].rank == (clock,)
    assert DAY <= clock - kept[-1].rank[0] <= DAY + HOUR


def test_only_the_newest_whole_cut_waits_for_the_publisher():
    def chunks(*keys):
        return [SimpleNamespace(key=key.encode(), value=key.encode()) for key in keys]

    assembler = SnapshotAssembler(newer_than=SnapshotName(0, 10))
    assembler.take(chunks("0/20/1/2", "0/10/0/1"))  # a cut without its start, and a repeat
    assert assembler.waiting is None
    assembler.take(chunks("0/30/0/1", "1/30/0/2", "1/30/1/2", "1/40/0/2"))
    assert (assembler.newest, assembler.waiting) == ((1, 30), b"1/30/0/21/30/1/2")


def test_a_secret_that_a_library_logs_is_hidden(monkeypatch, capsys):
    monkeypatch.setenv("BIDLOOP_KAFKA_PASSWORD", 'pass"word')
    monkeypatch.setattr(logging.root, "handlers", [])
    log_to_stderr(as_json=True)
    logging.getLogger("some.library").error("options: %s", 'pass"word')
    logging.captureWarnings(False)
    assert json.loads(capsys.readouterr().err)["message"] == "options: ***"


@pytest.mark.parametrize(
    ("shared", "shares"), [(True, {"a": [0, 2], "b": [1]}), (False, {"a": [0, 1, 2], "b": []})]
)
def test_every_partition_is_assigned_while_the_broker_knows_no_topic(shared, shares):
    rule = Assignor({"clicks": 3}, shared=shared)
    assigned = rule.assign(ClusterMetadata(), dict.fromkeys("ba", rule.metadata(["clicks"])))
    assert {m: [p.partition for p in own.partitions()] for m, own in assigned.items()} == shares


def test_the_environment_does_not_configure_faust(tmp_path, monkeypatch):
    for prefix in ("", "SHOP_"):
        monkeypatch.setenv(f"{prefix}APP_VERSION", "1.4.2")
        monkeypatch.setenv(f"{prefix}BROKER_URL", "redis://127.0.0.1:1")
        monkeypatch.setenv(f"{prefix}WEB_PORT", "tcp://127.0.0.1:1")
    monkeypatch.setenv("APP_ENV_PREFIX", "SHOP")

    async def settings():
        return SliceApp(KafkaSettings(), "joiner", tmp_path, None, None, 1.0).conf

    found = asyncio.run(settings())
    assert (found.id, str(found.broker[0])) == ("bidloop.joiner", "kafka://127.0.0.1:9092")


def test_a_private_ca_needs_no_key_usage_and_host_names_are_still_checked(tmp_path, monkeypatch):
    need(shutil.which("openssl"), "a certificate needs openssl")
    for request in (
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=broker -keyout broker.key -out broker.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=DNS:broker -addext basicConstraints=CA:FALSE",
    ):
        command = f"openssl req -x509 -newkey rsa:2048 -nodes {request}".split()
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    brokers = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    brokers.load_cert_chain(tmp_path / "broker.pem", tmp_path / "broker.key")
    strict = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    strict.verify_flags |= ssl.VERIFY_X509_STRICT  # the default from Python 3.13 on
    monkeypatch.setattr(ssl, "create_default_context", lambda cafile: strict)
    ours = KafkaSettings(tls=True, ca_file=tmp_path / "ca.pem").client_options()["ssl_context"]

    def greet(host):
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = ours.wrap_bio(down, up, server_hostname=host)
        for side in (client, brokers.wrap_bio(up, down, server_side=True)) * 3:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return client.getpeercert()

    assert greet("broker")["subjectAltName"] == (("DNS", "broker"),)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        greet("stranger")


@pytest.mark.parametrize(("offset", "caught_up"), [(5, True), (0, False)])
def test_a_joiner_that_restarts_while_status_waits_is_not_caught_up(monkeypatch, offset, caught_up):
    def reports(offset, learned):
        joiner = JoinerReport(offsets={"clicks": {0: offset}}, clock=7)
        return Reports([joiner], LearnerReport(clock=learned), None, None, [], None, [])

    coming = chain([reports(5, learned=3)], repeat(reports(offset, learned=7)))
    monkeypatch.setattr(gathering, "read_reports", lambda *_, **__: next(coming))
    monkeypatch.setattr(gathering, "_PATIENCE_S", 1)
    cluster = SimpleNamespace(ends=lambda partitions: dict.fromkeys(partitions, 5))
    found, _ = gathering._follow(cluster, Control(), {"joiner-0": [("clicks", 0)]}, {})
    assert found is caught_up
