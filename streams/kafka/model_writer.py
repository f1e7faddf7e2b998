"""The writing side of the model topic. Only the publisher uses it."""

import json
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from kafka import KafkaConsumer, KafkaProducer, TopicPartition

from bidloop_contract.kafka.model_topic import (
    CANARY_KEY,
    CHUNK_BYTES,
    CURRENT_KEY,
    EXPERIMENT_KEY,
    FOLLOWING_HEADER,
    HELD_KEY,
    SERVICE_KEY,
    TRIALS_KEY,
    ModelReader,
    PublisherRecord,
    chunk_key,
    manifest_key,
)
from bidloop_contract.models.experiment import Canary, Experiment
from bidloop_contract.models.manifest import Version

_MARKER_WAIT_S = 5.0
_RECORDS_KEPT = 20
_SERVED_KEPT = 100
_CHUNKS_IN_FLIGHT = 16
_FIRST_CHUNK_BYTES = 32 * 1024
"""Every reader downloads this one, of every version."""


class ModelWriter:
    """Publishes versions and moves `current`. Thread-safe; a call returns once Kafka has it all.

    The order of the records keeps the topic usable wherever a crash cuts them off. With a
    `transactional_id`, opening a writer also fences the one before it. After a `KafkaError`,
    open a new writer.
    """

    def __init__(
        self,
        topic: str,
        client: Mapping[str, Any],
        *,
        keep: int = 5,
        transactional_id: str | None = None,
    ) -> None:
        self._topic = topic
        self._keep = keep
        self._last_offset, self._consumer = -1, None
        self._transactional = transactional_id is not None
        self._lock = threading.Lock()
        self._producer = KafkaProducer(
            **client, transactional_id=transactional_id, allow_auto_create_topics=False
        )
        try:
            if self._transactional:
                self._producer.init_transactions()
                self._consumer = KafkaConsumer(**client, isolation_level="read_committed")
            with ModelReader(topic, client) as reader:
                reader.catch_up()
            self.catalog = reader.catalog
            service = self.catalog.service
            if service.served and service.served[-1] != self.catalog.current:
                with self._step():  # the last writer died just before it moved `current`
                    self._point_to(service.served[-1], service)
            if self.catalog.canary and not self.catalog.on_trial:
                with self._step():
                    self._send({CANARY_KEY: None})
        except BaseException:
            self.close()
            raise

    @property
    def next_version(self) -> int:
        """A number above that of every whole or served version."""
        known = self.catalog
        return max([0, *known.manifests, *known.unreadable, *known.service.served]) + 1

    def publish(
        self,
        version: Version,
        *,
        snapshot: tuple[int, int] | None = None,
        trial: Canary | None = None,
    ) -> None:
        """Write a version, put it in service unless another is pinned, and remove old ones.

        With `trial` it becomes the canary instead, if there is a version to try it against.
        """
        version.verify_checksum()
        number = version.manifest.version
        with self._lock:
            known = self.catalog.manifests.get(number)
            written = known is not None and known.sha256 == version.manifest.sha256
            service = self.catalog.service
            if not written and (number in service.served or number < service.rolled_back_below):
                raise ValueError(f"version {number} is taken. Use `next_version`")
            is_newest = number >= self.next_version - 1
            with self._step():
                if not (written and self.catalog.is_whole(number)):
                    self._write_version(version)
                service = service.model_copy(update={"last_cut": snapshot} if snapshot else {})
                # A repeat after a crash must not bring back a version that was rolled back.
                if service.pinned is None and is_newest and number >= service.rolled_back_below:
                    self._release(number, service, trial)
                else:
                    self._note(service)
                self._remove_old()

    def end_trial(self, promoted: bool, record: Mapping[str, Any]) -> None:
        """Put the canary in service, or out of it for good."""
        with self._lock:
            if trial := self.catalog.on_trial:
                service = self.catalog.service
                with self._step():
                    if promoted:
                        self._point_to(trial.version, service)
                    else:
                        self._note(
                            service.model_copy(update={"rolled_back_below": trial.version + 1})
                        )
                    self._close_trial({**record, "promoted": promoted})

    def set_experiment(self, experiment: Experiment | None) -> None:
        with self._lock:
            if experiment != self.catalog.experiment or self.catalog.experiment_problem:
                value = experiment.model_dump_json().encode() if experiment else None
                with self._step():
                    self._send({EXPERIMENT_KEY: value})

    def pin(self, number: int) -> None:
        """Put a version in service, and keep it there until `unpin`."""
        with self._lock:
            if not self.catalog.is_whole(number):
                raise ValueError(f"version {number} is not on the model topic")
            if self.catalog.pinned != number:
                changes = {"pinned": number, "rolled_back_below": self.next_version}
                with self._step():
                    self._point_to(number, self.catalog.service.model_copy(update=changes))
                    if canary := self.catalog.canary:
                        reason = f"version {number} was pinned"
                        self._close_trial({"promoted": canary.version == number, "reason": reason})

    def unpin(self, trial: Canary | None = None) -> None:
        """Release the newest version that came after the pin, or else the next one to come."""
        with self._lock:
            service = self.catalog.service
            if service.pinned is not None:
                since = (n for n in self.catalog.manifests if n >= service.rolled_back_below)
                with self._step():
                    unpinned = service.model_copy(update={"pinned": None})
                    self._release(max(since, default=service.pinned), unpinned, trial)

    def hold(self, record: Mapping[str, Any]) -> None:
        """Note a candidate that the gate held back, for `bidloop models list`."""
        with self._lock:
            if record not in self.catalog.held:
                held = [*self.catalog.held, dict(record)][-_RECORDS_KEPT:]
                with self._step():
                    self._send({HELD_KEY: json.dumps(held).encode()})

    def close(self) -> None:
        if self._consumer:
            self._consumer.close(autocommit=False, timeout_ms=1000)
        self._producer.close(timeout=5)

    @contextmanager
    def _step(self) -> Iterator[None]:
        if self._transactional:
            self._producer.begin_transaction()
        yield
        if self._transactional:
            self._producer.commit_transaction()
            self._wait_until_readable()

    def _wait_until_readable(self) -> None:
        """Kafka confirms a commit before it writes the marker that lets readers see it."""
        partition, deadline = TopicPartition(self._topic, 0), time.monotonic() + _MARKER_WAIT_S
        while self._consumer and time.monotonic() < deadline:
            if self._consumer.end_offsets([partition])[partition] > self._last_offset:
                return
            time.sleep(0.01)

    def _send(self, records: Mapping[str, bytes | None], **headers: bytes) -> None:
        sent = {
            key: self._producer.send(self._topic, value, key.encode(), [*headers.items()], 0)
            for key, value in records.items()
        }
        for key, future in sent.items():
            self._last_offset = future.get().offset
            self.catalog.apply(key, records[key], self._last_offset)

    def _write_version(self, version: Version) -> None:
        number = version.manifest.version
        self._remove(number)  # what a writer that died left under this number
        starts = [0, *range(_FIRST_CHUNK_BYTES, len(version.onnx), CHUNK_BYTES), len(version.onnx)]
        first, *rest = (
            (chunk_key(number, index), version.onnx[start:end])
            for index, (start, end) in enumerate(pairwise(starts))
        )
        # Without a transaction, a crash could leave other records at the offsets that follow.
        headers = {FOLLOWING_HEADER: str(len(rest)).encode()} if self._transactional else {}
        self._send(dict([first]), **headers)
        for at in range(0, len(rest), _CHUNKS_IN_FLIGHT):
            self._send(dict(rest[at : at + _CHUNKS_IN_FLIGHT]))
        manifest = version.manifest.model_copy(update={"chunks": len(rest) + 1, "experiment": None})
        self._send({manifest_key(number): manifest.model_dump_json().encode()})

    def _release(self, number: int, service: PublisherRecord, trial: Canary | None) -> None:
        canary = self.catalog.on_trial
        if canary and canary.version != number:
            self._close_trial({"promoted": False, "reason": f"version {number} replaced it"})
        if trial is None or self.catalog.current in (None, number):
            self._point_to(number, service)
            return
        self._note(service)
        if self.catalog.on_trial is None:
            canary = trial.model_copy(update={"version": number})
            self._send({CANARY_KEY: canary.model_dump_json().encode()})

    def _close_trial(self, record: Mapping[str, Any]) -> None:
        if canary := self.catalog.canary:
            trials = [*self.catalog.trials, {"version": canary.version, **record}][-_RECORDS_KEPT:]
            self._send({TRIALS_KEY: json.dumps(trials).encode(), CANARY_KEY: None})

    def _note(self, service: PublisherRecord) -> None:
        if service != self.catalog.service:
            self._send({SERVICE_KEY: service.model_dump_json().encode()})

    def _point_to(self, number: int, service: PublisherRecord) -> None:
        served = [*(n for n in service.served if n < number), number][-_SERVED_KEPT:]
        self._note(service.model_copy(update={"served": served}))
        if number != self.catalog.current:
            self._send({CURRENT_KEY: json.dumps({"version": number}).encode()})

    def _remove_old(self) -> None:
        known = self.catalog
        newest = sorted([*known.manifests, *known.unreadable], reverse=True)[: max(self._keep, 1)]
        needed = {*newest, known.current, known.previous, known.pinned, *known.named}
        for number in known.numbers() - needed:
            self._remove(number)

    def _remove(self, number: int) -> None:
        # The manifest goes first, so that no reader takes the rest for a whole version.
        if number in self.catalog.manifests or number in self.catalog.unreadable:
            self._send({manifest_key(number): None})
        indexes = self.catalog.chunk_offsets.get(number, {})
        self._send({chunk_key(number, index): None for index in indexes})
