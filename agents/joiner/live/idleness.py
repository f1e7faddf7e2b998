"""When the clock may go on without an input, and how far."""

from collections.abc import Iterable, Mapping
from time import monotonic

from agents.joiner.live.intake import Intake
from agents.joiner.live.journal import IdleAdvance
from agents.runtime.fetches import Slices
from agents.runtime.service import Service
from bidloop_contract.durations import SECOND
from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka.cluster import Cluster, Partition
from streams.kafka.reports import now, read_reports

_SLOW_ANSWER = 2 * SECOND


class Idleness:
    """An input is idle once it has been read to its very end for `idle`, and has no watermarks."""

    def __init__(self, service: Service, cluster: Cluster, intakes: Iterable[Intake]) -> None:
        self._service, self._cluster, self._intakes = service, cluster, list(intakes)
        self._idle_s = service.kafka.idle / SECOND
        self._heard_at = {intake.kind: monotonic() for intake in self._intakes}
        self._next_look = 0.0

    @property
    def skew(self) -> int | None:
        """How far arrival times run ahead of the wall clock. Zero or so on live traffic."""
        states = [intake.state for intake in self._intakes if intake.state.newest is not None]
        return max(states, key=lambda state: state.newest or 0).skew if states else None

    def advances(
        self, slices: Slices, offsets: Mapping[Partition, int], watermarks: Mapping[Kind, int]
    ) -> list[IdleAdvance]:
        for intake in self._intakes:
            piece = slices.get(intake.partition)
            if intake.state.ticked or (piece and (piece.records or piece.lag != 0)):
                self._heard_at[intake.kind] = monotonic()
        quiet = [
            intake
            for intake in self._intakes
            if intake.partition in slices
            and monotonic() > self._heard_at[intake.kind] + self._idle_s
        ]
        if not quiet or monotonic() < self._next_look:
            return []
        self._next_look = monotonic() + self._idle_s / 2
        reach = self._reach(quiet, watermarks)
        # What the consumer knows can be old: after a freeze, or while a broker is away.
        asked_at = now()
        ends = self._cluster.ends(intake.partition for intake in quiet) if reach else {}
        if now() - asked_at > _SLOW_ANSWER:  # producers were cut off too, and now catch up
            self._heard_at = dict.fromkeys(self._heard_at, monotonic())
            return []
        return [
            IdleAdvance(
                kind=intake.kind, topic=intake.topic, offset=offset, until=reach[intake.kind]
            )
            for intake in quiet
            if intake.kind in reach
            and (offset := offsets[intake.partition]) == ends[intake.partition]
        ]

    def _reach(self, quiet: list[Intake], watermarks: Mapping[Kind, int]) -> dict[Kind, int]:
        """For each quiet input that may move, the arrival time that it is taken to have reached."""
        kafka, wall, skews = self._service.kafka, now(), [self.skew]
        drained_at = None
        if len(quiet) == len(self._intakes) or kafka.rekey:
            reports = read_reports(self._cluster)
            skews += [report.skew for report in reports.joiners if report]
            drained_at = reports.rekeyer.drained_at if reports.rekeyer else None
        skew = max((skew for skew in skews if skew is not None), default=None)
        reach = {}
        for intake in quiet:
            rekeyed = f"{intake.kind}s" in kafka.rekey
            if rekeyed and drained_at is None:
                continue
            seen_until = min(wall, drained_at or 0) if rekeyed else wall
            bounds = [watermarks[other.kind] for other in self._intakes if other.state.ticked]
            if skew is not None:
                bounds.append(seen_until + min(skew, 0) - self._service.plan.join.reorder - 1)
            if bounds and (until := min(max(bounds), seen_until)) > watermarks[intake.kind]:
                reach[intake.kind] = until
        return reach
