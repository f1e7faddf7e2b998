"""Sending logs to Kafka in order of arrival, with watermarks, so that no event comes late."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import polars as pl

from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.config.sources import Sources
from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka.cluster import Cluster
from bidloop_contract.limits import MAX_RECORD_BYTES
from streams.activity import Activity
from streams.decoding.codec import encode
from streams.decoding.packing import send_packed
from streams.examples import NEVER
from streams.frames import Logs, LogSlice, Rejection
from streams.kafka.activity_topic import send_activity
from streams.kafka.marks import MARK_KEY, BadRow, Watermark
from streams.kafka.outbox import Outbox
from streams.kafka.partitioning import partition_of
from streams.kafka.reports import ReplayReport, read_report, send_report

_STRETCH_EVENTS = 50_000


@dataclass
class Replayed:
    sent: dict[Kind, int] = field(default_factory=dict)
    bad_rows: int = 0
    passed_over: int = 0
    """Events at or before `after`."""
    after: int | None = None
    """Where an earlier replay ended, or where the caller asked to start."""


def replay(
    logs: Logs,
    sources: Sources,
    kafka: KafkaSettings,
    *,
    after: int | None = None,
    until: int | None = None,
    rate: float | None = None,
    packed: bool = False,
    progress: Callable[[float], None] = lambda share: None,
    depersonalise: Callable[[pl.DataFrame], pl.DataFrame] | None = None,
    labels: Activity | None = None,
) -> Replayed:
    """Send what was received in (`after`, `until`], at most `rate` events a second.

    With `packed`, many events share a record.
    `depersonalise` is for a re-keyed topic, which is ours and must hold nothing personal.

    Each stretch is one transaction with its ticks, so a replay that is cut off, or run twice,
    goes on after the last stretch and sends nothing again.
    """
    with closing(Outbox(kafka, "replay", linger_ms=50, batch_size=1 << 18)) as outbox:
        with Cluster(kafka) as cluster:
            earlier = read_report(cluster, ReplayReport) or ReplayReport()
        result = Replayed(dict.fromkeys(sources.kinds(), 0))
        result.after = max((t for t in (after, earlier.until) if t is not None), default=None)
        size = _STRETCH_EVENTS if rate is None else max(1, min(_STRETCH_EVENTS, round(rate / 2)))
        started, reached = time.monotonic(), None
        for stretch in stretches(logs, size, until):
            frames, rejections = stretch.frames, stretch.rejections
            if result.after is not None:
                frames = {k: f.filter(pl.col("received") > result.after) for k, f in frames.items()}
                result.passed_over += _count(stretch.frames) - _count(frames)
            if result.after is None or stretch.until is None or stretch.until > result.after:
                since = result.after if reached is None else reached
                is_first, reached = reached is None, stretch.until
                with outbox.transaction():
                    if is_first and reached is not None:  # or its events would pass for live ones
                        _send_watermarks(outbox, sources, kafka, Watermark(until=NEVER))
                    _send_events(outbox, sources, kafka, frames, depersonalise, packed)
                    if labels and reached is not None:
                        due = (labels.due <= reached) & (since is None or labels.due > since)
                        send_activity(
                            outbox, kafka, labels[due], sources.profilers(kafka.partitions)
                        )
                    _send_bad_rows(outbox, kafka, rejections)
                    if reached is not None:
                        _send_watermarks(outbox, sources, kafka, Watermark(until=reached))
                for kind, frame in frames.items():
                    result.sent[kind] += len(frame)
                result.bad_rows += len(rejections)
            progress(stretch.progress)
            if rate:
                time.sleep(max(0, started + sum(result.sent.values()) / rate - time.monotonic()))
        if reached is not None:
            with outbox.transaction():
                _send_watermarks(outbox, sources, kafka, Watermark(until=reached, last=True))
    return result


def stretches(logs: Logs, size: int, end: int | None = None) -> Iterator[LogSlice]:
    """The logs in slices of about `size` events, each with exactly the events up to its `until`."""
    held: dict[Kind, pl.DataFrame] = {}
    rejections: list[Rejection] = []
    reached, shown = None, 0.0
    for piece in logs:
        rejections += piece.rejections
        for kind, frame in piece.frames.items():
            held[kind] = pl.concat([held[kind], frame], how="diagonal") if kind in held else frame
        if piece.until is None:
            continue
        last = piece.until if end is None else min(piece.until, end)
        times = pl.concat([pl.Series([last]), *(f["received"] for f in held.values())]).sort()
        limits = sorted({*times.filter(times < last)[size - 1 :: size].to_list(), last})
        for done, limit in enumerate(limits, 1):
            cuts = {kind: f["received"].search_sorted(limit, "right") for kind, f in held.items()}
            frames = {kind: held[kind][:cut] for kind, cut in cuts.items()}
            held = {kind: held[kind][cut:] for kind, cut in cuts.items()}
            share = shown + (piece.progress - shown) * done / len(limits)
            # Bad rows have no time. They go at their piece's end, however the piece is cut up.
            due, rejections = (rejections, []) if limit == piece.until else ([], rejections)
            yield LogSlice(frames, limit, due, share)
            reached = limit
        shown = piece.progress
        if last == end:
            return
    if rejections:
        yield LogSlice({}, reached, rejections, 1.0)


def _count(frames: Mapping[Kind, pl.DataFrame]) -> int:
    return sum(map(len, frames.values()))


def _send_events(
    outbox: Outbox,
    sources: Sources,
    kafka: KafkaSettings,
    frames: Mapping[Kind, pl.DataFrame],
    depersonalise: Callable[[pl.DataFrame], pl.DataFrame] | None,
    packed: bool,
) -> None:
    # Records get the time of now. With the log's own times, retention would delete them at once.
    for kind, frame in frames.items():
        topic, ours = kafka.keyed_topic(kind), f"{kind}s" in kafka.rekey
        # JSON has no field for an attributed conversion's auction.
        if packed or ours or "key" in frame:
            plain = depersonalise(frame) if ours and depersonalise else frame
            send_packed(outbox, topic, plain, kafka.partitions)
            continue
        values = encode(frame, kind, sources.feature_names())
        keys = frame["id"].cast(pl.Binary).to_list()
        partitions = partition_of(frame["id"], kafka.partitions).tolist()
        for value, key, partition in zip(values, keys, partitions, strict=True):
            # A row at the limit outgrows it as JSON. Cut off, it is rejected and counted.
            outbox.send(topic, value[: MAX_RECORD_BYTES + 1], key, partition=partition)


def _send_bad_rows(outbox: Outbox, kafka: KafkaSettings, rejections: Sequence[Rejection]) -> None:
    for row in rejections:
        mark = BadRow.model_validate(vars(row))
        outbox.send(kafka.keyed_topic(row.kind), mark.model_dump_json().encode(), MARK_KEY)


def _send_watermarks(
    outbox: Outbox, sources: Sources, kafka: KafkaSettings, set_watermark: Watermark
) -> None:
    value = set_watermark.model_dump_json().encode()
    for kind in sources.kinds():
        for partition in range(kafka.partitions):
            outbox.send(kafka.keyed_topic(kind), value, MARK_KEY, partition=partition)
    send_report(outbox, kafka, ReplayReport(until=set_watermark.until))
