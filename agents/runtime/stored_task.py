"""A task whose state is one RocksDB for each partition, and the commit protocol of all tasks.

Kafka holds the truth, and a task's state is always some past of it:

1. A task opens by fencing its last owner, and takes up the newest state that there is.
2. It reads at the offsets in that state, never at the consumer group's.
3. A step's output goes out in one transaction, with a record of how far the output has got.
4. Only then does the state reach the disk, in one write with its offsets.
5. Now and then the state is copied to a checkpoint, which another worker can open.

A crash before 3 leaves nothing. After a crash between 3 and 4, the task reads the same input again,
and by that record sends nothing twice. The record is the joiner's journal entry, the profiler's
`about`, a snapshot's name, a version's manifest, the shader's head or the rekeyer's report. The
learner and the publisher keep their state in memory, and write it out only now and then.
"""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from pydantic import BaseModel

from agents.runtime.task import Task, TaskContext
from bidloop_contract.store import Store
from state.checkpoints import DamagedCheckpointError, remove_folder
from state.header import StateHeader
from state.worker_folders import unit_folder
from streams.kafka.outbox import Outbox

_PROGRESS_KEY = b"live/progress"
_CHECKPOINTS_KEPT = 3

_log = logging.getLogger(__name__)


class StoredProgress(BaseModel):
    """Stored with the stage's state, in the same write."""

    stamp: dict[str, object]
    """Its `StateHeader`."""

    @property
    def rank(self) -> tuple[int, ...]:
        raise NotImplementedError


_Progress = TypeVar("_Progress", bound=StoredProgress)


class StoredTask(Task, Generic[_Progress]):
    """Opening it fences the last owner, and then takes up the newest state that there is."""

    random_reads: ClassVar[bool] = False
    saves_at_rest = _CHECKPOINTS_KEPT  # so that the older ones go, and forgotten users with them

    def __init__(self, context: TaskContext, role: str, progress_type: type[_Progress]) -> None:
        super().__init__(context, f"{role}-{context.unit}")
        self.number, self._folder = context.unit, unit_folder(context.folder, context.unit)
        self.outbox = context.cleanup.enter_context(closing(Outbox(self.kafka, self.name)))
        stored = self._bring_newest_state(progress_type)
        self.is_new = stored is None
        stamp = self.service.header.model_dump()
        self.progress = stored or progress_type(stamp=stamp)
        self.progress.stamp = stamp  # what it writes from here on has today's format
        self.store = context.cleanup.enter_context(
            Store(self._folder, random_reads=self.random_reads)
        )

    def commit(self, send: Callable[[], None] | None = None) -> None:
        """Steps 3 and 4. `send` writes the output to `outbox`, if there is any."""
        if send:
            with self.outbox.transaction():
                send()
        self.note_progress()
        self.store.put(_PROGRESS_KEY, self.progress.model_dump_json().encode())
        self.store.commit()

    def note_progress(self) -> None:
        """Bring `progress` up to date, once the output has gone out."""

    def rank(self) -> tuple[int, ...]:
        return self.progress.rank

    def prepare_checkpoint(self) -> Callable[[], None]:
        frozen, rank = self._folder.with_suffix(".frozen"), self.rank()
        shutil.rmtree(frozen, ignore_errors=True)
        self.store.checkpoint(frozen)

        def save() -> None:
            try:
                files = {path.name: path for path in frozen.iterdir()}
                self.checkpoints.save(files, rank, {"stamp": self.progress.stamp})
                self.checkpoints.remove(self.checkpoints.newest_first()[_CHECKPOINTS_KEPT:])
            finally:
                shutil.rmtree(frozen, ignore_errors=True)

        return save

    @contextmanager
    def copies_of(self, folder: Path) -> Iterator[list[Store]]:
        """Of a backtest's store, or of its workers' ones. RocksDB writes where it opens."""
        copy = self._folder.with_suffix(".backtest")
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(folder, copy, copy_function=shutil.copyfile)
        with ExitStack() as stack:
            yield [stack.enter_context(Store(own)) for own in sorted(copy.glob("part-*")) or [copy]]
        shutil.rmtree(copy)

    def _bring_newest_state(self, progress_type: type[_Progress]) -> _Progress | None:
        """Leave in the folder its own state or a checkpoint, whichever is further on."""
        own = read_progress(self._folder, self.service.header, progress_type)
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
            return read_progress(self._folder, self.service.header, progress_type)
        if own is None:
            remove_folder(self._folder)  # what a start that was cut short has left
        return own


def read_progress(
    folder: Path, header: StateHeader, progress_type: type[_Progress]
) -> _Progress | None:
    """None if the folder holds no state, or only a damaged one."""
    if not folder.exists():
        return None
    try:
        with Store(folder) as store:
            text = store.get(_PROGRESS_KEY)
    except OSError as error:
        if "Corruption" not in str(error):
            raise
        _log.warning("A checkpoint has to replace the state in %s: %s", folder, error)
        return None
    if text is None:
        return None
    header.check(json.loads(text)["stamp"], folder)
    return progress_type.model_validate_json(text)
