"""The control topic: one partition, kept for ever, of everything that changes the outcome."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import TIMEOUT_MS, Cluster, Partition, explained, open_producer
from streams.examples import NEVER

_log = logging.getLogger(__name__)


class ServiceMetadata(BaseModel):
    """What a service was founded with. The first such record holds, and later ones are void."""

    type: Literal["charter"] = "charter"
    service: str = Field(pattern="^[0-9a-f]{1,32}$")
    """A random name. State that bears another belongs to other topics."""
    fingerprint: dict[str, Any]
    backtest: str | None = None
    """The `weights_sha256` of the backtest that it started from."""
    origin: dict[str, dict[int, int]] = {}
    """By input topic and partition, the first offset that belongs to the service."""
    tuning: dict[str, Any] = {}
    """The first values of the settings that change the outcome and may themselves be changed."""


class Pin(BaseModel):
    type: Literal["pin"] = "pin"
    version: int | None
    """The version to keep in service, or null to let new ones in again."""


class Rewind(BaseModel):
    type: Literal["rewind"] = "rewind"
    to: int
    skip_until: int | None = None
    """Nothing that is due from `to` until this time is learned."""


class Retune(BaseModel):
    type: Literal["retune"] = "retune"
    after: int
    """The values hold for what is due after this time."""
    tuning: dict[str, Any]


class Change(BaseModel):
    """A config for the service. Of several with one number, the first holds.

    Each joiner that hears of it stops its clock, and says how far it has read. The learner then
    names a time beyond all of those, with a `ChangeBegins`.
    """

    type: Literal["change"] = "change"
    number: int
    tables: dict[str, Any]
    fingerprint: dict[str, Any]
    oldest: int = 0
    """The number of the config that the learner had then. Events are read for all since."""
    promoted: str | None = None
    """The challenger whose models go into service."""
    after: int | None = None


class ChangeBegins(BaseModel):
    type: Literal["change begins"] = "change begins"
    number: int
    after: int
    """The config holds for what is due after this time."""


class Forget(BaseModel):
    type: Literal["forget"] = "forget"
    users: list[Annotated[str, Field(pattern="^[0-9a-f]{16}$")]]
    """Pseudonyms, in hexadecimal."""


Command = ServiceMetadata | Pin | Rewind | Retune | Change | ChangeBegins | Forget
_COMMAND: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="type")])


@dataclass
class Control:
    """What the control topic says, up to the offset `end`."""

    metadata: ServiceMetadata | None = None
    pinned: int | None = None
    rewinds: list[Rewind] = field(default_factory=list)
    retunes: list[Retune] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    """By their numbers. Only the last can lack its time."""
    forgotten: list[int] = field(default_factory=list)
    """Pseudonyms, in the command in which they were forgotten."""
    end: int = 0

    @property
    def generation(self) -> int:
        return len(self.rewinds)

    def apply(self, records: Iterable[Any]) -> None:
        for record in records:
            self.end = record.offset + 1
            try:
                command = _COMMAND.validate_json(record.value or b"")
            except ValidationError:
                _log.warning("Ignored the unreadable control record at offset %d", record.offset)
                continue
            if isinstance(command, ServiceMetadata):
                self.metadata = self.metadata or command
            elif isinstance(command, Pin):
                self.pinned = command.version
            elif isinstance(command, Retune):
                self.retunes.append(command)
            elif isinstance(command, Change | ChangeBegins):
                self._apply_change(command)
            elif isinstance(command, Forget):
                self.forgotten += (int(user, 16) for user in command.users)
            else:
                self.rewinds.append(command)
                for retune in self.retunes:  # what is learned again gets the latest settings
                    retune.after = min(retune.after, command.to - 1)

    def catch_up(self, cluster: Cluster) -> None:
        partition = control_partition(cluster.kafka)
        self.apply(cluster.read({partition: range(self.end, cluster.ends([partition])[partition])}))

    def _apply_change(self, command: Change | ChangeBegins) -> None:
        is_pending = bool(self.changes) and self.changes[-1].after is None
        if isinstance(command, ChangeBegins):
            if is_pending and command.number == len(self.changes) - 1:
                self.changes[-1] = self.changes[-1].model_copy(update={"after": command.after})
        elif not is_pending and command.number == len(self.changes):
            self.changes.append(
                command.model_copy(update={"after": None if self.changes else NEVER})
            )

    def tuning_after(self, clock: int) -> tuple[dict[str, Any], int | None]:
        """The settings for what is due next, and the time after which they change.

        >>> control = Control(retunes=[Retune(after=10, tuning={"a": 1})])
        >>> control.tuning_after(9), control.tuning_after(10)
        (({}, 10), ({'a': 1}, None))
        """
        first = self.metadata.tuning if self.metadata else {}
        past = [first, *(retune.tuning for retune in self.retunes if retune.after <= clock)]
        return past[-1], min((r.after for r in self.retunes if r.after > clock), default=None)

    def holds(self, generation: int, clock: int, retunes: int = 0) -> bool:
        """Whether a learner's state lies before every rewind and retune that it did not know of.

        >>> control = Control(rewinds=[Rewind(to=50)])
        >>> control.holds(0, 49), control.holds(0, 50), control.holds(1, 70)
        (True, False, True)
        """
        limits = [rewind.to - 1 for rewind in self.rewinds[generation:]]
        limits += [retune.after for retune in self.retunes[retunes:]]
        known = generation <= self.generation and retunes <= len(self.retunes)
        return known and all(clock <= limit for limit in limits)

    def skips(self) -> list[tuple[int, int]]:
        """The ranges that are not learned. A rewind replaces what was skipped after its time.

        >>> Control(rewinds=[Rewind(to=10, skip_until=40), Rewind(to=30)]).skips()
        [(10, 30)]
        """
        ranges: list[tuple[int, int]] = []
        for rewind in self.rewinds:
            ranges = [(start, min(end, rewind.to)) for start, end in ranges if start < rewind.to]
            if rewind.skip_until is not None:
                ranges.append((rewind.to, rewind.skip_until))
        return ranges


def control_partition(kafka: KafkaSettings) -> Partition:
    return kafka.topic("control"), 0


def read_control(cluster: Cluster) -> Control:
    topic, _ = partition = control_partition(cluster.kafka)
    if not cluster.partitions(topic):
        raise InputError(
            f'Kafka has no topic "{topic}" that this user may read. '
            "Check prefix under [kafka], or start `bidloop run`, which creates it."
        )
    if lost := cluster.starts([partition])[partition]:
        raise InputError(
            f'Kafka has deleted the first {lost:,} records of "{topic}", and with them the '
            "service's identity, pins and forgotten users. Start a new service from a backtest, "
            "under another prefix, and repeat each `bidloop forget` there."
        )
    control = Control()
    control.apply(cluster.read_all(partition))
    return control


def send_command(kafka: KafkaSettings, command: Command) -> None:
    """Returns once Kafka has the record."""
    topic, partition = control_partition(kafka)
    producer = open_producer(kafka)
    try:
        value = command.model_dump_json().encode()
        producer.send(topic, value, command.type.encode(), partition=partition).get(
            TIMEOUT_MS / 1000
        )
    finally:
        producer.close(timeout=1)


def request_pin(kafka: KafkaSettings, version: int | None) -> None:
    """Ask the publisher to keep a version in service, or with None, to stop doing so."""
    with explained(kafka):
        send_command(kafka, Pin(version=version))
