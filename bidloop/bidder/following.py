"""The thread by which a bidder follows a topic, whatever becomes of Kafka."""

import logging
import threading
from collections.abc import Callable, Sequence

_RETRY_S = 1.0

_log = logging.getLogger("bidloop.bidder")


class Following(threading.Thread):
    """Calls `follow`, which returns once `stopping` is set, and again after each failure."""

    def __init__(
        self, topic: str, follow: Callable[[], None], failed: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(name=topic, daemon=True)
        self.outage: str | None = "Kafka has not answered yet"
        """`follow` clears this once it works."""
        self.stopping, self._follow, self._failed = threading.Event(), follow, failed

    def run(self) -> None:
        while not self.stopping.is_set():
            try:
                self._follow()
            except Exception as error:  # a dead thread would leave the bidder stale for ever
                outage = f"{self.name} cannot be followed: {str(error) or repr(error)}"
                if outage != self.outage:
                    _log.warning("%s", outage)
                self.outage = outage
                self._failed()
                self.stopping.wait(_RETRY_S)

    def stop(self) -> None:
        self.stopping.set()
        self.join()


def servers_of(brokers: str | Sequence[str]) -> list[str]:
    """
    >>> servers_of("a:9092, b:9092")
    ['a:9092', 'b:9092']
    """
    return brokers.replace(",", " ").split() if isinstance(brokers, str) else list(brokers)
