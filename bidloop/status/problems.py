"""What is wrong with a live service, in sentences that say what to do."""

from collections.abc import Iterator
from typing import Any

from agents.learner.guard.alarms import feed_name
from agents.runtime.monitoring.feeds import feed_problems
from bidloop.config import Config
from bidloop_contract.config.goals import Goals
from bidloop_contract.durations import DAY, HOUR, MINUTE, SECOND, format_time
from state.migrations import upgrade_outage
from streams.kafka.control import Control
from streams.kafka.reports import LearnerReport, PublisherReport, Reports

_SILENT = MINUTE
_CLOCK_GAP = 10 * MINUTE
_HELD = 3


def roughly(micros: float) -> str:
    """A length of time in one round figure.

    >>> roughly(45 * SECOND), roughly(200 * MINUTE)
    ('45 s', '3 h')
    """
    units = ((DAY, "days"), (HOUR, "h"), (MINUTE, "min"))
    size, unit = next(((size, unit) for size, unit in units if micros >= 2 * size), (SECOND, "s"))
    return f"{max(micros, 0) / size:,.0f} {unit}"


def part_problems(parts: list[dict[str, Any]]) -> Iterator[str]:
    if absent := [part["name"] for part in parts if part["reported_s_ago"] is None]:
        yield f"Never heard from: {', '.join(absent)}. Start `bidloop run`."
    running = [part for part in parts if not part["stopped"]]
    if silent := [part for part in running if (part["reported_s_ago"] or 0) * SECOND > _SILENT]:
        least = roughly(min(part["reported_s_ago"] for part in silent) * SECOND)
        names = ", ".join(part["name"] for part in silent)
        yield f"Silent for {least} or more: {names}. Check that their workers run."
    for part in parts:
        if part["stopped"]:
            yield f"The {part['name']} has stopped on {part['worker']}: {part['stopped']}"
        elif part["checkpoint_problem"]:
            yield f"The {part['name']} cannot save checkpoints: {part['checkpoint_problem']}"


def data_problems(config: Config, goals: Goals, reports: Reports) -> Iterator[str]:
    feeding = [report for report in (*reports.joiners, reports.shader) if report]
    for problem in feed_problems(
        feeding, config.kafka.prefix, goals, attributes=config.attributes_live()
    ):
        yield problem.text
    if held := [
        r.held_up
        for r in (reports.rekeyer, *reports.joiners, *reports.recorders)
        if r and r.held_up
    ]:
        yield f"Reading is held up: {held[0]}"
    marks = {
        (kind, number): mark
        for number, report in enumerate(reports.joiners)
        for kind, mark in (report.watermarks.items() if report else ())
    }
    if known := [mark for mark in marks.values() if mark is not None]:
        (kind, number), least = min(marks.items(), key=lambda item: (item[1] is not None, item[1]))
        if least is None or max(known) - least > _CLOCK_GAP:
            behind = (
                "have not begun" if least is None else f"are {roughly(max(known) - least)} behind"
            )
            yield (
                f"The clock waits for the {kind}s of partition {number}, which {behind}. Look "
                "for a stopped joiner or rekeyer, an open transaction, or a replay left halfway."
            )


def model_problems(
    control: Control, learner: LearnerReport, publisher: PublisherReport
) -> Iterator[str]:
    for outage in map(upgrade_outage, learner.open_outages):
        whose = outage["segment"] and f'{outage["field"] or "advertiser"} "{outage["segment"]}"'
        yield (
            f"The {feed_name(outage)} of {whose or 'all traffic'} {outage['cause']}, from "
            f"{format_time(outage['start'])}. {outage['remedy']} Until they are normal again, "
            "the model learns nothing from them."
        )
    if control.changes and control.changes[-1].after is None:
        yield "A change of the config is pending. The clock stands until all joiners have agreed."
    yield from learner.summary.get("problems", [])
    yield from publisher.problems
    if publisher.pinned is not None:
        yield f"Version {publisher.pinned} is pinned. `bidloop models unpin` lets new ones in."
    if control.pinned != publisher.pinned:
        order = "unpin" if control.pinned is None else f"pin version {control.pinned}"
        yield f"The publisher has not carried out the order to {order}. See its log."
    if publisher.held_in_a_row >= _HELD:
        held = publisher.held_in_a_row
        yield f"The gate has held {held} candidates in a row. `bidloop models list` says why."
