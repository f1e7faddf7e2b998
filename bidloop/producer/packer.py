"""Gathers a `Producer`'s events for a moment, and sends them many to a record."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from kafka.partitioner import murmur2

from bidloop_contract.arrays import Array
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.events.kinds import Kind, feature_column
from bidloop_contract.events.packed import pack_rows
from bidloop_contract.events.schemas import Event

_WAIT_S = 0.2
_MOST_BYTES = 8 << 20

Row = dict[str, Any]


class Packer:
    def __init__(
        self, kafka: KafkaSettings, producer: Any, fail: Callable[[BaseException], None]
    ) -> None:
        """`fail` is called about once for each event that Kafka does not take."""
        self._kafka, self._producer, self._fail = kafka, producer, fail
        self._waiting: dict[Kind, list[Event]] = defaultdict(list)
        self._bytes, self._lock = 0, threading.RLock()

    def add(self, kind: Kind, event: Event, size: int) -> None:
        with self._lock:
            if not self._waiting:
                threading.Timer(_WAIT_S, self.flush).start()
            self._waiting[kind].append(event)
            self._bytes += size
            if self._bytes > _MOST_BYTES:
                self.flush()

    def flush(self) -> None:
        """Hand every event so far to the producer."""
        with self._lock:
            waiting, self._waiting, self._bytes = self._waiting, defaultdict(list), 0
            for kind, events in waiting.items():
                try:
                    self._send(self._kafka.input_topic(kind), events)
                except Exception as error:  # nobody would hear of it from the timer's thread
                    self._fail_all(len(events), error)

    def _send(self, topic: str, events: list[Event]) -> None:
        partitions, now = len(self._producer.partitions_for(topic)), time.time_ns() // 1000
        shares = defaultdict(list)
        for event in events:
            shares[(murmur2(str(event.id).encode()) & 0x7FFFFFFF) % partitions].append(event)
        for partition, share in shares.items():
            records = packed_events(share, now)
            for record in records:
                sent = self._producer.send(topic, record, partition=partition)
                sent.add_errback(self._fail_all, -(-len(share) // len(records)))

    def _fail_all(self, count: int, error: BaseException) -> None:
        for _ in range(count):
            self._fail(error)


def packed_events(events: Sequence[Event], now: int) -> list[bytes]:
    """Those that do not say when they arrived did so `now`."""
    rows = [{"received": now} | _row(event) for event in events]
    return list(pack_rows(len(rows), lambda chosen: _columns(rows[chosen])))


def _row(event: Event) -> Row:
    row = {name: value for name, value in vars(event).items() if value is not None}
    for name, value in row.pop("features", {}).items():
        row[feature_column(name)] = np.float32(value) if isinstance(value, float) else value
    return row


def _columns(rows: Sequence[Row]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name, kind in {name: type(value) for row in rows for name, value in row.items()}.items():
        if any(null := [name not in row for row in rows]):
            arrays[f"{name}/null"] = np.array(null)
        values = [row.get(name, kind()) for row in rows]
        if kind is list:
            arrays[f"{name}/lists"] = _offsets(values)
            values = [item for items in values for item in items]
        if kind in (str, list):
            texts = [text.encode() for text in values]
            arrays[f"{name}/texts"] = _offsets(texts)
            arrays[name] = np.frombuffer(b"".join(texts), np.uint8)
        else:
            arrays[name] = np.array(values)
    return arrays


def _offsets(items: Sequence[Any]) -> Array:
    return np.cumsum([0, *map(len, items)]).astype("<i4")
