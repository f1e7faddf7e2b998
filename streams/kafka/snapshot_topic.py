"""How a snapshot travels from the learner to the publisher: in chunks, within one transaction."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from bidloop_contract.limits import RECORD_BYTES
from streams.kafka.outbox import Outbox


class SnapshotName(NamedTuple):
    """Of two snapshots, the one with the greater name is the newer."""

    generation: int
    time: int


def send_snapshot(outbox: Outbox, topic: str, name: SnapshotName, data: bytes) -> None:
    starts = range(0, len(data), RECORD_BYTES)
    with outbox.transaction():
        for index, start in enumerate(starts):
            key = f"{name.generation}/{name.time}/{index}/{len(starts)}".encode()
            outbox.send(topic, data[start : start + RECORD_BYTES], key)


class SnapshotAssembler:
    """Keeps the newest whole snapshot, and the chunks of the one that is arriving."""

    def __init__(self, newer_than: SnapshotName | None) -> None:
        self.newest = newer_than
        self.waiting: bytes | None = None
        self._chunks: list[bytes] = []

    def take(self, records: Iterable[Any]) -> None:
        for record in records:
            generation, time, index, count = map(int, record.key.split(b"/"))
            if index != len(self._chunks):  # retention has taken the first chunks of a snapshot
                self._chunks = []
            if index == len(self._chunks):
                self._chunks.append(record.value)
            if len(self._chunks) == count:
                name = SnapshotName(generation, time)
                if self.newest is None or name > self.newest:
                    self.newest, self.waiting = name, b"".join(self._chunks)
                self._chunks = []

    @property
    def between_snapshots(self) -> bool:
        return not self._chunks
