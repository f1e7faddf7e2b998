"""Drives the joiner, the learner and the publisher over logs."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agents.cluster import DaskCluster
from agents.joiner.counts import Counts
from agents.joiner.goals import unmet_goals
from agents.joiner.stage import scratch_joiner
from agents.learner.feedback import converters_of
from agents.learner.servers import ParameterServers
from agents.learner.stage import Learner
from agents.learner.steps import Gathering, Step
from agents.plan import Plan
from agents.runtime import heap
from bidloop.backtests.folder import RejectedRows, prepare
from bidloop.backtests.sharding.stages import ShardedStages
from bidloop.backtests.stages import LocalStages
from bidloop.backtests.user_logs import UserLogs
from bidloop.config import Config
from bidloop.report import write_report
from bidloop.report.outcomes import Selection
from bidloop.report.summary import described, from_outcomes
from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from state.checkpoints import Checkpoints
from state.migrations import STATE_FORMAT
from streams.creatives.catalogue import Catalogue
from streams.files import Timeline

if TYPE_CHECKING:
    from bidloop.backtests.versions import Versions


def run_backtest(
    config: Config,
    logs: Timeline,
    out: Path,
    progress: Callable[[float], None] | None = None,
    report: bool = True,
    cluster: DaskCluster | None = None,
) -> dict[str, Any]:
    """Run the loop, write its results into `out` and return the summary."""
    plan = replace(config.plan(timed=logs.timed), trainers=config.cluster.trainers)
    prepared = UserLogs(config, logs, out / "state" / "profiles")
    catalogue = plan.creatives and Catalogue(plan.creatives, plan.missing)
    creatives = catalogue and catalogue.read(progress)
    prepare(out)
    weights = Checkpoints(str(out.absolute() / "state"), "weights")
    servers, start = ParameterServers(weights, cluster), None
    with (
        ExitStack() as stack,
        (out / "rejected.csv").open("w", encoding="utf-8", newline="") as file,
    ):
        stack.callback(servers.release)
        converters = _converters(plan, config, logs) if plan.looks_ahead else None
        stages = (
            ShardedStages(plan, prepared, out, stack, cluster)
            if cluster
            else LocalStages(plan, prepared, out, stack)
        )
        learner = Learner(plan, stages.partitions, servers=servers)
        if creatives:
            learner.know(creatives)
        learner.converters, versions = converters, _versions(plan, out, stages.serve)
        rejected, recording = RejectedRows(file), Gathering(stages.record)

        def steps() -> Iterator[Step]:
            for piece, batch in stages.batches():
                rejected.note(piece.rejections)
                learner.push(batch)
                yield from learner.advance(patient=True)
                if runs := learner.runs():
                    weights.keep_files(runs)
                    heap.trim()  # evictions leave large holes
                if progress:
                    progress(piece.progress)
            yield from learner.advance()
            weights.keep_files(learner.runs())

        for step in steps():
            if step.work:
                start = int(step.work.rows.due[0]) if start is None else start
                recording.add(step.work)
            if step.snapshot and versions:
                versions.consider(step.snapshot, learner.clock)
        recording.flush()
        if versions and start is not None and not (learner.rests() and versions.is_current):
            versions.consider(learner.final_snapshot(), learner.clock)
        counts, event_names = stages.finish()

    unmet, is_fatal = unmet_goals(event_names, plan.goals)
    if is_fatal:
        prepare(out)
        raise InputError(" ".join(unmet))
    _save_state(plan, learner, versions, out / "state")
    summary = {
        "events": counts.to_json(),
        "view_through": counts.view_through,
        "weights_sha256": learner.weights_sha256(),
        "start": start,
        "end": None if start is None else learner.clock,
        **described(plan, learner.summary()),
        "identity": prepared.linker and prepared.linker.summary(),
        "fields": learner.funnel.table.usage(),
        "versions": versions.records if versions else [],
        "contributions": versions.publisher.contributions() if versions else [],
        "warnings": [*logs.warnings, *unmet, *_poorly_joined(counts), *learner.problems()],
    }
    summary["warnings"] += catalogue.problems() if catalogue else []
    summary |= from_outcomes(config, plan, Selection(out / "outcomes"), summary)
    (out / "summary.json").write_text(json.dumps(summary, indent=2, allow_nan=False), "utf-8")
    if report:
        write_report(out, summary)
    return summary


def _converters(plan: Plan, config: Config, logs: Timeline) -> Array:
    with scratch_joiner(plan.joining) as ahead_of_time:
        return converters_of(map(ahead_of_time.take, UserLogs(config, logs)))


def _poorly_joined(counts: Counts) -> Iterator[str]:
    for kind, fates in counts.to_json().items():
        lost = fates["dropped"]["unmatched"] + fates["dropped"]["outside_window"]
        # View-through has the right ids, and the report tells of it.
        if lost > fates["read"] / 2 and not (
            kind == Kind.CONVERSION and counts.view_through > lost / 5
        ):
            yield (
                f"Most {kind}s found nothing to join, so the rates are far too low. `bidloop "
                "check` looks for the cause."
            )


def _versions(plan: Plan, out: Path, serve: Callable[..., None]) -> "Versions | None":
    if plan.publish.every is None:
        return None
    from bidloop.backtests.versions import Versions  # ONNX is slow to import

    return Versions(plan, out / "models", serve)


def _save_state(plan: Plan, learner: Learner, versions: "Versions | None", folder: Path) -> None:
    """What a live service needs to start where the backtest ended."""
    (folder / "learner.bin").write_bytes(learner.to_bytes())
    if versions:
        (folder / "publisher.bin").write_bytes(versions.publisher.to_bytes())
    (folder / "format.json").write_text(json.dumps({"format": STATE_FORMAT}), "utf-8")
    (folder / "fingerprint.json").write_text(json.dumps(plan.fingerprint()), "utf-8")
