"""`bidloop.Producer`: sends events from a team's own services to the input topics."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from bidloop.config import Config, load_config
from streams.durations import DAY, SECOND
from streams.errors import InputError
from streams.events import SCHEMAS, Claim, Conversion, stand_in_id
from streams.frames import Kind
from streams.kafka.cluster import TIMEOUT_MS, explained, open_producer
from streams.kafka.topics import ensure_topics
from streams.limits import MAX_RECORD_BYTES, TOO_LONG


class Producer:
    """Checks each event at once, and sends it in the background. Threads can share one.

    A bad event raises `streams.errors.InputError`. If Kafka has not taken an event, the next call
    of any method raises `ConnectionError`. Sending an event again is safe: repeats are dropped.
    With `packed`, events wait up to 0.2 s to share a record, which saves the agents work.
    """

    def __init__(self, config: str | os.PathLike[str] | Config, *, packed: bool = False) -> None:
        self._config = config if isinstance(config, Config) else load_config(Path(config))
        self._names, self._kinds = self._config.feature_names(), self._config.kinds()
        self._failures: list[BaseException] = []
        kafka = self._config.kafka
        with explained(kafka):
            ensure_topics(kafka, self._kinds)
            self._producer = open_producer(
                kafka,
                acks="all",
                linger_ms=20,
                max_request_size=2 * MAX_RECORD_BYTES,
                request_timeout_ms=TIMEOUT_MS,
                delivery_timeout_ms=2 * TIMEOUT_MS,
            )
        self._packer = None
        if packed:
            from bidloop.producing.packer import Packer  # it needs numba, which is slow to import

            self._packer = Packer(self._config, self._producer, self._failures.append)

    def impression(self, id: str | int, features: Mapping[str, Any], **fields: Any) -> None:
        """`fields` are the event's others, such as `campaign`. `time` is by default now."""
        self._send(Kind.IMPRESSION, {"id": id, "features": features, **fields})

    def click(self, id: str | int, **fields: Any) -> None:
        self._send(Kind.CLICK, {"id": id, **fields})

    def conversion(self, id: str | int | None = None, **fields: Any) -> None:
        """Give `event_id` or `time`, or a second order of the same value counts as a repeat.

        Without an id it needs a `user`, and a service that attributes by user.
        """
        self._send(Kind.CONVERSION, {"id": id, **fields})

    def flush(self) -> None:
        """Return once Kafka has every event so far."""
        with explained(self._config.kafka):
            if self._packer:
                self._packer.flush()
            self._producer.flush()
        self._report_failures()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._producer.close(timeout=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, kind: Kind, fields: dict[str, Any]) -> None:
        self._report_failures()
        try:
            key, value = self._record(kind, fields)
        except ValueError as error:
            raise InputError(f"The {kind} was not sent: {error}.") from None
        if self._packer and key is not None:
            self._packer.add(kind, value)
            return
        with explained(self._config.kafka):
            sent = self._producer.send(self._config.kafka.input_topic(kind), value, key)
        sent.add_errback(self._failures.append)

    def _record(self, kind: Kind, fields: dict[str, Any]) -> tuple[bytes | None, bytes]:
        schema, now = SCHEMAS[kind], datetime.now(UTC)
        if kind not in self._kinds:
            raise ValueError(f"the config has no [{kind}s], so nothing would read it")
        if kind is Kind.CONVERSION and fields["id"] is None:
            if not self._config.attributes_live():
                raise ValueError(
                    'it has no id. To attribute by user, add [history], and "conversions" to '
                    "rekey under [kafka]"
                )
            schema = Claim
        if unknown := fields.keys() - schema.model_fields.keys():
            raise ValueError(f'it has no field "{min(unknown)}"')
        event = schema.read({"time": now, **fields}, self._names)
        if max(event.time or 0, event.received or 0) > now.timestamp() * SECOND + DAY:
            raise ValueError("its time lies more than a day in the future")
        rates = self._config.currencies
        code = event.currency if isinstance(event, Conversion) else None
        if rates and code and code not in rates:
            raise ValueError(f"[currencies] has no rate for {code}")
        if isinstance(event, Conversion) and not (event.event_id or "time" in fields):
            order = stand_in_id(event.event, event.value, event.currency)
            event = event.model_copy(update={"event_id": order})
        if len(value := event.to_json()) > MAX_RECORD_BYTES:
            raise ValueError(TOO_LONG)
        return None if event.id is None else event.id.encode(), value

    def _report_failures(self) -> None:
        if count := len(self._failures):
            first = self._failures[0]
            del self._failures[:count]
            raise ConnectionError(f"Kafka has not confirmed {count:,} earlier events ({first}).")
