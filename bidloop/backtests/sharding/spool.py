"""How one stage hands its output to the next: as numbered files in a folder that both reach.

A stage's output follows from its input alone. So one that is run again writes the same files, and
its readers only have to wait for the next one.
"""

import itertools
import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

_POLL_S = 0.02


class Spool:
    """For one writer. Each item has a part for every reader, or a single one for them all."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name, self._written = folder, name, 0

    def write(self, *parts: Any) -> None:
        self._check()
        data = [pickle.dumps(part, pickle.HIGHEST_PROTOCOL) for part in parts]
        unfinished = self._folder / uuid.uuid4().hex
        with unfinished.open("wb") as file:
            pickle.dump([0, *itertools.accumulate(map(len, data))], file)
            file.writelines(data)
        unfinished.replace(self._path(self._written))
        self._written += 1

    def end(self) -> None:
        self.write()

    def read(
        self, part: int = 0, waiting: Callable[[], None] | None = None, *, once: bool = False
    ) -> Iterator[Any]:
        """`waiting` is called while there is nothing new. With `once`, what was read is deleted."""
        for number in itertools.count():
            while not (path := self._path(number)).exists():
                self._check()
                if waiting:
                    waiting()
                time.sleep(_POLL_S)
            with path.open("rb") as file:
                starts: Sequence[int] = pickle.load(file)
                if len(starts) == 1:
                    return
                file.seek(starts[part % (len(starts) - 1)], 1)
                item = pickle.load(file)
            if once:
                path.unlink()
            yield item

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._name}-{number}"

    def _check(self) -> None:
        """This also ends the tasks of a backtest that has stopped."""
        if not self._folder.exists():
            raise OSError(
                f"a worker cannot see {self._folder.parent}. Give --out a folder that all workers "
                "have at that path."
            )
