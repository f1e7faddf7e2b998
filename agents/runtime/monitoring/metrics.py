"""The roles' latest reports as Prometheus metrics. docs/operations.md lists them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from agents.runtime.monitoring.feeds import feed_problems
from agents.runtime.task_manager import TaskManager
from bidloop_contract.durations import SECOND
from state.migrations import upgrade_outage
from streams.kafka.reports import JoinerReport, LearnerReport, PublisherReport, Report

METRICS = {
    "ready": "1 if the role is at work here, or stands by for a worker that is.",
    "lag_records": "Offsets that the role has yet to read.",
    "clock_seconds": "The stage's clock, which is arrival time, since the epoch.",
    "checkpoint_seconds": "When the stage's checkpoint was last up to date, since the epoch.",
    "checkpoint_failing": "1 if the stage's last checkpoint could not be saved.",
    "events_read_total": "Events that the clock has reached.",
    "events_used_total": "Events accepted into a window.",
    "events_dropped_total": "Events dropped, by reason.",
    "events_late_total": "Events that came behind their input's watermark.",
    "events_waiting": "Events held for a missing parent.",
    "feed_problem": "1 while a feed's recent events have this problem.",
    "calibration_ratio": "Predicted over observed on recent labels. 1 is right.",
    "log_loss": "On recent labels, each predicted before it was learned.",
    "campaign_predicted": "Recent predicted positives of one of the largest campaigns.",
    "campaign_observed": "Its recent positives.",
    "campaign_log_loss": "Its log loss on recent labels.",
    "challenger_loss_difference": "The share by which a challenger loses more. Below 0 is better.",
    "outages": "The guard's alarms that are open now.",
    "generation": "The number of rewinds.",
    "model_version": "The version in service.",
    "model_trained_until_seconds": "Where the data of that version ends, since the epoch.",
    "model_pinned": "1 while a rollback keeps new versions out.",
    "model_held_in_a_row": "Candidates that the gate has held back since the last version.",
    "publish_every_seconds": "The configured time between versions.",
}

_Sample = tuple[str, dict[str, str], float | None]


class RoleMetrics(Collector):
    def __init__(self, managers: Sequence[TaskManager]) -> None:
        self._roles = managers

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for manager in self._roles:
            for name, labels, value in _samples(manager):
                if value is not None:
                    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                    family = families.setdefault(name, kind(f"bidloop_{name}", METRICS[name]))
                    labels = {"prefix": manager.service.kafka.prefix, **labels}
                    family.add_sample(f"bidloop_{name}", labels, value)
        return families.values()


def _samples(manager: TaskManager) -> Iterator[_Sample]:
    named = {"role": manager.role.name}
    yield "ready", named, manager.trouble is None
    for (topic, number), lag in manager.lags.items():
        yield "lag_records", named | {"topic": topic, "partition": str(number)}, lag
    service = manager.service
    for feed, cause, _ in feed_problems(
        manager.reports.values(),
        service.kafka.prefix,
        service.plan.goals,
        attributes=service.attributes,
    ):
        yield "feed_problem", {"kind": feed, "cause": cause}, 1
    for unit, report in manager.reports.items():
        yield from _of_any(report, named | {"partition": str(unit)})
        if isinstance(report, JoinerReport):
            yield from _of_joiner(report, str(unit))
        elif isinstance(report, LearnerReport):
            yield from _of_learner(report)
        elif isinstance(report, PublisherReport):
            yield "model_version", {}, report.version
            yield "model_trained_until_seconds", {}, _seconds(report.trained_until)
            yield "model_pinned", {}, report.pinned is not None
            yield "model_held_in_a_row", {}, report.held_in_a_row
            yield "publish_every_seconds", {}, _seconds(manager.service.plan.publish.every)


def _of_any(report: Report, labels: dict[str, str]) -> Iterator[_Sample]:
    yield "clock_seconds", labels, _seconds(getattr(report, "clock", None))
    yield "checkpoint_seconds", labels, _seconds(report.checkpointed_at)
    yield "checkpoint_failing", labels, report.checkpoint_problem is not None


def _of_joiner(report: JoinerReport, partition: str) -> Iterator[_Sample]:
    for kind, counts in report.events.items():
        labels = {"kind": kind, "partition": partition}
        for fate in ("read", "used", "late"):
            yield f"events_{fate}_total", labels, counts[fate]
        yield "events_waiting", labels, counts["waiting"]
        for reason, count in counts["dropped"].items():
            yield "events_dropped_total", labels | {"reason": reason}, count


def _of_learner(report: LearnerReport) -> Iterator[_Sample]:
    yield "generation", {}, report.generation
    feeds = [upgrade_outage(outage)["feed"] for outage in report.open_outages]
    for kind in ("click", "conversion"):
        yield "outages", {"kind": kind}, feeds.count(f"{kind}s")
    for head, ratio in report.calibration.items():
        yield "calibration_ratio", {"head": head}, ratio
    for head, own in report.summary.get("calibration", {}).items():
        yield "log_loss", {"head": head}, own.get("log_loss")
    for campaign, heads in report.summary.get("campaigns", {}).items():
        for (head, own), figure in product(heads.items(), ("predicted", "observed", "log_loss")):
            yield f"campaign_{figure}", {"campaign": campaign, "head": head}, own[figure]
    for name, own in report.summary.get("challengers", {}).items():
        for measure in ("click", "conversion", "value"):
            labels = {"challenger": name, "measure": measure}
            yield "challenger_loss_difference", labels, own[measure] and own[measure]["difference"]


def _seconds(micros: int | None) -> float | None:
    return None if micros is None else micros / SECOND
