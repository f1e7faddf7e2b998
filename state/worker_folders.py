"""Folders for workers that share a disk. A worker that restarts finds its old one free."""

import fcntl
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def claim_slot(parent: Path, role: str) -> Iterator[Path]:
    """The first of <role>-0, <role>-1, ... that no living process holds."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with (parent / f"{role}-{number}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            folder = parent / f"{role}-{number}"
            folder.mkdir(exist_ok=True)
            yield folder
            return


def unit_folder(slot: Path, number: int) -> Path:
    """Where a partition's state lies. Its passing copies add a suffix to that name."""
    return slot / f"partition-{number}"
