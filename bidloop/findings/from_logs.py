"""Findings need no model, so logs go from the joiner straight to a recorder."""

from collections.abc import Callable
from tempfile import TemporaryDirectory

from agents.joiner.stage import scratch_joiner
from agents.learner.steps import Work
from agents.plan import Plan
from agents.recorder.stage import Recorder
from bidloop.findings.watcher import Watcher
from bidloop_contract.store import Store
from streams.frames import Logs


def watch_logs(
    watcher: Watcher, plan: Plan, logs: Logs, progress: Callable[[float], None] = lambda _: None
) -> None:
    with (
        scratch_joiner(plan.joining) as joiner,
        TemporaryDirectory(prefix="bidloop-") as folder,
        Store(folder, journaled=False) as store,
    ):
        recorder = Recorder(plan, store)
        for piece in logs:
            work = Work.of(joiner.take(piece).examples, first_closed={})
            for table, rows in recorder.take(work).items():
                watcher.tally.add(table, rows.lazy())
            store.commit()
            watcher.end = max(watcher.end, piece.until or 0)
            progress(piece.progress)
