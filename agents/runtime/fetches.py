"""What the consumer hands to a role: for each partition, the next records as one slice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bidloop_contract.kafka.cluster import Partition


@dataclass(frozen=True)
class Slice:
    start: int
    end: int
    """The next offset to read. Transactions leave gaps, so it can move without any record."""
    records: Sequence[Any] = ()
    """Each has `offset`, `key`, `value` and a `timestamp` in milliseconds, which can be None."""
    lag: int | None = None
    """Offsets beyond `end` as of the broker's last answer, uncommitted ones too."""
    missing: bool = False
    """The partition no longer has the offset `start`."""


Slices = Mapping[Partition, Slice]
