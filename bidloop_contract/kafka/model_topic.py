"""The model topic: its keys, what it holds, and how to read a version from it.

docs/model-contract.md is the specification. `streams.kafka.model_writer` is the writing side.
"""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from kafka import KafkaConsumer, TopicPartition
from kafka.errors import KafkaTimeoutError
from pydantic import BaseModel, StrictInt, TypeAdapter, ValidationError

from bidloop_contract.errors import InputError
from bidloop_contract.models.experiment import Canary, Experiment
from bidloop_contract.models.manifest import Manifest, Version, VersionError

CHUNK_BYTES = 512 * 1024
FOLLOWING_HEADER = "following"
"""On a version's first chunk: how many more there are, at the very next offsets."""
CURRENT_KEY = "current"
SERVICE_KEY = "service"
HELD_KEY = "held"
CANARY_KEY = "canary"
TRIALS_KEY = "trials"
EXPERIMENT_KEY = "experiment"

# A seek waits for the fetch in flight, so this bounds the delay of a rollback.
_FETCH_WAIT_MS = 500
_FETCH_BYTES = 64 * 1024  # a chunk still comes whole, but only when it is the next record
_VERSION_KEY = re.compile(r"manifest/([0-9]{1,18})|chunk/([0-9]{1,18})/([0-9]{1,9})")
_RECORDS = TypeAdapter(list[dict[str, Any]])

_log = logging.getLogger(__name__)


def manifest_key(number: int) -> str:
    return f"manifest/{number}"


def chunk_key(number: int, index: int) -> str:
    return f"chunk/{number}/{index}"


def _version_in(current: bytes) -> int:
    return _Current.model_validate_json(current).version


class _Current(BaseModel):
    version: StrictInt


class PublisherRecord(BaseModel):
    """What the publisher must remember besides `current`. Bidders do not need it."""

    served: list[int] = []
    """The versions that were in service, oldest first, without those that were rolled back."""
    pinned: int | None = None
    rolled_back_below: int = 0
    """The first number that was free at the last pin or failed canary. Only a pin puts a lower
    one in service."""
    last_cut: tuple[int, int] | None = None
    """The generation and time of the snapshot that the newest version came from."""


@dataclass
class Catalog:
    """The latest record of each key, with offsets in place of the chunks' bytes."""

    current: int | None = None
    manifests: dict[int, Manifest] = field(default_factory=dict)
    unreadable: dict[int, str] = field(default_factory=dict)
    """Why each of the other manifests could not be read."""
    chunk_offsets: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    service: PublisherRecord = field(default_factory=PublisherRecord)
    held: list[dict[str, Any]] = field(default_factory=list)
    """The gate's records of the latest candidates that stayed back."""
    canary: Canary | None = None
    trials: list[dict[str, Any]] = field(default_factory=list)
    """How the latest canaries ended."""
    experiment: Experiment | None = None
    experiment_problem: str | None = None

    @property
    def on_trial(self) -> Canary | None:
        """The canary, unless its record outlived its promotion or its rollback."""
        lowest = max((self.current or 0) + 1, self.service.rolled_back_below)
        return self.canary if self.canary and self.canary.version >= lowest else None

    @property
    def named(self) -> set[int]:
        """The versions that bidders need beside the current one."""
        in_cells = self.experiment.versions if self.experiment else set()
        return in_cells | ({self.on_trial.version} if self.on_trial else set())

    @property
    def pinned(self) -> int | None:
        return self.service.pinned

    @property
    def previous(self) -> int | None:
        """The version that a rollback returns to."""
        earlier = (n for n in self.service.served if self.current and n < self.current)
        return max((n for n in earlier if self.is_whole(n)), default=None)

    def numbers(self) -> set[int]:
        """Every version of which any record is left."""
        return {*self.manifests, *self.unreadable, *self.chunk_offsets}

    def is_whole(self, number: int) -> bool:
        manifest = self.manifests.get(number)
        if manifest is None or not manifest.chunks:
            return False
        present = self.chunk_offsets.get(number, {})
        return all(index in present for index in range(manifest.chunks))

    def apply(self, key: str, value: bytes | None, offset: int) -> None:
        """Take in one record. A value of None is a tombstone. Unknown keys are ignored."""
        if match := _VERSION_KEY.fullmatch(key):
            if match[1]:
                self._apply_manifest(int(match[1]), value)
            else:
                self._apply_chunk(int(match[2]), int(match[3]), None if value is None else offset)
            return
        try:
            if key == CURRENT_KEY:
                self.current = None if value is None else _version_in(value)
            elif key == SERVICE_KEY:
                self.service = PublisherRecord.model_validate_json(value or b"{}")
            elif key == HELD_KEY:
                self.held = _RECORDS.validate_json(value or b"[]")
            elif key == TRIALS_KEY:
                self.trials = _RECORDS.validate_json(value or b"[]")
            elif key == CANARY_KEY:
                self.canary = None  # also if the new one cannot be read
                self.canary = Canary.model_validate_json(value) if value else None
            elif key == EXPERIMENT_KEY:
                self.experiment = Experiment.model_validate_json(value) if value else None
                self.experiment_problem = None
        except ValidationError:
            if key == EXPERIMENT_KEY:
                self.experiment_problem = "the topic's experiment cannot be read by this release"
            _log.warning('Ignored the unreadable "%s" at offset %d of the model topic', key, offset)

    def _apply_manifest(self, number: int, value: bytes | None) -> None:
        self.manifests.pop(number, None)
        self.unreadable.pop(number, None)
        if value is not None:
            try:
                self.manifests[number] = Manifest.parse(value)
            except VersionError as error:
                self.unreadable[number] = str(error)

    def _apply_chunk(self, number: int, index: int, offset: int | None) -> None:
        offsets = self.chunk_offsets[number]
        if offset is None:
            offsets.pop(index, None)
        else:
            offsets[index] = offset
        if not offsets:
            del self.chunk_offsets[number]


