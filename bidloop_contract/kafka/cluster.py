"""A small blocking client for what is read once: offsets, short topics and last records."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from time import monotonic
from typing import Any, NamedTuple, Self

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaError, KafkaTimeoutError, LeaderNotAvailableError, for_code

from bidloop_contract.config.kafka import KafkaSettings

Partition = tuple[str, int]
"""A topic's name and the number of one of its partitions."""

TIMEOUT_MS = 15_000
_TAIL = 16


class Topic(NamedTuple):
    id: str | None
    """Changes when the topic is made anew. Brokers before Kafka 2.8 give none."""
    partitions: int


def client_options(kafka: KafkaSettings) -> dict[str, Any]:
    """For kafka-python, whose own pause between attempts to connect grows to half a minute."""
    patience = {"bootstrap_timeout_ms": TIMEOUT_MS, "reconnect_backoff_max_ms": 1000}
    return kafka.client_options() | patience


def open_producer(kafka: KafkaSettings, **options: Any) -> Any:
    defaults = {"allow_auto_create_topics": False, "metrics_enabled": False}
    options = {"compression_type": kafka.compression_type, "max_block_ms": TIMEOUT_MS} | options
    return KafkaProducer(**client_options(kafka), **defaults, **options)


@contextmanager
def explained(kafka: KafkaSettings) -> Iterator[None]:
    """For commands: a failure of Kafka becomes one line that says where to look."""
    try:
        yield
    except KafkaError as error:
        raise ConnectionError(
            f"Kafka at {', '.join(kafka.brokers)} did not answer as it should ({error}). Check "
            "that it runs, and brokers, tls and sasl under [kafka]."
        ) from None


class Cluster:
    """For one thread. It sees committed records only, and raises a `KafkaError` on silence."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self.kafka = kafka
        self._admin: Any = None
        self._consumer = KafkaConsumer(
            **client_options(kafka),
            enable_auto_commit=False,
            allow_auto_create_topics=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            fetch_max_wait_ms=10,  # a seek waits for the fetch in flight
            metrics_enabled=False,
        )

    def describe(self, topics: Iterable[str]) -> dict[str, Topic]:
        """As they are now, where `partitions` may be minutes old. All must be in working order."""
        self._admin = self._admin or KafkaAdminClient(
            **client_options(self.kafka), request_timeout_ms=TIMEOUT_MS
        )
        described = {}
        for topic in self._admin.describe_topics(list(topics)):
            if topic["error_code"]:
                raise for_code(topic["error_code"])(topic["name"])
            if any(partition["leader_id"] < 0 for partition in topic["partitions"]):
                raise LeaderNotAvailableError(topic["name"])
            described[topic["name"]] = Topic(topic.get("topic_id"), len(topic["partitions"]))
        return described

    def partitions(self, topic: str) -> list[Partition]:
        """Empty if there is no such topic."""
        return [(topic, n) for n in sorted(self._consumer.partitions_for_topic(topic) or ())]

    def starts(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """The first offset that retention has left in each partition."""
        return self._offsets(self._consumer.beginning_offsets, partitions)

    def ends(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """Where committed records end. An open transaction holds this back."""
        return self._offsets(self._consumer.end_offsets, partitions)

    def first_after(self, partitions: Iterable[Partition], time: int) -> dict[Partition, int]:
        """The offset of each partition's first record that is stamped later than `time`."""
        ends = self.ends(partitions)
        asked = {TopicPartition(*partition): max(time // 1000 + 1, 0) for partition in ends}
        found = self._consumer.offsets_for_times(asked, TIMEOUT_MS)
        return ends | {(p.topic, p.partition): at.offset for p, at in found.items() if at}

    def read(self, spans: Mapping[Partition, range]) -> Iterator[Any]:
        """The records at these offsets, in order within each partition."""
        left = {TopicPartition(*partition): span for partition, span in spans.items() if span}
        if not left:
            return
        self._consumer.assign(list(left))
        for partition, span in left.items():
            self._consumer.seek(partition, span.start)
        deadline = monotonic() + TIMEOUT_MS / 1000
        while left:
            for partition, records in self._consumer.poll(20).items():
                deadline = monotonic() + TIMEOUT_MS / 1000
                yield from (r for r in records if r.offset in left.get(partition, ()))
            # By position, since transactions leave offsets without a record.
            left = {p: span for p, span in left.items() if self._position(p) < span.stop}
            if monotonic() > deadline:
                raise KafkaTimeoutError(f"reading {sorted(left)} makes no progress")

    def read_all(self, partition: Partition) -> list[Any]:
        return list(self.read({partition: range(self.ends([partition])[partition])}))

    def last(self, partitions: Iterable[Partition]) -> dict[Partition, Any]:
        """The last record of each partition that has one."""
        ends, size = self.ends(partitions), _TAIL
        found: dict[Partition, Any] = {}
        while ends:
            spans = {partition: range(max(end - size, 0), end) for partition, end in ends.items()}
            found |= {(record.topic, record.partition): record for record in self.read(spans)}
            ends = {p: span.start for p, span in spans.items() if span.start and p not in found}
            size *= _TAIL
        return found

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=1000)
        if self._admin:
            self._admin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _position(self, partition: Any) -> int:
        return self._consumer.position(partition, TIMEOUT_MS) or 0

    def _offsets(self, ask: Any, partitions: Iterable[Partition]) -> dict[Partition, int]:
        # One topic at a time: of several, kafka-python skips those that it has no metadata for.
        offsets: dict[Partition, int] = {}
        for topic, group in groupby(sorted(partitions), key=lambda partition: partition[0]):
            try:
                found = ask([TopicPartition(*partition) for partition in group], TIMEOUT_MS)
            except KeyError:
                raise LeaderNotAvailableError(f"a partition of {topic} has no leader") from None
            offsets |= {(topic, p.partition): offset for p, offset in found.items()}
        return offsets
