"""What all workers of one service agree on: its identity, and each config that it has had."""

import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from agents.joiner.plan import JoinPlan
from agents.plan import Plan
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.config.sources import Sources
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import Partition
from state.checkpoints import Checkpoints
from state.header import StateHeader, check_fingerprint
from state.migrations import READABLE_FORMATS, STATE_FORMAT
from state.settings import OutcomeSettings, StateSettings
from streams.kafka.control import Change, ServiceMetadata

Configure = Callable[[Mapping[str, Any]], tuple[Plan, Sources]]
"""From the tables of a change, and the worker's own config for the rest."""


@dataclass(frozen=True)
class Revision:
    """One config of the service."""

    change: Change
    plan: Plan
    sources: Sources

    @property
    def after(self) -> int | None:
        """It holds for what is due after this time. None until the joiners have agreed on one."""
        return self.change.after


@dataclass(frozen=True)
class Service:
    revisions: tuple[Revision, ...]
    """By their numbers. The first holds from the start."""
    configure: Configure
    kafka: KafkaSettings
    state: StateSettings
    outcomes: OutcomeSettings
    metadata: ServiceMetadata
    accept_loss: bool = False
    """The operator has agreed to go on past records that are gone or cannot be joined."""
    scheduler: str | None = None

    @property
    def plan(self) -> Plan:
        """The latest."""
        return self.revisions[-1].plan

    @property
    def sources(self) -> Sources:
        return self.revisions[-1].sources

    @property
    def worker(self) -> str:
        return f"{socket.gethostname()}:{os.getpid()}"

    @property
    def header(self) -> StateHeader:
        return StateHeader(service=self.metadata.service, fingerprint=self.metadata.fingerprint)

    @property
    def attributes(self) -> bool:
        """Whether conversions without an id go from the rekeyer to the profilers, and on."""
        return self.sources.attributes_live()

    @property
    def profilers(self) -> int:
        return self.sources.profilers(self.kafka.partitions)

    @property
    def outcome_place(self) -> str:
        usual = f"{self.state.checkpoint_place.rstrip('/')}/{self.metadata.service}/outcomes"
        return self.outcomes.path or usual

    def knows(self, changes: Sequence[Change]) -> bool:
        return not changes or [own.change for own in self.revisions] == list(changes)

    def following(self, changes: Sequence[Change]) -> Self:
        """With the changes that the control topic has now."""
        revisions = []
        for change in changes:
            known = self.revisions[change.number :][:1]
            if known and known[0].change.tables == change.tables:
                revisions.append(replace(known[0], change=change))
            else:
                revisions.append(Revision(change, *self.configure(change.tables)))
        return replace(self, revisions=tuple(revisions) or self.revisions)

    def reading(self, number: int, arrivals_after: int) -> tuple[JoinPlan, Sources]:
        """How to read events for this config. Until it holds, they are due under earlier ones."""
        *earlier, own = self.revisions[: number + 1]
        holds = own.after is not None and own.after <= arrivals_after
        earlier = [] if holds else earlier[own.change.oldest :]
        plan = own.plan.joining.including(revision.plan.joining for revision in earlier)
        return plan, own.sources.including([revision.sources for revision in earlier])

    def plans_after(self, number: int) -> list[Plan]:
        return [revision.plan for revision in self.revisions[number + 1 :]]

    def revision_at(self, time: int) -> Revision:
        """The one under which a snapshot of this time was taken."""
        return [own for own in self.revisions if own.after is not None and own.after <= time][-1]

    def checkpoints(self, unit: str, saved_in: str | None) -> Checkpoints:
        """`saved_in` is where the unit's earlier checkpoints went."""
        place = self.state.checkpoint_place
        used = saved_in == place and not self.accept_loss
        return Checkpoints(place, f"{self.metadata.service}/{unit}", used=used)

    def origin(self, partition: Partition) -> int:
        topic, number = partition
        return self.metadata.origin.get(topic, {}).get(number, 0)

    def backtest(self) -> Path | None:
        """The backtest's folder, for a stage that has no state of its own yet."""
        if self.metadata.backtest is None:
            return None
        folder, plan = self.state.start_from, self.revisions[0].plan
        if folder is None or read_backtest(folder, plan)[0] != self.metadata.backtest:
            raise InputError(
                f"This service began from a backtest with weights_sha256 {self.metadata.backtest}, "
                "and no checkpoint replaces it yet. Point start_from under [state] at its folder."
            )
        return folder


def read_backtest(folder: Path, plan: Plan) -> tuple[str, int]:
    """Its weights' hash and the end of its logs."""
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        stated = json.loads((folder / "state" / "format.json").read_bytes())["format"]
        fingerprint = json.loads((folder / "state" / "fingerprint.json").read_bytes())
        weights, end = summary["weights_sha256"], int(summary["end"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"[state] start_from: {folder} is not the output of a backtest on logs with times "
            f"({error}). Give the folder that `bidloop backtest --out` wrote."
        ) from None
    if stated not in READABLE_FORMATS:
        raise InputError(
            f"[state] start_from: {folder} has state format {stated}, and this release reads "
            f"up to {STATE_FORMAT}. Run the backtest again with this release."
        )
    check_fingerprint(fingerprint, plan.fingerprint(), f"the backtest in {folder}")
    return weights, end
