"""A shader for many bidders: each sends its outcomes to Kafka, and bids with what all taught."""

import json
import random
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Self

from bidloop.bidder.following import Following, servers_of
from bidloop_contract.models.shading import Context, Quote, Shader

_WAITING = 100_000
_TURN_S = 1.0


class SharedShader:
    """Takes a `Shader`'s place. Nothing on the bidding path waits for Kafka. Make it after a fork.

    While Kafka is away it bids with its last copy, and keeps the latest 100,000 outcomes.

    Parameters
    ----------
    brokers, prefix
        As under [kafka] in the service's config, which needs `shading = true`.
    sample
        The share of outcomes to send.
    client
        More options for kafka-python, such as TLS and SASL.

    Examples
    --------
    >>> with SharedShader("127.0.0.1:9092") as shader:
    ...     bid = shader.bid({"site": "news"}, value=0.004)
    ...     shader.learn({"site": "news"}, bid, won=False)
    >>> 0 < bid <= 0.004
    True
    """

    def __init__(
        self,
        brokers: str | Sequence[str],
        prefix: str = "bidloop",
        *,
        sample: float = 1.0,
        client: Mapping[str, Any] | None = None,
    ) -> None:
        from bidloop_contract.config.kafka import (
            KafkaSettings,  # a bidder without Kafka needs no client
        )

        class Settings(KafkaSettings):
            def client_options(self, *, for_asyncio: bool = False) -> dict[str, Any]:
                return super().client_options() | dict(client or {})

        if not 0 < sample <= 1:
            raise ValueError("sample is a share, from above 0 to 1")
        self.auctions = 0
        """How many outcomes the copy in use has learned from."""
        self._kafka = Settings(brokers=tuple(servers_of(brokers)), prefix=prefix)
        self._shader, self._sample = Shader(), sample
        self._outcomes: deque[dict[str, Any]] = deque(maxlen=_WAITING)
        self._following = Following(self._kafka.topic("shading"), self._exchange)
        self._following.start()

    @property
    def problem(self) -> str | None:
        """Why the copy in use may be stale, or None if all is well."""
        return self._following.outage

    def quote(
        self, context: Context, value: float, floor: float = 0.0, *, auction: str | None = None
    ) -> Quote:
        auction = str(random.random()) if auction is None else auction
        return self._shader.quote(context, value, floor, auction=auction)

    def bid(
        self, context: Context, value: float, floor: float = 0.0, *, auction: str | None = None
    ) -> float:
        return self.quote(context, value, floor, auction=auction).bid

    def learn(
        self, context: Context, bid: float, won: bool, minimum_to_win: float | None = None
    ) -> None:
        if bid and random.random() < self._sample:
            texts = {str(name): str(value) for name, value in context.items() if value is not None}
            outcome = {"context": texts, "bid": float(bid), "won": bool(won)}
            known = {} if minimum_to_win is None else {"minimum_to_win": float(minimum_to_win)}
            self._outcomes.append(outcome | known)

    def close(self) -> None:
        """Send what waits, if Kafka is there, and stop."""
        self._following.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self) -> None:
        from bidloop_contract.kafka.cluster import TIMEOUT_MS, Cluster, open_producer
        from bidloop_contract.kafka.shading_topics import read_shader

        kafka, seen, last = self._kafka, None, False
        patience = {"request_timeout_ms": TIMEOUT_MS, "delivery_timeout_ms": 2 * TIMEOUT_MS}
        with Cluster(kafka) as cluster:
            if not (partitions := cluster.partitions(kafka.topic("shading"))):
                raise LookupError("there is no such topic. Set shading = true under [kafka]")
            with closing(open_producer(kafka, linger_ms=100, **patience)) as producer:
                while not last:
                    last, ends = self._following.stopping.is_set(), cluster.ends(partitions)
                    for _ in range(len(self._outcomes)):
                        value = json.dumps(self._outcomes.popleft()).encode()
                        producer.send(kafka.topic("auctions"), value)
                    if ends != seen and (found := read_shader(cluster)):
                        self._shader, self.auctions = Shader.from_bytes(found[1]), found[0].auctions
                    seen, self._following.outage = ends, None
                    self._following.stopping.wait(_TURN_S)
                producer.flush(TIMEOUT_MS / 1000)
