"""The state of a live service, put together from its parts' reports and Kafka's offsets."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from agents.joiner.counts import Counts
from bidloop.config import Config
from bidloop.status.problems import data_problems, model_problems, part_problems
from bidloop_contract.durations import SECOND, format_time
from bidloop_contract.kafka.cluster import Cluster, Partition
from streams.examples import NEVER
from streams.kafka.control import Control, read_control
from streams.kafka.reports import (
    LearnerReport,
    PublisherReport,
    Report,
    Reports,
    ShaderReport,
    now,
    read_reports,
)

_PATIENCE_S = 3

_Offsets = dict[str, dict[int, int]]


def read_status(config: Config, cluster: Cluster) -> dict[str, Any]:
    """What `bidloop status --json` prints. docs/operations.md describes each key."""
    control = read_control(cluster)
    reading = _reading(config, cluster)
    origin = control.metadata.origin if control.metadata else {}
    caught_up, reports = _follow(cluster, control, reading, origin)
    ends = cluster.ends(partition for partitions in reading.values() for partition in partitions)
    named = _by_name(reports)
    parts = [
        _describe(name, named[name], _lag(named[name], partitions, ends, origin))
        for name, partitions in reading.items()
    ]
    joiners = [report for report in reports.joiners if report]
    events = sum((Counts.from_json(report.events) for report in joiners), Counts()).to_json()
    learner, publisher = reports.learner or LearnerReport(), reports.publisher or PublisherReport()
    plan = config.revised(control.changes[learner.config].tables)[0] if control.changes else None
    goals = plan.goals if plan else config.goal_heads()
    problems = [*part_problems(parts), *data_problems(config, goals, reports)]
    return {
        "caught_up": caught_up,
        "problems": problems + list(model_problems(control, learner, publisher)),
        "events": events,
        "weights_sha256": learner.weights_sha256,
        "clock": _time(learner.clock),
        "lag": sum(part["lag"] for part in parts),
        "version": publisher.version,
        "trained_until": _time(publisher.trained_until),
        "pinned": publisher.pinned,
        "canary": publisher.canary,
        "generation": learner.generation,
        "config": learner.config,
        "challengers": learner.summary.get("challengers", {}),
        "calibration": learner.calibration,
        "outages": [
            outage | {key: _time(outage[key]) for key in ("start", "noticed", "end")}
            for outage in learner.summary.get("outages", [])
        ],
        "shading": _shading(reports.shader),
        "parts": parts,
    }


def _reading(config: Config, cluster: Cluster) -> dict[str, list[Partition]]:
    """For each part, in the order in which events pass them, the partitions that make its lag."""
    kafka, kinds = config.kafka, config.kinds()
    rekeyed = [kafka.input_topic(kind) for kind in kinds if f"{kind}s" in kafka.rekey]
    reading = {"rekeyer": [p for t in rekeyed for p in cluster.partitions(t)]} if rekeyed else {}
    for number in range(kafka.partitions):
        reading[f"joiner-{number}"] = [(kafka.keyed_topic(kind), number) for kind in kinds]
    for number in range(kafka.partitions if config.history else 0):
        reading[f"profiler-{number}"] = [(kafka.topic("activity"), number)]
    if kafka.shading:
        reading["shader"] = cluster.partitions(kafka.topic("auctions"))
    reading |= {"learner": cluster.partitions(kafka.topic("examples")), "publisher": []}
    for partition in (
        cluster.partitions(kafka.topic("predictions")) if config.outcomes.record else ()
    ):
        reading[f"recorder-{partition[1]}"] = [partition]
    return reading


def _follow(
    cluster: Cluster, control: Control, reading: dict[str, list[Partition]], origin: _Offsets
) -> tuple[bool, Reports]:
    """Whether what has been sent by now passes all parts within moments, and the last reports.

    Under steady traffic no part is ever at its very end, so each is only asked to get as far as
    the one before it had got.
    """
    optional = {"profilers": "profiler-0", "shader": "shader", "recorders": "recorder-0"}
    read = partial(read_reports, cluster, **{k: part in reading for k, part in optional.items()})
    deadline, reports = time.monotonic() + _PATIENCE_S, read()
    conditions = []

    def soon(condition: Callable[[], object]) -> bool:
        """The earlier ones must still hold, since a part that restarts meanwhile falls back."""
        nonlocal reports
        conditions.append(condition)
        while not all(own() for own in conditions):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
            reports = read()
        return True

    def have_read(role: str) -> bool:
        parts = {name: own for name, own in reading.items() if name.startswith(role)}
        ends = cluster.ends(partition for own in parts.values() for partition in own)
        return soon(
            lambda: all(
                (report := _by_name(reports)[name]) and not _lag(report, own, ends, origin)
                for name, own in parts.items()
            )
        )

    if control.changes and control.changes[-1].after is None:
        return False, reports
    if not (
        all(map(have_read, ["rekeyer", "joiner", "profiler", "shader"]))
        and soon(lambda: reports.learner)
    ):
        return False, reports
    if not soon(
        lambda: all(r and r.forgotten >= len(control.forgotten) for r in reports.profilers)
    ):
        return False, reports
    clocks = [NEVER if r is None or r.clock is None else r.clock for r in reports.joiners]
    needed = control.generation, min(clocks)

    def has_learned() -> bool:
        learner = reports.learner or LearnerReport()
        clock = NEVER if learner.clock is None else learner.clock
        reached = learner.generation, clock
        return reached > needed or (reached == needed and not learner.weights_are_older)

    if not soon(has_learned):
        return False, reports
    cut = (reports.learner or LearnerReport()).last_cut or ()

    def has_published() -> bool:
        publisher = reports.publisher or PublisherReport()
        return bool(publisher.canary) or (publisher.last_cut or ()) >= cut  # cuts wait for a trial

    published = soon(has_published)
    return published, reports


def _by_name(reports: Reports) -> dict[str, Report | None]:
    named = {name: getattr(reports, name) for name in ("rekeyer", "learner", "publisher", "shader")}
    named |= {f"profiler-{number}": report for number, report in enumerate(reports.profilers)}
    named |= {f"recorder-{number}": report for number, report in enumerate(reports.recorders)}
    return named | {f"joiner-{number}": report for number, report in enumerate(reports.joiners)}


def _lag(
    report: Report | None, partitions: list[Partition], ends: dict[Partition, int], origin: _Offsets
) -> int:
    offsets = origin | (report.offsets if report else {})
    return sum(max(ends[t, n] - offsets.get(t, {}).get(n, 0), 0) for t, n in partitions)


def _describe(name: str, report: Report | None, lag: int) -> dict[str, Any]:
    return {
        "name": name,
        "worker": report.worker if report else None,
        "reported_s_ago": round((now() - report.at) / SECOND, 1) if report else None,
        "lag": lag,
        "clock": _time(getattr(report, "clock", None)),
        "checkpointed_at": _time(report.checkpointed_at if report else None),
        "checkpoint_problem": report.checkpoint_problem if report else None,
        "stopped": report.stopped if report else None,
    }


def _shading(report: ShaderReport | None) -> dict[str, Any] | None:
    counts = report and report.model_dump(include={"auctions", "rejected", "published"})
    return counts | {"published_at": _time(report.published_at)} if report and counts else None


def _time(micros: int | None) -> str | None:
    return None if micros is None else format_time(micros)
