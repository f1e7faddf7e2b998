"""Writes that count together or not at all, and only while nobody has taken over."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kafka.errors import KafkaError

from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.kafka.cluster import open_producer
from bidloop_contract.limits import MAX_RECORD_BYTES


class Outbox:
    """A transactional producer. Opening one fences every earlier one of the same name.

    After a `KafkaError` nobody knows whether the last transaction counted: open another outbox,
    and only then look at what Kafka holds.
    """

    def __init__(self, kafka: KafkaSettings, name: str, **options: Any) -> None:
        options |= {"max_request_size": 2 * MAX_RECORD_BYTES}
        self._producer = open_producer(kafka, transactional_id=kafka.topic(name), **options)
        self._sent: list[Any] = []
        try:
            self._producer.init_transactions()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._producer.begin_transaction()
        self._sent = []
        yield
        self._producer.flush()
        for future in self._sent:
            if future.failed():
                raise future.exception
        self._producer.commit_transaction()

    def send(
        self,
        topic: str,
        value: bytes | None,
        key: bytes | None = None,
        *,
        partition: int = 0,
        timestamp_ms: int | None = None,
    ) -> Any:
        """Within a transaction. Returns the future of the record's place."""
        future = self._producer.send(topic, value, key, None, partition, timestamp_ms)
        self._sent.append(future)
        return future

    def close(self) -> None:
        with suppress(KafkaError):
            self._producer.close(timeout=0)
