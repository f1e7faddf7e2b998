"""Reads the partitions of the profiles topic that overlap one shard of the users."""

from collections.abc import Mapping
from time import monotonic
from typing import Any, Self

from kafka import KafkaConsumer, TopicPartition

from bidloop_contract.errors import InputError

_TIMEOUT_MS = 5000
_PROBE_EVERY_S = 10.0
_RECORDS_AT_ONCE = 500  # few, since the bidder's threads wait while they are stored


def partitions_of_shard(shard: int, shards: int, partitions: int) -> range:
    """Both divide the pseudonyms into equal ranges.

    >>> [list(partitions_of_shard(shard, 3, 4)) for shard in range(3)]
    [[0, 1], [1, 2], [2, 3]]
    """
    return range(shard * partitions // shards, -(-(shard + 1) * partitions // shards))


class ProfileReader:
    """It joins no group, so it needs only Read and Describe on the topic. For one thread."""

    def __init__(
        self,
        topic: str,
        client: Mapping[str, Any],
        shard: int,
        shards: int,
        offsets: Mapping[int, int],
    ) -> None:
        self._consumer = KafkaConsumer(
            **{"bootstrap_timeout_ms": _TIMEOUT_MS, "reconnect_backoff_max_ms": 2000, **client},
            enable_auto_commit=False,
            allow_auto_create_topics=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            metrics_enabled=False,
        )
        try:
            count = len(self._consumer.partitions_for_topic(topic) or ())
            if not count:
                raise InputError(
                    "Kafka has no such topic that this user may read. Check the prefix, and that "
                    "the service's config has a [history] table"
                )
            self._own = [
                TopicPartition(topic, n) for n in partitions_of_shard(shard, shards, count)
            ]
            self._consumer.assign(self._own)
            for partition in self._own:
                self._consumer.seek(partition, offsets.get(partition.partition, 0))
            self._ends = self._consumer.end_offsets(self._own, _TIMEOUT_MS)
        except BaseException:
            self.__exit__()
            raise
        self._probed_at = monotonic()

    def poll(self) -> list[tuple[int, bytes | None, bytes | None]]:
        """The next records' partitions, keys and values. Raises if the brokers are gone."""
        if monotonic() > self._probed_at + _PROBE_EVERY_S:
            self._consumer.end_offsets(self._own, _TIMEOUT_MS)
            self._probed_at = monotonic()
        found = self._consumer.poll(200, _RECORDS_AT_ONCE).values()
        return [(r.partition, r.key, r.value) for records in found for r in records]

    def offsets(self) -> dict[int, int]:
        return {p.partition: self._consumer.position(p, _TIMEOUT_MS) or 0 for p in self._own}

    def has_caught_up(self, offsets: Mapping[int, int]) -> bool:
        """With what the topic held when this was opened."""
        return all(offsets[p.partition] >= end for p, end in self._ends.items())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._consumer.close(autocommit=False, timeout_ms=1000)