class ModelReader:
    """Reads the topic from its start, and holds at most one version's bytes. For one thread.

    `client` holds kafka-python's connection options. A broker that cannot be reached raises a
    `KafkaError` after `timeout_s` without progress.
    """

    def __init__(self, topic: str, client: Mapping[str, Any], timeout_s: float = 30.0) -> None:
        self.catalog = Catalog()
        self._partition = TopicPartition(topic, 0)
        self._timeout_ms = round(timeout_s * 1000)
        self._arriving_number: int | None = None
        self._arriving: dict[int, bytes] = {}  # by offset: spares a second download of the newest
        defaults = {"bootstrap_timeout_ms": self._timeout_ms, "reconnect_backoff_max_ms": 2000}
        self._consumer = KafkaConsumer(
            **{**defaults, **client},
            enable_auto_commit=False,
            allow_auto_create_topics=False,
            auto_offset_reset="none",  # a topic that was made anew must not pass unnoticed
            isolation_level="read_committed",
            fetch_max_wait_ms=_FETCH_WAIT_MS,
            max_partition_fetch_bytes=_FETCH_BYTES,
            metrics_enabled=False,
        )
        try:
            if not self._consumer.partitions_for_topic(topic):
                raise InputError(
                    f'Kafka has no topic "{topic}" that this user may read. '
                    "Check the prefix, or start `bidloop run`, which creates it."
                )
            self._consumer.assign([self._partition])
            self._consumer.seek_to_beginning(self._partition)
        except BaseException:
            self.close()
            raise

    def catch_up(self) -> None:
        """Take in every record that the topic holds now, but pass over chunks where it can."""
        end = self._consumer.end_offsets([self._partition], self._timeout_ms)[self._partition]
        for record in self._records_before(end):
            self._apply(record)
            self._pass_over_chunks(record)

    def poll(self, timeout_s: float) -> bool:
        """Wait for records and take them in. True if there were any."""
        records = self._poll(round(timeout_s * 1000))
        for record in records:
            self._apply(record)
        return bool(records)

    def fetch(self, number: int) -> Version:
        """A whole version with its checksum verified, or a `VersionError`."""
        if number in self.catalog.unreadable:
            raise VersionError(self.catalog.unreadable[number])
        if not self.catalog.is_whole(number):
            raise VersionError("it is not whole on the model topic")
        manifest = self.catalog.manifests[number]
        if manifest.version != number:
            raise VersionError(f"its manifest is that of version {manifest.version}")
        offsets = [self.catalog.chunk_offsets[number][i] for i in range(manifest.chunks or 0)]
        chunks, self._arriving = self._arriving, {}
        if missing := set(offsets) - chunks.keys():
            chunks |= self._read_again(missing)
        if not chunks.keys() >= set(offsets):
            raise VersionError("it was removed from the model topic while it was being read")
        version = Version(manifest, b"".join(chunks[offset] for offset in offsets))
        version.verify_checksum()
        return version

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=1000)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _apply(self, record: Any) -> None:
        key = (record.key or b"").decode(errors="replace")
        self.catalog.apply(key, record.value, record.offset)
        if record.value is not None and (match := _VERSION_KEY.fullmatch(key)) and match[2]:
            if int(match[2]) != self._arriving_number or int(match[3]) == 0:
                self._arriving_number, self._arriving = int(match[2]), {}
            self._arriving[record.offset] = record.value

    def _pass_over_chunks(self, first: Any) -> None:
        following = dict(first.headers).get(FOLLOWING_HEADER) or b""
        if following.isdigit() and first.key == chunk_key(self._arriving_number or 0, 0).encode():
            for index in range(1, int(following) + 1):
                key = chunk_key(self._arriving_number or 0, index)
                self.catalog.apply(key, b"", first.offset + index)
            if self._position() <= (last := first.offset + int(following)):
                self._consumer.seek(self._partition, last + 1)

    def _read_again(self, offsets: set[int]) -> dict[int, bytes]:
        resume_at = self._position()
        self._consumer.seek(self._partition, min(offsets))
        try:
            records = self._records_before(max(offsets) + 1)
            return {record.offset: record.value for record in records if record.offset in offsets}
        finally:
            self._consumer.seek(self._partition, resume_at)

    def _records_before(self, end: int) -> Iterator[Any]:
        # By position, since compaction and transaction markers leave offsets without a record.
        reached, deadline = -1, 0.0
        while (position := self._position()) < end:
            if position > reached:
                reached, deadline = position, time.monotonic() + self._timeout_ms / 1000
            elif time.monotonic() > deadline:
                raise KafkaTimeoutError(f"reading {self._partition.topic} makes no progress")
            yield from self._poll(50)

    def _position(self) -> int:
        position: int | None = self._consumer.position(self._partition, self._timeout_ms)
        if position is None:
            raise KafkaTimeoutError(f"no broker says where {self._partition.topic} starts")
        return position

    def _poll(self, timeout_ms: int) -> list[Any]:
        records: list[Any] = self._consumer.poll(timeout_ms).get(self._partition, [])
        return records
