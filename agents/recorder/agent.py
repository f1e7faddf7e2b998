"""The recorder of one partition, on Kafka.

Its state is committed only once the files hold all rows so far. So after a crash it writes the
same rows to the same files.
"""

import logging
from collections.abc import AsyncIterable
from contextlib import suppress
from time import monotonic
from typing import Any

from agents.learner.steps import Work
from agents.recorder.serving import SERVES_AFTER, Serving
from agents.recorder.stage import Recorder
from agents.runtime.faust_hooks import Fetch
from agents.runtime.fetches import Slices
from agents.runtime.role_app import RoleApp
from agents.runtime.service import Service
from agents.runtime.stored_task import StoredProgress, StoredTask
from agents.runtime.task import StaleTaskError, TaskContext
from agents.runtime.task_manager import Role
from bidloop_contract.durations import SECOND
from bidloop_contract.kafka.cluster import Partition, client_options
from bidloop_contract.kafka.model_topic import ModelReader
from bidloop_contract.models.manifest import VersionError
from online_models.export.model import GraphError, ModelFile
from state.outcome_files import OutcomeFiles
from streams.examples import NEVER
from streams.kafka.reports import RecorderReport, known_time, now, send_report

_WRITING_SHARE, _SOONEST_S, _LATEST_S = 0.02, 2.0, 60.0
"""Open files are written again as often as takes this share of the time."""
_UNWRITTEN_ROWS = 500_000
_LOOK_S = 2.0

_log = logging.getLogger(__name__)


def role(service: Service) -> Role:
    topics = {service.kafka.topic("predictions"): service.kafka.partitions}
    return Role("recorder", topics, RecorderTask, RecorderReport, shared=True)


def add_agent(app: RoleApp) -> None:
    @app.agent(app.inputs)
    async def recorder(fetches: AsyncIterable[Fetch]) -> None:
        """The learner's rows in, files of outcomes out. Workers share the partitions."""
        async for fetch in fetches:
            await app.step_tasks(fetch)

    app.on_partitions_revoked.connect(app.checkpoint_tasks)


class RecorderProgress(StoredProgress):
    offset: int = 0
    clock: int = NEVER
    config: int = 0
    files: dict[str, Any] = {}

    @property
    def rank(self) -> tuple[int, ...]:
        return (self.offset,)


class RecorderTask(StoredTask[RecorderProgress]):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, "recorder", RecorderProgress)
        progress, self._serving = self.progress, Serving()
        self._input = self.kafka.topic("predictions"), self.number
        self.offsets, self._whole_until = {self._input: progress.offset}, progress.offset
        plan = self.service.revisions[progress.config].plan
        self._recorder = Recorder(plan, self.store, self._serving)
        backtest = self.is_new and self.service.metadata.backtest and self.service.state.start_from
        if backtest and (folder := backtest / "state" / "recorder").exists():
            with self.copies_of(folder) as others:
                self._recorder.adopt(others, self.number, self.kafka.partitions)
        self._files = OutcomeFiles(self.service.outcome_place, self.number, progress.files)
        models = ModelReader(self.kafka.topic("models"), client_options(self.kafka))
        self._models = context.cleanup.enter_context(models)
        self._version: int | None = None
        self._parts: list[Work] = []
        self._unwritten, self._next_write, self._next_look = 0, 0.0, 0.0
        self._problem: str | None = None

    def wanted(self) -> dict[Partition, int]:
        return {} if self._problem else dict(self.offsets)

    def step(self, slices: Slices) -> None:
        piece = slices.get(self._input)
        whole: list[Work] = []
        for record in piece.records if piece else ():
            config, is_last = map(int, record.key.split(b"/"))
            self._parts.append(Work.from_bytes(record.value))
            if is_last:
                if config > self.progress.config:
                    self._record(whole)
                    whole = []
                    self._change(config)
                # After a crash or a rewind, the learner sends again what it has sent.
                new = (part[part.rows.due > self.progress.clock] for part in self._parts)
                if parts := [part for part in new if len(part.rows)]:
                    whole += parts
                    self.progress.clock = int(parts[-1].rows.due[-1])
                self._parts, self._whole_until = [], record.offset + 1
        self._record(whole)
        if piece:
            self.offsets[self._input] = piece.end
            self._whole_until = self._whole_until if self._parts else piece.end
        is_due = monotonic() >= self._next_write
        if self._whole_until > self.progress.offset and (
            is_due or (self._unwritten > _UNWRITTEN_ROWS and not self._problem)
        ):
            self._write()

    def describe(self) -> RecorderReport:
        return RecorderReport(
            clock=known_time(self.progress.clock),
            written=self.progress.offset,
            has_rows=bool(self.progress.files.get("files")),
            place=self.service.outcome_place,
            held_up=self._problem,
        )

    def pass_gap(self, partition: Partition) -> None:
        """No model needs the outcomes, so a gap in them stops no worker."""
        if (start := self.cluster.starts([partition])[partition]) > self.offsets[partition]:
            _log.error("The outcomes have a gap: retention deleted %s unread", partition[0])
            self.offsets[partition], self._parts = start, []
        else:
            super().pass_gap(partition)

    def _record(self, parts: list[Work]) -> None:
        if parts:
            self._follow_versions()
            for table, rows in self._recorder.take(Work.concat(parts)).items():
                self._files.add(table, rows)
                self._unwritten += len(rows)

    def _change(self, config: int) -> None:
        if config >= len(self.service.revisions):
            raise StaleTaskError
        self._recorder = self._recorder.changed(self.service.revisions[config].plan)
        self.progress.config = config

    def _follow_versions(self) -> None:
        """On a backlog, a version serves from when it would have in a backtest."""
        if monotonic() < self._next_look:
            return
        self._models.catch_up()
        self._next_look, current = monotonic() + _LOOK_S, self._models.catalog.current
        if current is not None and current != self._version:
            self._version = current
            with suppress(VersionError, GraphError):  # bidders refuse it too
                version = self._models.fetch(current)
                trained = round(version.manifest.trained_until_time().timestamp() * SECOND)
                start = min(trained + (self.plan.publish.every or 0) // 4 + SERVES_AFTER, now())
                self._serving.add(
                    max(start, trained + 1), current, ModelFile.from_bytes(version.onnx)
                )

    def _write(self) -> None:
        with self.outbox.transaction():  # which fails if another worker has taken over
            send_report(self.outbox, self.kafka, self.report(), self.number)
        started = monotonic()
        try:
            self._files.write()
            self._files.clear(self.service.outcomes.keep)
        except OSError as error:
            if self._problem is None:
                _log.error("The %s cannot write, and will retry: %s", self.name, error)
            self._problem = f"the outcomes cannot be written: {error}"
        else:
            self._problem, self._unwritten = None, 0
            self.progress.offset, self.progress.files = self._whole_until, self._files.progress()
            self._recorder.save()
            self.commit()
        pause = (monotonic() - started) / _WRITING_SHARE
        self._next_write = monotonic() + min(max(pause, _SOONEST_S), _LATEST_S)
