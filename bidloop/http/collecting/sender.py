"""Writes records to Kafka, and says so only once every replica in sync has them."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import kafka.errors
from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError

from bidloop.http.answers import Refusal
from bidloop.http.collecting.intake import Records
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka.topics import ensure_topics
from bidloop_contract.limits import MAX_RECORD_BYTES

_RETRY_SECONDS = 1.0
_log = logging.getLogger(__name__)


class Sender:
    """It starts without Kafka too, and refuses what comes until Kafka is there."""

    def __init__(self, settings: KafkaSettings, kinds: tuple[Kind, ...], timeout: float) -> None:
        self._settings, self._kinds, self._timeout = settings, kinds, timeout
        self._options = settings.client_options(for_asyncio=True)
        self._producer: Any = None
        self._connected = asyncio.Event()

    async def connect(self) -> None:
        """Try until it works."""
        while not self._connected.is_set():
            producer = AIOKafkaProducer(
                **self._options,
                acks="all",
                compression_type=self._settings.compression_type,
                linger_ms=2,
                max_request_size=2 * MAX_RECORD_BYTES,
                request_timeout_ms=int(self._timeout * 1000),
            )
            try:
                await producer.start()
                await asyncio.to_thread(ensure_topics, self._settings, self._kinds)
                self._producer = producer
                self._connected.set()
            except (KafkaError, kafka.errors.KafkaError, OSError, InputError) as error:
                _log.warning("Kafka cannot be written to yet: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
            finally:
                if not self._producer:
                    await producer.stop()

    async def send(self, kind: Kind, records: Records) -> None:
        topic = self._settings.input_topic(kind)
        try:
            async with asyncio.timeout(self._timeout):
                await self._connected.wait()
                sent = [await self._producer.send(topic, value, key) for key, value in records]
                # Shielded, since other requests may wait for the same batch.
                await asyncio.shield(asyncio.gather(*sent))
        except (KafkaError, TimeoutError):
            raise Refusal(503, "Kafka has not confirmed the write. Send it again") from None

    async def is_ready(self) -> bool:
        with suppress(KafkaError, TimeoutError):
            async with asyncio.timeout(self._timeout):
                return bool(self._producer and await self._producer.client.force_metadata_update())
        return False

    async def close(self) -> None:
        if self._producer:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._producer.stop(), self._timeout)
