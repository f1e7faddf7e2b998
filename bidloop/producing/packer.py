"""Gathers a `Producer`'s events for a moment, and sends them many to a record."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from bidloop.config import Config
from streams.decoding.codec import Decoder
from streams.decoding.packing import homes_of, packed
from streams.frames import Kind

_WAIT_S = 0.2
_MOST_BYTES = 8 << 20


class Packer:
    def __init__(
        self, config: Config, producer: Any, fail: Callable[[BaseException], None]
    ) -> None:
        """`fail` is called about once for each event that Kafka does not take."""
        self._kafka, self._producer, self._fail = config.kafka, producer, fail
        by_user = config.attributes_live()
        self._decoders = {kind: Decoder(config, kind, by_user=by_user) for kind in config.kinds()}
        self._waiting: dict[Kind, list[bytes]] = defaultdict(list)
        self._bytes, self._lock = 0, threading.RLock()
        for decoder in self._decoders.values():  # compiles, before any event waits for that
            decoder.decode([b'{"id":"a","time":"2025-01-01T00:00:00Z"}'], [0], [0], "")

    def add(self, kind: Kind, event: bytes) -> None:
        """`event` is the JSON of one that has passed every check."""
        with self._lock:
            if not self._waiting:
                threading.Timer(_WAIT_S, self.flush).start()
            self._waiting[kind].append(event)
            self._bytes += len(event)
            if self._bytes > _MOST_BYTES:
                self.flush()

    def flush(self) -> None:
        """Hand every event so far to the producer."""
        with self._lock:
            waiting, self._waiting, self._bytes = self._waiting, defaultdict(list), 0
            for kind, events in waiting.items():
                try:
                    self._send(kind, events)
                except Exception as error:  # nobody would hear of it from the timer's thread
                    self._fail_all(len(events), error)

    def _send(self, kind: Kind, events: list[bytes]) -> None:
        topic, now = self._kafka.input_topic(kind), np.full(len(events), time.time_ns() // 1000)
        frame, rejections = self._decoders[kind].decode(events, range(len(events)), now, topic)
        for rejection in rejections:
            self._fail(ValueError(rejection.problem))
        homes = homes_of(frame, len(self._producer.partitions_for(topic)))
        for home in np.unique(homes).tolist():
            share = frame.filter(pl.Series(homes == home))
            records = list(packed(share))
            for record in records:
                sent = self._producer.send(topic, record, partition=home)
                sent.add_errback(self._fail_all, -(-len(share) // len(records)))

    def _fail_all(self, count: int, error: BaseException) -> None:
        for _ in range(count):
            self._fail(error)
