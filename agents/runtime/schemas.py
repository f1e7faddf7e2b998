"""Holds back the records whose schemas a registry cannot give just now."""

from agents.runtime.fetches import Slices
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.kafka.cluster import Partition
from streams.decoding.registry import Registry


class SchemaGate:
    """A slice that is held back is fetched again later, so an outage shows as lag."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self.registry = Registry(kafka) if kafka.registry else None
        self._held: set[Partition] = set()

    @property
    def problem(self) -> str | None:
        return self.registry.problem if self.registry and self._held else None

    def wanted(self, offsets: dict[Partition, int]) -> dict[Partition, int]:
        resting = self.registry and self.registry.is_resting
        return {p: at for p, at in offsets.items() if not (resting and p in self._held)}

    def readable(self, slices: Slices) -> Slices:
        if self.registry is None:
            return slices
        for partition, piece in slices.items():
            if not self.registry.fetch(record.value for record in piece.records):
                self._held.add(partition)
            elif piece.records:
                self._held.discard(partition)
        return {p: piece for p, piece in slices.items() if p not in self._held}
