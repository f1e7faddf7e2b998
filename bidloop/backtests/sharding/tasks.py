"""What the workers do. Each task writes one spool, and can be run again from its start."""

import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from agents.joiner.counts import Counts
from agents.joiner.encoding import auction_keys
from agents.joiner.plan import JoinPlan
from agents.joiner.stage import Joiner
from agents.learner.steps import Work
from agents.plan import Plan
from agents.recorder.serving import Serving
from bidloop.backtests.recording import Recording
from bidloop.backtests.sharding.spool import Spool
from bidloop_contract.events.kinds import Kind
from bidloop_contract.store import Store
from streams.files import Timeline
from streams.files.ordering import ReorderQueue
from streams.files.table import LogPass
from streams.frames import LogSlice
from streams.interleaving import slowest_first
from streams.kafka.partitioning import partition_of_hashes


def read(logs: Timeline, share: slice, target: Spool, partitions: int) -> LogPass:
    """Some of the files."""
    reading = LogPass()
    shuffle(logs.slices(reading, share), target, partitions)
    reading.warnings = logs.warnings
    return reading


def shuffle(pieces: Iterable[LogSlice], target: Spool, partitions: int) -> None:
    """Divide events by their auction's id. The first partition counts the rejected rows."""
    for piece in pieces:
        homes = {
            kind: partition_of_hashes(auction_keys(frame), partitions)
            for kind, frame in piece.frames.items()
        }
        parts = (
            replace(
                piece,
                frames={kind: f.filter(homes[kind] == number) for kind, f in piece.frames.items()},
                rejections=() if number else piece.rejections,
            )
            for number in range(partitions)
        )
        target.write(*parts)
    target.end()


def join(
    plan: JoinPlan, sources: Sequence[Spool], partition: int, target: Spool, scratch: Path
) -> tuple[Path, Counts, Counter[str]]:
    """Returns the folder of its open windows too."""
    shares = [source.read(partition) for source in sources]
    with _new_store(scratch) as (folder, store):
        joiner = Joiner(plan, store, partition, keep_ids=True)
        for piece in _merged(shares) if shares[1:] else shares[0]:
            target.write((replace(piece, frames={}), joiner.take(piece)))
    target.end()
    return folder, joiner.counts, joiner.event_names


def record(plan: Plan, source: Spool, partition: int, target: Spool, scratch: Path) -> Path:
    """Writes outcomes beside `scratch`, and predictions to `target`. Returns its log's folder."""
    serving = Serving()
    with _new_store(scratch) as (folder, store):
        recording = Recording(plan, scratch.parent, store, serving, target.write, partition)
        for item in source.read(partition):
            if isinstance(item, Work):
                recording.record(item)
            else:
                from online_models.export.model import ModelFile  # ONNX is slow to import

                start, number, model = item
                serving.add(start, number, ModelFile.from_bytes(model))
        recording.close()
    target.end()
    return folder


@contextmanager
def _new_store(scratch: Path) -> Iterator[tuple[Path, Store]]:
    """An earlier attempt may still be at work, on a worker that only seemed lost."""
    (folder := scratch / uuid.uuid4().hex).mkdir()
    with Store(folder, journaled=False) as store:
        yield folder, store


def _merged(shares: Sequence[Iterator[LogSlice]]) -> Iterator[LogSlice]:
    """As one reader of all the files would have ordered the events."""
    waiting, greatest, done = {kind: ReorderQueue() for kind in Kind}, -1, 0.0
    for piece, floor in slowest_first(shares, _reach):
        if piece:
            greatest, done = max(greatest, _reach(piece)), piece.progress
            for kind, frame in piece.frames.items():
                waiting[kind].add(frame)
        until = min(floor, greatest)
        due = {kind: held.take(until) for kind, held in waiting.items()}
        frames = {kind: frame for kind, frame in due.items() if frame is not None}
        rejections = piece.rejections if piece else ()
        yield LogSlice(frames, until if until >= 0 else None, rejections, done)


def _reach(piece: LogSlice) -> int:
    return -1 if piece.until is None else piece.until
