"""The status topic. Each part of a service has a partition, whose last record is its report."""

import time
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.durations import SECOND
from bidloop_contract.kafka.cluster import Cluster
from bidloop_contract.kafka.topics import SINGLE_ROLES
from streams.examples import NEVER

HEARTBEAT_S = 5.0
"""A running part reports at least this often, unless it is in the middle of a long step."""
STILL_S = 30
"""A part that has done nothing for so long is not at work."""
_ENOUGH_LABELS = 200  # chance alone then moves a ratio by 7%


def now() -> int:
    """The wall clock in epoch microseconds."""
    return time.time_ns() // 1000


def known_time(clock: int) -> int | None:
    """None for a clock that has not started."""
    return None if clock <= NEVER else clock


class Report(BaseModel):
    at: int = Field(default_factory=now)
    worker: str = ""
    stopped: str | None = None
    """Why the worker gave up, if it did."""
    held_up: str | None = None
    """What keeps it from reading on, and will pass."""
    offsets: dict[str, dict[int, int]] = {}
    """By topic and partition, the next offset to read."""
    topic_ids: dict[str, str] = {}
    """Kafka's ids of the topics that the offsets belong to."""
    recent: dict[str, dict[str, int]] = {}
    """By feed, what became of its latest events."""
    checkpoint_place: str | None = None
    """The configured place, once checkpoints have been saved there."""
    checkpointed_at: int | None = None
    checkpoint_problem: str | None = None

    def is_at_work(self) -> bool:
        return not self.stopped and now() - self.at < STILL_S * SECOND


class JoinerReport(Report):
    events: dict[str, Any] = {}
    event_names: dict[str, int] = {}
    view_through: int = 0
    config: int = 0
    """The number of the latest config that it has agreed to."""
    frontier: int = NEVER
    """No event that it read before that arrives after this time."""
    clock: int | None = None
    watermarks: dict[str, int | None] = {}
    skew: int | None = None
    """How far arrival times run ahead of the wall clock. Null while they come with watermarks."""


class ProfilerReport(Report):
    clock: int | None = None
    waiting_claims: int = 0
    forgotten: int = 0
    """How many of the users that the control topic names it has dealt with."""
    identity: dict[str, Any] | None = None


class RecorderReport(Report):
    clock: int | None = None
    written: int = 0
    """The files hold all that came before this offset."""
    has_rows: bool = False
    place: str | None = None


class LearnerReport(Report):
    clock: int | None = None
    sent_until: int | None = None
    """The recorders have been sent every row that was due by then."""
    config: int = 0
    generation: int = 0
    weights_sha256: str | None = None
    weights_are_older: bool = False
    """The hash is of an earlier moment than the clock."""
    summary: dict[str, Any] = {}
    last_cut: tuple[int, int] | None = None
    rewind_points: list[tuple[int, list[int]]] = []
    """Each checkpoint's clock, with its offset in each partition of the examples."""

    @property
    def calibration(self) -> dict[str, float]:
        """By head, predicted over observed, where there are enough labels to say."""
        return {
            head: tally["predicted"] / max(tally["observed"], 1)
            for head, tally in self.summary.get("calibration", {}).items()
            if max(tally["predicted"], tally["observed"]) >= _ENOUGH_LABELS
        }

    @property
    def open_outages(self) -> list[dict[str, Any]]:
        return [outage for outage in self.summary.get("outages", []) if outage["end"] is None]


class PublisherReport(Report):
    version: int | None = None
    trained_until: int | None = None
    pinned: int | None = None
    held_in_a_row: int = 0
    last_cut: tuple[int, int] | None = None
    """The generation and time of the last snapshot that it has decided on."""
    canary: dict[str, Any] | None = None
    """The version on trial, with its share and how it stands."""
    problems: list[str] = []
    """What keeps the experiment or the canary from working as configured."""


class RekeyerReport(Report):
    drained_at: int | None = None
    """Every record that was sent before this time has been copied."""


class ShaderReport(Report):
    auctions: int = 0
    rejected: int = 0
    published: int = 0
    """How many auctions the bidders' copy has learned from."""
    published_at: int | None = None


class ReplayReport(Report):
    until: int | None = None
    """Every event received up to this time has been sent."""


_SINGLE_PARTS = (LearnerReport, PublisherReport, RekeyerReport, ReplayReport)
_OWN_TOPICS = {ProfilerReport: "profilers", ShaderReport: "shader", RecorderReport: "recorders"}
_R = TypeVar("_R", bound=Report)


def send_report(producer: Any, kafka: KafkaSettings, report: Report, unit: int = 0) -> Any:
    """`unit` is a joiner's or profiler's partition. Returns the producer's future."""
    value = report.model_dump_json().encode()
    topic, partition = _place(kafka, type(report), unit)
    return producer.send(topic, value, b"report", partition=partition)


def read_report(cluster: Cluster, kind: type[_R], unit: int = 0) -> _R | None:
    partition = _place(cluster.kafka, kind, unit)
    return _parse(kind, cluster.last([partition]).get(partition))


@dataclass(frozen=True)
class Reports:
    """None stands for a part that has never reported."""

    joiners: list[JoinerReport | None]
    learner: LearnerReport | None
    publisher: PublisherReport | None
    rekeyer: RekeyerReport | None
    profilers: list[ProfilerReport | None]
    shader: ShaderReport | None
    recorders: list[RecorderReport | None]


def read_reports(
    cluster: Cluster, *, profilers: bool = False, shader: bool = False, recorders: bool = False
) -> Reports:
    topic = cluster.kafka.topic("status")
    replay = topic, _partition(ReplayReport, 0)
    records = cluster.last(p for p in cluster.partitions(topic) if p != replay)

    def of(kind: type[_R], unit: int = 0) -> _R | None:
        return _parse(kind, records.get((topic, _partition(kind, unit))))

    joiners = [of(JoinerReport, unit) for unit in range(cluster.kafka.partitions)]
    return Reports(
        joiners,
        of(LearnerReport),
        of(PublisherReport),
        of(RekeyerReport),
        read_own_reports(cluster, ProfilerReport) if profilers else [],
        read_own_reports(cluster, ShaderReport)[0] if shader else None,
        read_own_reports(cluster, RecorderReport) if recorders else [],
    )


def read_own_reports(cluster: Cluster, kind: type[_R]) -> list[_R | None]:
    """By partition, for a role that has a status topic of its own."""
    places = [_place(cluster.kafka, kind, n) for n in range(cluster.kafka.partitions)]
    records = cluster.last(cluster.partitions(places[0][0]))
    return [_parse(kind, records.get(place)) for place in places]


def _place(kafka: KafkaSettings, kind: type[Report], unit: int) -> tuple[str, int]:
    """The roles that a service can lack have topics of their own."""
    if own := _OWN_TOPICS.get(kind):
        return kafka.topic(f"status.{own}"), unit
    return kafka.topic("status"), _partition(kind, unit)


def _partition(kind: type[Report], unit: int) -> int:
    return SINGLE_ROLES + unit if kind is JoinerReport else _SINGLE_PARTS.index(kind)


def _parse(kind: type[_R], record: Any) -> _R | None:
    try:
        return kind.model_validate_json(record.value or b"") if record else None
    except ValidationError:
        return None
