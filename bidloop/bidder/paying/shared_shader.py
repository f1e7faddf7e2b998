"""A shader for many bidders: each sends its outcomes to Kafka, and bids with what all taught."""

import json
import logging
import random
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Self

from bidloop_contract.models.shading import Context, Quote, Shader

_WAITING = 100_000
_TURN_S = 1.0

_log = logging.getLogger("bidloop.bidder")


class SharedShader:
    """Takes a `Shader`'s place. Nothing on the bidding path waits for Kafka. Make it after a fork.

    While Kafka is away it bids with its last copy, and keeps the latest 100,000 outcomes. `sample`
    is the share of outcomes to send, and `client` holds more options for kafka-python.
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
            def client_options(self) -> dict[str, Any]:
                return super().client_options() | dict(client or {})

        if not 0 < sample <= 1:
            raise ValueError("sample is a share, from above 0 to 1")
        servers = brokers.replace(",", " ").split() if isinstance(brokers, str) else brokers
        self.auctions = 0
        """How many outcomes the copy in use has learned from."""
        self.problem: str | None = "Kafka has not answered yet"
        self._kafka, self._sample = Settings(brokers=tuple(servers), prefix=prefix), sample
        self._shader, self._stopping = Shader(), threading.Event()
        self._outcomes: deque[dict[str, Any]] = deque(maxlen=_WAITING)
        self._thread = threading.Thread(target=self._run, name="bidloop-shader", daemon=True)
        self._thread.start()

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
        self._stopping.set()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._exchange()
            except Exception as error:  # a dead thread would leave the bidder stale for ever
                problem = f"The shader cannot be followed: {str(error) or repr(error)}"
                if problem != self.problem:
                    _log.warning("%s", problem)
                self.problem = problem
                self._stopping.wait(_TURN_S)

    def _exchange(self) -> None:
        from bidloop_contract.kafka.cluster import TIMEOUT_MS, Cluster, open_producer
        from bidloop_contract.kafka.shading_topics import read_shader

        kafka, seen, last = self._kafka, None, False
        patience = {"request_timeout_ms": TIMEOUT_MS, "delivery_timeout_ms": 2 * TIMEOUT_MS}
        with Cluster(kafka) as cluster:
            if not (partitions := cluster.partitions(kafka.topic("shading"))):
                raise LookupError("it has no topic. Set shading = true under [kafka]")
            with closing(open_producer(kafka, linger_ms=100, **patience)) as producer:
                while not last:
                    last, ends = self._stopping.is_set(), cluster.ends(partitions)
                    for _ in range(len(self._outcomes)):
                        value = json.dumps(self._outcomes.popleft()).encode()
                        producer.send(kafka.topic("auctions"), value)
                    if ends != seen and (found := read_shader(cluster)):
                        self._shader, self.auctions = Shader.from_bytes(found[1]), found[0].auctions
                    seen, self.problem = ends, None
                    self._stopping.wait(_TURN_S)
                producer.flush(TIMEOUT_MS / 1000)
