"""The parts of the live loop that need no broker."""

import json
import logging
from types import SimpleNamespace

import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from kafka.partitioner.default import murmur2

from agents.live.cut_topic import CutAssembler, CutName
from agents.live.learning import thin_out
from agents.live.observing.log_lines import log_to_stderr
from state.checkpoints import Checkpoint
from streams.durations import DAY, HOUR, MINUTE
from streams.frames import Kind, LogSlice
from streams.kafka.partitioning import partition_of
from streams.kafka.replay import stretches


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
    sent, tick = [], -2
    for stretch in stretches(logs, size):
        received = stretch.frames[Kind.CLICK]["received"].to_list()
        assert received == [time for time in times if tick < time <= stretch.until]
        sent, tick = sent + received, stretch.until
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

    assembler = CutAssembler(newer_than=CutName(0, 10))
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
