"""Drives the joiner, the learner and the publisher over logs."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agents.joiner.counts import Counts
from agents.joiner.goals import unmet_goals
from agents.joiner.stage import Joiner, scratch_joiner
from agents.learner.feedback import converters_of
from agents.learner.stage import Learner
from agents.plan import Plan
from agents.recorder.serving import Serving
from bidloop.backtests.folder import RejectedRows, prepare
from bidloop.backtests.recording import Recording
from bidloop.backtests.user_logs import UserLogs
from bidloop.config import Config
from bidloop.report import write_report
from bidloop.report.outcomes import Selection
from bidloop.report.summary import described, from_outcomes
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from bidloop_contract.store import Store
from state.migrations import STATE_FORMAT
from streams.ahead import ahead
from streams.examples import ExampleBatch
from streams.files import Timeline
from streams.frames import Logs, LogSlice

if TYPE_CHECKING:
    from bidloop.backtests.versions import Versions


def run_backtest(
    config: Config,
    logs: Timeline,
    out: Path,
    progress: Callable[[float], None] | None = None,
    report: bool = True,
) -> dict[str, Any]:
    """Run the loop, write its results into `out` and return the summary."""
    plan = config.plan(timed=logs.timed)
    prepared = UserLogs(config, logs, out / "state" / "profiles")
    prepare(out)
    learner, versions = Learner(plan, partitions=1), _versions(plan, out, serving := Serving())
    if plan.looks_ahead:
        with scratch_joiner(plan.joining) as ahead_of_time:
            learner.converters = converters_of(map(ahead_of_time.take, UserLogs(config, logs)))

    start = None
    with (
        Store(out / "state" / "joiner", journaled=False) as store,
        Store(out / "state" / "recorder", journaled=False) as log,
        closing(Recording(plan, out, log, serving)) as recording,
        (out / "rejected.csv").open("w", encoding="utf-8", newline="") as file,
        ahead(_joined(prepared, joiner := Joiner(plan.joining, store, keep_ids=True))) as joined,
    ):
        rejected = RejectedRows(file)
        for piece, batch in joined:
            rejected.note(piece.rejections)
            if start is None and len(batch.examples):
                start = int(batch.examples.due[0])
            learner.push(batch)
            for step in learner.advance():
                if step.work:
                    recording.add(step.work)
                if step.snapshot and versions:
                    versions.consider(step.snapshot, learner.clock)
            if progress:
                progress(piece.progress)

    unmet, is_fatal = unmet_goals(joiner.event_names, plan.goals)
    if is_fatal:
        prepare(out)
        raise InputError(" ".join(unmet))
    if versions and start is not None:
        versions.consider(learner.final_snapshot(), learner.clock)
    _save_state(plan, learner, versions, out / "state")
    summary = {
        "events": joiner.counts.to_json(),
        "view_through": joiner.counts.view_through,
        "weights_sha256": learner.weights_sha256(),
        "start": start,
        "end": None if start is None else learner.clock,
        **described(plan, learner.summary()),
        "fields": learner.funnel.table.usage(),
        "versions": versions.records if versions else [],
        "contributions": versions.publisher.contributions() if versions else [],
        "warnings": [*logs.warnings, *unmet, *_poorly_joined(joiner.counts)],
    }
    summary |= from_outcomes(config, plan, Selection(out / "outcomes"), summary)
    (out / "summary.json").write_text(json.dumps(summary, indent=2, allow_nan=False), "utf-8")
    if report:
        write_report(out, summary)
    return summary


def _joined(logs: Logs, joiner: Joiner) -> Iterator[tuple[LogSlice, ExampleBatch]]:
    return ((piece, joiner.take(piece)) for piece in logs)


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


def _versions(plan: Plan, out: Path, serving: Serving) -> "Versions | None":
    if plan.publish.every is None:
        return None
    from bidloop.backtests.versions import Versions  # ONNX is slow to import

    return Versions(plan, out / "models", serving)


def _save_state(plan: Plan, learner: Learner, versions: "Versions | None", folder: Path) -> None:
    """What a live service needs to start where the backtest ended."""
    (folder / "learner.bin").write_bytes(learner.to_bytes())
    if versions:
        (folder / "publisher.bin").write_bytes(versions.publisher.to_bytes())
    (folder / "format.json").write_text(json.dumps({"format": STATE_FORMAT}), "utf-8")
    (folder / "fingerprint.json").write_text(json.dumps(plan.fingerprint()), "utf-8")
