"""`bidloop.Producer`: sends events from a team's own services to the input topics."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from bidloop.producer.packer import Packer
from bidloop_contract.config.inputs import InputConfig
from bidloop_contract.durations import DAY, SECOND
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from bidloop_contract.events.schemas import (
    SCHEMAS,
    Claim,
    Conversion,
    Event,
    optional_id,
    stand_in_id,
)
from bidloop_contract.kafka.cluster import TIMEOUT_MS, explained, open_producer
from bidloop_contract.kafka.topics import ensure_topics
from bidloop_contract.limits import MAX_RECORD_BYTES, TOO_LONG
from bidloop_contract.profiles.pseudonyms import Pseudonyms


class Producer:
    """Checks each event at once, and sends it in the background. Threads can share one.

    A bad event raises `bidloop.InputError`. If Kafka has not taken an event, the next call of any
    method raises `ConnectionError`. Sending an event again is safe: repeats are dropped.

    Parameters
    ----------
    config
        The service's config, or the path of its file. It names the brokers and the features.
    packed
        Let events wait up to 0.2 s to share a record, which saves the agents work.

    Examples
    --------
    >>> with Producer("bidloop.toml") as producer:
    ...     producer.impression("a1", {"site": "news"}, campaign="spring")
    ...     producer.click("a1")
    ...     producer.conversion("a1", event_id="order-7", value=12.5)
    """

    def __init__(
        self, config: str | os.PathLike[str] | InputConfig, *, packed: bool = False
    ) -> None:
        self._config = config if isinstance(config, InputConfig) else InputConfig.load(Path(config))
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
        self._packer = Packer(kafka, self._producer, self._failures.append) if packed else None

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
            event = self._checked(kind, fields)
            if len(value := event.to_json()) > MAX_RECORD_BYTES:
                raise ValueError(TOO_LONG)
        except ValueError as error:
            raise InputError(f"The {kind} was not sent: {error}.") from None
        if self._packer and event.id is not None:
            self._packer.add(kind, event, len(value))
            return
        key = None if event.id is None else event.id.encode()
        with explained(self._config.kafka):
            sent = self._producer.send(self._config.kafka.input_topic(kind), value, key)
        sent.add_errback(self._failures.append)

    def _checked(self, kind: Kind, fields: dict[str, Any]) -> Event:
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
        if "signals" in fields:
            fields = fields | {"signals": self._pseudonymised(fields["signals"] or {})}
        if unknown := fields.keys() - schema.model_fields.keys():
            raise ValueError(f'it has no field "{min(unknown)}"')
        event = schema.read({"time": now, **fields}, self._names)
        if max(event.time or 0, event.received or 0) > now.timestamp() * SECOND + DAY:
            raise ValueError("its time lies more than a day in the future")
        rates = self._config.currencies
        code = event.currency if isinstance(event, Conversion) else None
        if rates and code and code not in rates:
            raise ValueError(f"[currencies] has no rate for {code}")
        if event.consent is False:
            event = event.model_copy(update={"signals": None})
        if isinstance(event, Conversion) and not (event.event_id or "time" in fields):
            order = stand_in_id(event.event, event.value, event.currency)
            event = event.model_copy(update={"event_id": order})
        return event

    def _pseudonymised(self, signals: object) -> str | None:
        identity = self._config.identity
        if not (identity and isinstance(signals, Mapping) and {*signals} <= {*identity.columns}):
            raise ValueError("its signals must be a dict whose keys are the columns of [identity]")
        pseudonyms, values = Pseudonyms.from_environment(), map(optional_id, signals.values())
        pairs = zip(signals, values, strict=True)
        return " ".join(identity.token(key, own, pseudonyms) for key, own in pairs if own) or None

    def _report_failures(self) -> None:
        if count := len(self._failures):
            first = self._failures[0]
            del self._failures[:count]
            raise ConnectionError(f"Kafka has not confirmed {count:,} earlier events ({first}).")
