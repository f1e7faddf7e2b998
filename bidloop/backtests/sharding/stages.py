"""The stages around the learner, as tasks on a cluster. There is one of each for every worker."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import polars as pl

from agents.cluster import DaskCluster
from agents.joiner.counts import Counts
from agents.learner.steps import Work
from agents.plan import Plan
from bidloop.backtests.recording import PredictionsFile
from bidloop.backtests.sharding import tasks
from bidloop.backtests.sharding.spool import Spool
from bidloop.backtests.user_logs import UserLogs
from streams.examples import ExampleBatch
from streams.frames import LogSlice
from streams.interleaving import in_step, slowest_first
from streams.kafka.partitioning import partition_of_hashes

if TYPE_CHECKING:
    from online_models.export.model import ModelFile

_LOOK_S = 1.0


class ShardedStages:
    def __init__(
        self, plan: Plan, logs: UserLogs, out: Path, stack: ExitStack, cluster: DaskCluster
    ) -> None:
        self._out, self._cluster, self._timeline = out, cluster, logs.timeline
        self._workers = cluster.workers()
        self.partitions = count = len(self._workers)
        self._running: dict[tuple[str, int], Any] = {}
        self._results: dict[tuple[str, int], Any] = {}
        self._next_look = 0.0
        thread = stack.enter_context(ThreadPoolExecutor(1, "reading"))
        (scratch := out.absolute() / ".spools").mkdir(0o700)
        stack.callback(_remove, scratch)
        events, self._examples, self._predictions = (
            [Spool(scratch, f"{name}-{number}") for number in range(count)]
            for name in ("events", "examples", "predictions")
        )
        self._work, self._reading = Spool(scratch, "work"), None
        if not logs.is_divisible:
            events = events[:1]
            self._reading = thread.submit(tasks.shuffle, logs, events[0], count)
        for n in range(count):
            if logs.is_divisible:
                self._start(tasks.read, n, logs.timeline, slice(n, None, count), events[n], count)
            self._start(tasks.join, n, plan.joining, events, n, self._examples[n], scratch)
            self._start(tasks.record, n, plan, self._work, n, self._predictions[n], scratch)

    def batches(self) -> Iterator[tuple[LogSlice, ExampleBatch]]:
        """Always from the slowest joiner, so that few rows wait in the learner."""
        joiners = (spool.read(0, self._watch, once=True) for spool in self._examples)
        for item, _ in slowest_first(joiners, lambda item: item[1].clock):
            if item:
                self._watch()
                yield item

    def record(self, work: Work) -> None:
        homes = partition_of_hashes(work.rows.key, self.partitions)
        self._work.write(*(work[homes == number] for number in range(self.partitions)))

    def serve(self, start: int, number: int, model: "ModelFile") -> None:
        self._work.write((start, number, model.to_bytes()))

    def finish(self) -> tuple[Counts, Counter[str]]:
        self._work.end()
        if not self._reading:
            self._timeline.account(self._finished(tasks.read))
        with closing(PredictionsFile(self._out)) as file:
            parts = [spool.read(0, self._watch, once=True) for spool in self._predictions]
            file.write(next(parts[0]))
            for own in in_step(parts, lambda frame: frame["scored_at"].to_numpy()):
                file.write(pl.concat(own).sort("scored_at", "id", maintain_order=True))
        folders, counts, names = zip(*self._finished(tasks.join), strict=True)
        for stage, stores in (("joiner", folders), ("recorder", self._finished(tasks.record))):
            (self._out / "state" / stage).mkdir(parents=True)
            for number, folder in enumerate(stores):
                folder.rename(self._out / "state" / stage / f"part-{number}")
        return sum(counts, Counts()), sum(names, Counter())

    def _start(self, task: Callable[..., Any], number: int, *arguments: Any) -> None:
        job, worker = partial(task, *arguments), self._workers[number]
        self._running[task.__name__, number] = self._cluster.submit(job, worker, lasting=True)

    def _watch(self) -> None:
        """Raise what has gone wrong anywhere. A result is taken before its worker can be lost."""
        if self._reading and self._reading.done():
            self._reading.result()
        for name in [name for name, future in self._running.items() if future.done()]:
            self._results[name] = self._cluster.result(self._running.pop(name))
        if monotonic() >= self._next_look:
            self._cluster.workers()
            self._next_look = monotonic() + _LOOK_S

    def _finished(self, task: Callable[..., Any]) -> list[Any]:
        names = [(task.__name__, number) for number in range(self.partitions)]
        for name in self._running.keys() & names:
            self._results[name] = self._cluster.result(self._running.pop(name))
        return [self._results[name] for name in names]


def _remove(scratch: Path) -> None:
    """By a rename first, since tasks write there until they find it gone."""
    shutil.rmtree(scratch.rename(scratch.with_suffix(".leaving")), ignore_errors=True)
