"""The live service's summary: from its outcomes, and from what its parts tell Kafka."""

import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from agents.plan import Plan
from bidloop.changes import running_changes
from bidloop.config import Config
from bidloop.report.outcomes import Selection
from bidloop.report.scorecard import Json
from bidloop.report.summary import described, from_outcomes
from bidloop.status import read_status
from bidloop_contract.durations import format_time
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import TIMEOUT_MS, Cluster, client_options, explained
from bidloop_contract.kafka.model_topic import ModelReader
from state.outcome_files import mirror
from streams.examples import NEVER
from streams.kafka.reports import LearnerReport, Reports, known_time, read_reports


@dataclass(frozen=True)
class LiveService:
    """As it stood at one moment. `folder` has a copy of its outcomes."""

    config: Config
    plan: Plan
    folder: Path
    status: Json
    reports: Reports
    versions: list[Json]
    warnings: list[str]
    begins: int | None
    """When a goal last changed its meaning. Labels from before cannot be added to later ones."""

    @classmethod
    def read(cls, config: Config, folder: Path, patience_s: float = 90.0) -> Self:
        """It waits so long for the recorders to write what the learner has learned by now."""
        kafka = config.kafka
        if not config.outcomes.record:
            raise InputError("The service keeps no outcomes: record under [outcomes] is false.")
        with explained(kafka), Cluster(kafka) as cluster:
            changes, status = running_changes(cluster), read_status(config, cluster)
            # Under steady traffic they always trail a little, so only a wait can tell.
            is_behind = patience_s > 0 and not _recorded(cluster, patience_s)
            warnings = ["The recorders are behind."] if is_behind else []
            reports = read_reports(cluster, recorders=True, profilers=bool(config.identity))
            with ModelReader(kafka.topic("models"), client_options(kafka), TIMEOUT_MS / 1000) as r:
                r.catch_up()
        made = changes[: (reports.learner or LearnerReport()).config + 1]
        *_, plan = plans = [config.revised(change.tables)[0] for change in made]
        steps = zip(made[1:], pairwise(plans), strict=True)
        begins = max((c.after or NEVER for c, pair in steps if _redefines(*pair)), default=NEVER)
        places = {own.place for own in reports.recorders if own and own.place}
        if place := config.outcomes.path or min(places, default=None):
            mirror(place, folder)
        for number, own in enumerate(reports.recorders):
            if own and own.has_rows and not any(folder.glob(f"*/*/{number:03d}-*")):
                raise InputError(
                    f"The outcomes of recorder-{number} are not in {place}. Set path under "
                    "[outcomes] to a folder or bucket that the recorders and this machine reach."
                )
        published = [
            {"version": own.version, "time": own.trained_until, "published": True}
            | {"cause": "", "heads": {}, **own.gate}
            for own in r.catalog.manifests.values()
        ]
        versions = sorted([*published, *r.catalog.held], key=lambda record: record["time"])
        return cls(config, plan, folder, status, reports, versions, warnings, known_time(begins))

    @property
    def clock(self) -> int | None:
        return (self.reports.learner or LearnerReport()).clock

    def selection(self, since: int | None = None, campaign: str | None = None) -> Selection:
        return Selection(
            self.folder, max(filter(None, [since, self.begins]), default=None), campaign
        )

    def notes(self, since: int | None = None) -> list[str]:
        if self.begins is None or (since or NEVER) >= self.begins:
            return []
        return [
            f"A goal or its window changed at {format_time(self.begins)}, so the figures begin "
            "then. The tables of outcomes still hold the earlier auctions."
        ]

    def facts(self) -> Json:
        """The parts of the summary that no outcome bears on."""
        learner = self.reports.learner or LearnerReport()
        return {
            "live": True,
            "events": self.status["events"],
            "view_through": sum(own.view_through for own in self.reports.joiners if own),
            "weights_sha256": learner.weights_sha256,
            "end": self.clock,
            **described(self.plan, learner.summary),
            "identity": next((own.identity for own in self.reports.profilers[:1] if own), None),
            "version": self.status["version"],
            "versions": self.versions,
            "warnings": [*self.status["problems"], *self.warnings],
        }

    def summary(self, since: int | None = None, campaign: str | None = None) -> dict[str, Any]:
        facts: Json = self.facts() | {"campaign": campaign}
        facts["warnings"] += self.notes(since)
        return facts | from_outcomes(self.config, self.plan, self.selection(since, campaign), facts)


def _redefines(old: Plan, new: Plan) -> bool:
    """A goal that comes or goes leaves the others as they were."""
    shared = old.goals.steps.keys() & new.goals.steps.keys()
    was, now = ([h for h in plan.goals.heads if h.goal in shared] for plan in (old, new))
    return not shared or {*was} != {*now}


def _recorded(cluster: Cluster, patience_s: float) -> bool:
    deadline, ends = time.monotonic() + patience_s, None
    asked = (read_reports(cluster).learner or LearnerReport()).clock
    while True:
        reports = read_reports(cluster, recorders=True)
        sent = (reports.learner or LearnerReport()).sent_until
        if ends is None and (asked is None or (sent is not None and sent >= asked)):
            ends = cluster.ends(cluster.partitions(cluster.kafka.topic("predictions")))
        written = [own.written if own else 0 for own in reports.recorders]
        if ends is not None and all(written[number] >= end for (_, number), end in ends.items()):
            return True
        parts = (reports.learner, *reports.recorders)
        if time.monotonic() > deadline or not all(own and own.is_at_work() for own in parts):
            return False
        time.sleep(0.3)
