"""The joiner of one partition, on Kafka.

Each step sends its output and a journal entry in one transaction, and only then writes its state.
So every stored state is a past of the one history that Kafka holds, wherever a crash falls.
"""

import json
import logging
import shutil
from bisect import bisect_left
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

from agents.joiner import Joiner
from agents.live.desk import Desk, Seat
from agents.live.fetches import Slice, Slices
from agents.live.idleness import Idleness
from agents.live.intake import InputState, Intake
from agents.live.joiner_state import PROGRESS_KEY, Progress, check_rekeying, read_progress
from agents.live.journal import Entry, Move, Sent, read_journal
from state.checkpoints import DamagedCheckpointError, remove_folder
from state.store import Store
from streams.examples import Parcel
from streams.frames import Rejection
from streams.outbox import RECORD_BYTES, Outbox
from streams.reports import JoinerReport, known_time

_BUFFERED_EVENTS = 100_000
_CHECKPOINTS_KEPT = 3

_log = logging.getLogger(__name__)


class JoinerDesk(Desk):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat, f"joiner-{seat.unit}")
        self._number, self._folder = seat.unit, seat.folder / f"partition-{seat.unit}"
        self._outbox = seat.cleanup.enter_context(closing(Outbox(self.kafka, self.name)))
        stored = self._bring_newest_state()
        self._store = seat.cleanup.enter_context(Store(self._folder))
        self._joiner = Joiner(self.plan, self._store, self._number)
        self._progress = progress = stored or self._begin()
        self._intakes = [
            Intake(self.service, self._joiner, kind, self._number, state)
            for kind in self.plan.kinds
            for state in [progress.inputs.setdefault(kind, InputState())]
        ]
        self.offsets = {
            i.partition: progress.offsets.get(i.topic, self.service.origin(i.partition))
            for i in self._intakes
        }
        self._journal = self.kafka.topic("journal"), self._number
        ahead, self._journal_end = read_journal(
            self.cluster, self._journal, progress.journal, progress.sent
        )
        progress.sent = ahead.sent
        self._moves = [move for move in ahead.moves if (move.topic, self._number) in self.offsets]
        check_rekeying(progress, self.service, self._number)
        self._idleness = Idleness(self.service, self.cluster, self._intakes)
        self._commit()

    def wanted(self) -> dict[tuple[str, int], int]:
        """When much is waiting for the clock, only the inputs that hold the clock back."""
        if self._joiner.buffered < _BUFFERED_EVENTS:
            return dict(self.offsets)
        marks = self._joiner.watermarks
        slowest = [i.partition for i in self._intakes if marks[i.kind] == min(marks.values())]
        return {partition: self.offsets[partition] for partition in slowest}

    def step(self, slices: Slices) -> None:
        before = dict(self.offsets), len(self._moves)
        rejections = [r for i in self._intakes for r in self._take(i, slices.get(i.partition))]
        moves = self._idleness.moves(slices, self.offsets, self._joiner.watermarks)
        for move in moves:
            self._joiner.tick(move.kind, move.until)
        if moves or (self.offsets, len(self._moves)) != before:
            self._send(self._joiner.advance(), rejections, moves)
            self._commit()

    def rank(self) -> tuple[int, ...]:
        return self._progress.rank

    def describe(self) -> JoinerReport:
        report = JoinerReport(
            events=self._joiner.counts.to_json(),
            clock=known_time(self._joiner.clock),
            watermarks={str(k): known_time(t) for k, t in self._joiner.watermarks.items()},
            skew=self._idleness.skew,
        )
        # With the topics that it used to read: a new rekeyer goes on from there.
        report.offsets = {t: {self._number: at} for t, at in self._progress.offsets.items()}
        return report

    def prepare_checkpoint(self) -> Callable[[], None]:
        frozen, rank = self._folder.with_suffix(".frozen"), self.rank()
        shutil.rmtree(frozen, ignore_errors=True)
        self._store.checkpoint(frozen)

        def save() -> None:
            try:
                files = {path.name: path for path in frozen.iterdir()}
                self.checkpoints.save(files, rank, {"stamp": self._progress.stamp})
                self.checkpoints.remove(self.checkpoints.newest_first()[_CHECKPOINTS_KEPT:])
            finally:
                shutil.rmtree(frozen, ignore_errors=True)

        return save

    def discard_local_state(self) -> None:
        remove_folder(self._folder)

    def _take(self, intake: Intake, piece: Slice | None) -> list[Rejection]:
        """Push the records with the journal's moves between them. Returns new rejections."""
        records, end = (piece.records, piece.end) if piece else ((), self.offsets[intake.partition])
        rejected, start = [], 0
        for move in self._moves:
            if move.topic == intake.topic and move.offset <= end:
                stop = bisect_left(records, move.offset, start, key=lambda record: record.offset)
                rejected += intake.take(records[start:stop])
                self._joiner.tick(move.kind, move.until)
                start = stop
        self._moves = [m for m in self._moves if m.topic != intake.topic or m.offset > end]
        rejected += intake.take(records[start:])
        self.offsets[intake.partition] = end
        noted = self._progress.sent.offsets.get(intake.topic, 0)
        if records and records[0].offset >= noted and not self.service.accept_loss:
            intake.refuse_if_misplaced()
        return [rejection for offset, rejection in rejected if offset >= noted]

    def _send(self, parcel: Parcel, rejections: list[Rejection], moves: list[Move]) -> None:
        was = self._progress.sent
        reached = {t: max(at, was.offsets.get(t, 0)) for (t, _), at in self.offsets.items()}
        sent = Sent(offsets=was.offsets | reached, rows=was.rows, clock=was.clock)
        parcels = []
        if known_time(parcel.clock) is not None and (was.clock is None or parcel.clock > was.clock):
            rows = parcel.examples
            if was.clock is not None:  # after a crash, the first of them have gone out before
                rows = rows[int(np.searchsorted(rows.due, was.clock, "right")) :]
            sent.rows, sent.clock = was.rows + len(rows), parcel.clock
            row_bytes = sum(array[:1].nbytes for array in rows.arrays().values())
            fresh = replace(parcel, first=was.rows, examples=rows)
            parcels = fresh.split(max(RECORD_BYTES // max(row_bytes, 1), 1))
        if sent == was and not moves:
            return
        send = self._outbox.send
        with self._outbox.transaction():
            for piece in parcels:
                send(self.kafka.topic("examples"), piece.to_bytes(), partition=self._number)
            for rejection in rejections:
                send(self.kafka.topic("rejected"), json.dumps(vars(rejection)).encode())
            entry = Entry(sent=sent, moves=moves).model_dump_json().encode()
            written = send(self._journal[0], entry, partition=self._number)
        self._progress.sent, self._journal_end = sent, written.value.offset + 1

    def _commit(self) -> None:
        progress = self._progress
        progress.offsets |= {topic: offset for (topic, _), offset in self.offsets.items()}
        if not self._moves:
            progress.journal = self._journal_end
        self._store.put(PROGRESS_KEY, progress.model_dump_json().encode())
        self._store.commit()

    def _bring_newest_state(self) -> Progress | None:
        """Leave in the folder its own state or a checkpoint, whichever is further on."""
        own = read_progress(self._folder, self.service.stamp)
        for checkpoint in self.find_checkpoints(self.checkpoints, can_do_without=own is not None):
            if own and own.rank >= checkpoint.rank:
                break
            try:
                self.checkpoints.restore(checkpoint, self._folder)
            except DamagedCheckpointError as error:
                _log.warning("The %s tries an older state: %s", self.name, error)
                self.checkpoints.remove([checkpoint])
                continue
            _log.info("The %s restored checkpoint %s", self.name, checkpoint.name)
            return read_progress(self._folder, self.service.stamp)
        if own is None:
            remove_folder(self._folder)  # what a start that was cut short has left
        return own

    def _begin(self) -> Progress:
        if backtest := self.service.backtest():
            # RocksDB writes where it opens, and other workers want the same files.
            copy = self._folder.with_suffix(".backtest")
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(backtest / "state" / "joiner", copy, copy_function=shutil.copyfile)
            with Store(copy) as store:
                self._joiner.adopt(store, self.kafka.partitions)
            shutil.rmtree(copy)
        return Progress(stamp=self.service.stamp.model_dump())
