"""The state of a live service, put together from its parts' reports and Kafka's offsets."""

from collections.abc import Iterator
from typing import Any

from agents.counts import Counts
from bidloop.config import Config
from streams.cluster import Cluster, Partition
from streams.control import Control, read_control
from streams.durations import DAY, HOUR, MINUTE, SECOND, format_time
from streams.reports import LearnerReport, PublisherReport, Report, Reports, now, read_reports

_SILENT = MINUTE
_CLOCK_GAP = 10 * MINUTE
_BAD_SHARE = 0.01
_HELD = 3


def read_status(config: Config, cluster: Cluster) -> dict[str, Any]:
    """What `bidloop status --json` prints. docs/operations.md describes each key."""
    control = read_control(cluster)
    reports = read_reports(cluster)  # before the ends, so that a lag is never understated
    parts = _parts(config, cluster, control, reports)
    joiners = [report for report in reports.joiners if report]
    events = sum((Counts.from_json(report.events) for report in joiners), Counts()).to_json()
    learner, publisher = reports.learner or LearnerReport(), reports.publisher or PublisherReport()
    clocks = [report.clock if report else None for report in reports.joiners]
    slowest = None if None in clocks else min(clock for clock in clocks if clock is not None)
    caught_up = (
        not any(part["lag"] for part in parts)
        and len(joiners) == len(clocks)
        and reports.learner is not None
        and learner.generation == control.generation
        and (slowest is None or (learner.clock is not None and learner.clock >= slowest))
        and (learner.last_cut or ()) <= (publisher.last_cut or ())
    )
    problems = [*_part_problems(parts), *_data_problems(events, reports)]
    return {
        "caught_up": caught_up,
        "problems": problems + list(_model_problems(control, learner, publisher)),
        "events": events,
        "weights_sha256": learner.weights_sha256,
        "clock": _time(learner.clock),
        "lag": sum(part["lag"] for part in parts),
        "version": publisher.version,
        "trained_until": _time(publisher.trained_until),
        "pinned": publisher.pinned,
        "generation": learner.generation,
        "calibration": learner.calibration,
        "outages": [
            outage | {key: _time(outage[key]) for key in ("start", "noticed", "end")}
            for outage in learner.summary.get("outages", [])
        ],
        "parts": parts,
    }


def roughly(micros: float) -> str:
    """A length of time in one round figure.

    >>> roughly(45 * SECOND), roughly(200 * MINUTE)
    ('45 s', '3 h')
    """
    units = ((DAY, "days"), (HOUR, "h"), (MINUTE, "min"))
    size, unit = next(((size, unit) for size, unit in units if micros >= 2 * size), (SECOND, "s"))
    return f"{max(micros, 0) / size:,.0f} {unit}"


def _parts(
    config: Config, cluster: Cluster, control: Control, reports: Reports
) -> list[dict[str, Any]]:
    kafka = config.kafka
    reading: list[tuple[str, Report | None, list[Partition]]] = [
        (f"joiner-{n}", report, [(kafka.keyed_topic(kind), n) for kind in config.kinds()])
        for n, report in enumerate(reports.joiners)
    ]
    if kafka.rekey:
        topics = [kafka.input_topic(kind) for kind in config.kinds() if f"{kind}s" in kafka.rekey]
        reading.insert(
            0, ("rekeyer", reports.rekeyer, [p for t in topics for p in cluster.partitions(t)])
        )
    reading.append(("learner", reports.learner, cluster.partitions(kafka.topic("examples"))))
    reading.append(("publisher", reports.publisher, []))
    ends = cluster.ends(partition for *_, partitions in reading for partition in partitions)
    origin = control.charter.origin if control.charter else {}
    parts = []
    for name, report, partitions in reading:
        offsets = origin | (report.offsets if report else {})
        parts.append(
            {
                "name": name,
                "worker": report.worker if report else None,
                "reported_s_ago": round((now() - report.at) / SECOND, 1) if report else None,
                "lag": sum(
                    max(ends[t, n] - offsets.get(t, {}).get(n, 0), 0) for t, n in partitions
                ),
                "clock": _time(getattr(report, "clock", None)),
                "checkpointed_at": _time(report.checkpointed_at if report else None),
                "checkpoint_problem": report.checkpoint_problem if report else None,
                "stopped": report.stopped if report else None,
            }
        )
    return parts


def _part_problems(parts: list[dict[str, Any]]) -> Iterator[str]:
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


def _data_problems(events: dict[str, dict[str, Any]], reports: Reports) -> Iterator[str]:
    for kind, counts in events.items():
        bad = counts["dropped"]["invalid"] + counts["dropped"]["future"]
        if bad > _BAD_SHARE * counts["read"]:
            share = bad / counts["read"]
            yield f"{share:.0%} of {kind}s were rejected. The rejected topic says why."
        if counts["late"] > _BAD_SHARE * counts["read"] > 0:
            yield f"{counts['late']:,} {kind}s came late. Raise reorder under [join]."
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
            yield f"The clock waits for the {kind}s of partition {number}, which {behind}."


def _model_problems(
    control: Control, learner: LearnerReport, publisher: PublisherReport
) -> Iterator[str]:
    for outage in learner.open_outages:
        whose = "everyone" if outage["segment"] is None else f'"{outage["segment"]}"'
        yield (
            f"No conversions have come for {whose} since {format_time(outage['start'])}. Check "
            "the postbacks. Until they are back, the model learns nothing from the silence."
        )
    if publisher.pinned is not None:
        yield f"Version {publisher.pinned} is pinned. `bidloop models unpin` lets new ones in."
    if control.pinned != publisher.pinned:
        order = "unpin" if control.pinned is None else f"pin version {control.pinned}"
        yield f"The publisher has not carried out the order to {order}. See its log."
    if publisher.held_in_a_row >= _HELD:
        held = publisher.held_in_a_row
        yield f"The gate has held {held} candidates in a row. `bidloop models list` says why."


def _time(micros: int | None) -> str | None:
    return None if micros is None else format_time(micros)
