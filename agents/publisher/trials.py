"""The publisher's watch over the canary and the experiment. All its state is on the model topic."""

import logging
from time import monotonic
from typing import Any

from agents.plan import Plan
from agents.publisher.guardrails import Ruling, rule
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka.cluster import Cluster
from bidloop_contract.models.experiment import Canary
from streams.kafka.model_writer import ModelWriter
from streams.kafka.reports import LearnerReport, now, read_report

_EVERY_S = 2.0

_log = logging.getLogger(__name__)


class Trials:
    def __init__(self, plan: Plan, cluster: Cluster, writer: ModelWriter) -> None:
        self._plan, self._cluster, self._writer = plan, cluster, writer
        self._next_look = 0.0
        self._ruling: Ruling | None = None
        self._uplift_problem: str | None = None
        self._pass_on_experiment()

    def new(self) -> Canary | None:
        """The trial that a version must pass. The writer fills in its number."""
        if not (share := self._plan.canary.share):
            return None
        return Canary(version=0, share=share, started=now(), clock=self._learner().clock)

    def watch(self) -> bool:
        """Returns whether a trial has ended."""
        if monotonic() < self._next_look:
            return False
        self._next_look, self._ruling = monotonic() + _EVERY_S, None
        self._pass_on_experiment()
        if (canary := self._writer.catalog.on_trial) is None:
            return False
        ruling = self._judge(canary)
        if ruling.promote is None:
            self._ruling = ruling
            return False
        self._writer.end_trial(ruling.promote, ruling.record())
        if ruling.promote:
            _log.info("Promoted the canary, version %d: %s", canary.version, ruling.reason)
        else:
            _log.warning("Rolled back the canary, version %d: %s", canary.version, ruling.reason)
        return True

    def standing(self) -> dict[str, Any] | None:
        if (canary := self._writer.catalog.on_trial) is None:
            return None
        ruling = self._ruling or Ruling(None, "it has just begun", {})
        return {"version": canary.version, "share": canary.share, **ruling.record()}

    def problems(self) -> list[str]:
        catalog = self._writer.catalog
        found = [self._uplift_problem] if self._uplift_problem else []
        for cell in catalog.experiment.cells if catalog.experiment else ():
            if cell.version and not catalog.is_whole(cell.version):
                found.append(
                    f'Cell "{cell.name}" names version {cell.version}, which is not on the model '
                    "topic, so it bids with the current one."
                )
            if cell.value == "incremental" and catalog.experiment and not catalog.experiment.uplift:
                found.append(
                    f'Cell "{cell.name}" bids on attributed value until `bidloop experiment '
                    "uplift` has written a model."
                )
        last = catalog.trials[-1] if catalog.trials else {}
        if last.get("version", 0) > (catalog.current or 0) and catalog.pinned is None:
            found.append(
                f"The canary, version {last['version']}, was rolled back: {last['reason']}."
            )
        elif last.get("guardrails") == {} and self._plan.canary.share:
            found.append("The last canary had no traffic. Bidders must log `canary` and `version`.")
        return found

    def _judge(self, canary: Canary) -> Ruling:
        learner = self._learner()
        tally = learner.summary.get("canary", {}).get(str(canary.version))
        since = tally["since"] if tally else canary.clock
        # By both clocks: a learner that stands still sees nothing, and one that catches up races.
        ran_for = now() - canary.started
        if since is not None:
            ran_for = min(ran_for, (learner.clock or since) - since)
        converts = Kind.CONVERSION in self._plan.kinds
        return rule(tally, canary.share, self._plan.canary, converts=converts, ran_for=ran_for)

    def _pass_on_experiment(self) -> None:
        settings = self._plan.experiment
        try:
            self._writer.set_experiment(settings.for_bidders() if settings else None)
        except InputError as error:  # bidders keep what they have
            self._uplift_problem = str(error)
        else:
            self._uplift_problem = None

    def _learner(self) -> LearnerReport:
        return read_report(self._cluster, LearnerReport) or LearnerReport()
