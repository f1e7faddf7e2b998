"""How the learner's rows travel to the recorders: by the auction's id, in transactions."""

from time import monotonic

from agents.learner.steps import Gathering, Work
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.limits import RECORD_BYTES
from streams.examples import NEVER
from streams.kafka.outbox import Outbox
from streams.kafka.partitioning import partition_of_hashes

_PATIENCE_S = 1.0


class WorkSender:
    """It gathers steps, since a transaction has a fixed cost. Send before any state is saved."""

    def __init__(self, outbox: Outbox, kafka: KafkaSettings) -> None:
        self._outbox, self._kafka = outbox, kafka
        self._gathering, self._config, self._due = Gathering(self._send), 0, 0.0
        self.sent_until = NEVER

    @property
    def is_idle(self) -> bool:
        return not self._gathering.waiting

    def add(self, work: Work, config: int) -> None:
        if config != self._config:
            self.send()
        if self.is_idle:
            self._config, self._due = config, monotonic() + _PATIENCE_S
        self._gathering.add(work)

    def send_if_due(self) -> None:
        if monotonic() >= self._due:
            self.send()

    def send(self) -> None:
        self._gathering.flush()

    def _send(self, work: Work) -> None:
        """A key has the config's number, and says whether the record ends an instant."""
        topic = self._kafka.topic("predictions")
        homes = partition_of_hashes(work.rows.key, self._kafka.partitions)
        with self._outbox.transaction():
            for partition in sorted(set(homes.tolist())):
                parts = list(work[homes == partition].split(RECORD_BYTES))
                for part in parts:
                    key = f"{self._config}/{int(part is parts[-1])}".encode()
                    self._outbox.send(topic, part.to_bytes(), key, partition=partition)
        self.sent_until = int(work.rows.due[-1])
