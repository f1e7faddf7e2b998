"""A joiner's journal: how far its output has gone, and each advance that no input explains.

An entry is written in the same transaction as the output that it describes. Whoever reads the
inputs again, from any earlier state, makes the same advances and sends nothing twice.
"""

import logging

from pydantic import BaseModel

from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka.cluster import Cluster, Partition
from streams.examples import NEVER

_log = logging.getLogger(__name__)


class IdleAdvance(BaseModel):
    """Just before the record at `offset`, an idle input was taken to have reached `until`, or
    the setting `reorder` changed, or events began to be read for another `config`."""

    kind: Kind
    topic: str
    offset: int
    until: int = NEVER
    reorder: int | None = None
    config: int | None = None


class Restamp(BaseModel):
    """The events at offsets from `start` to before `end` that claimed to be received after
    `above` were taken to be received at `instead`."""

    topic: str
    start: int
    end: int
    above: int
    instead: int


class Sent(BaseModel):
    offsets: dict[str, int] = {}
    """By input topic, the offset below which all output has gone out."""
    rows: int = 0
    clock: int | None = None


class Entry(BaseModel):
    sent: Sent
    moves: list[IdleAdvance] = []
    restamps: list[Restamp] = []


def read_journal(
    cluster: Cluster, partition: Partition, start: int, sent: Sent
) -> tuple[Entry, int]:
    """All entries from `start` on as one, and the offset where they end."""
    first, end = cluster.starts([partition])[partition], cluster.ends([partition])[partition]
    if first > start + 1:  # a transaction's marker follows each entry
        _log.warning(
            "Retention has deleted entries of %s that are newer than the joiner's state. Events "
            "that were counted as late may now count as on time.",
            partition[0],
        )
    whole = Entry(sent=sent)
    for record in cluster.read({partition: range(max(start, first), end)}):
        entry = Entry.model_validate_json(record.value)
        whole.sent = entry.sent
        whole.moves += entry.moves
        whole.restamps += entry.restamps
    return whole, end
