"""The table of outcomes as files: TABLE/day=2026-01-31/PARTITION-NUMBER.parquet."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import polars as pl

from bidloop_contract.durations import DAY, to_datetime
from state.places import open_place, reaching

ROWS_IN_A_FILE = 1 << 17
_FILE = re.compile(r"([\w.-]+)/day=([\d-]+)/\d+-\d+\.parquet")
_DAY = re.compile(r"/day=([\d-]+)(/\.?\d+-\d+\.(?:parquet|partial))?$")


def day_of(time: int) -> str:
    return to_datetime(time).date().isoformat()


@dataclass
class _File:
    day: int
    number: int
    rows: int = 0
    begun: bool = False
    """An earlier owner has written its first rows, which are not in `parts` yet."""
    parts: list[pl.DataFrame] = field(default_factory=list)


class OutcomeFiles:
    """One partition's files. A row's file follows from the rows before it, and a file is replaced
    whole. So whoever writes the same rows again writes the same files, and none twice."""

    def __init__(
        self, place: str, partition: int = 0, reached: Mapping[str, Any] | None = None
    ) -> None:
        """`reached` is from an earlier `progress`."""
        self._files, self._root = open_place(place, "[outcomes] path")
        self._place, self._partition = place, partition
        self._began_at = self._clock = (reached or {}).get("clock", 0)
        stored = (reached or {}).get("files", {})
        self._open = {
            table: _File(day, number, rows, begun=True)
            for table, (day, number, rows) in stored.items()
        }
        self._unwritten: dict[str, _File] = {}
        self._cleared: str | None = None

    def progress(self) -> dict[str, Any]:
        files = {table: [own.day, own.number, own.rows] for table, own in self._open.items()}
        return {"clock": self._clock, "files": files}

    def add(self, table: str, rows: pl.DataFrame) -> None:
        """Rows in the order of `closed_at`."""
        closed = rows["closed_at"].dt.epoch("us").to_numpy()
        first, self._clock = 0, max([self._clock, *closed[-1:].tolist()])
        while first < len(rows):
            day, file = int(closed[first]) // DAY, self._open.get(table)
            if file is None or file.day != day or file.rows == ROWS_IN_A_FILE:
                number = file.number + 1 if file and file.day == day else 0
                file = self._open[table] = _File(day, number)
            end = min(int(closed.searchsorted((day + 1) * DAY)), first + ROWS_IN_A_FILE - file.rows)
            file.parts.append(rows[first:end])
            file.rows, first = file.rows + end - first, end
            name = f"{self._partition:03d}-{file.number:05d}.parquet"
            self._unwritten[f"{self._root}/{table}/day={day_of(day * DAY)}/{name}"] = file

    def write(self, *, open_too: bool = True) -> None:
        """After an `OSError` it can be called again."""
        with reaching(f"the outcomes in {self._place}"):
            for path, file in list(self._unwritten.items()):
                if open_too or not any(file is own for own in self._open.values()):
                    self._write(path, file)
                    del self._unwritten[path]

    def clear(self, keep: int) -> None:
        """Delete the days that ended so long ago, whoever wrote them."""
        if (oldest := day_of(self._clock - keep)) != self._cleared:
            with reaching(f"the outcomes in {self._place}"):
                for path in sorted(self._files.find(self._root, withdirs=True), reverse=True):
                    if (day := _DAY.search(path)) and day[1] < oldest:
                        with suppress(FileNotFoundError):  # another recorder was quicker
                            (self._files.rm_file if day[2] else self._remove_folder)(path)
            self._cleared = oldest

    def _remove_folder(self, path: str) -> None:
        if not self._place.startswith("s3://"):
            with suppress(OSError):  # someone keeps other files there
                self._files.rmdir(path)

    def _write(self, path: str, file: _File) -> None:
        if file.begun:
            with suppress(FileNotFoundError):
                earlier = pl.read_parquet(BytesIO(self._files.cat_file(path)))
                mine = pl.col("closed_at").dt.epoch("us") <= self._began_at
                file.parts.insert(0, earlier.filter(mine))
            file.begun = False
        file.parts = [pl.concat(file.parts, how="diagonal")]
        file.parts[0].write_parquet(data := BytesIO(), compression="snappy", statistics=False)
        if self._place.startswith("s3://"):
            self._files.pipe_file(path, data.getvalue())
            return
        partial = Path(path).with_name(f".{Path(path).stem}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as target:
            target.write(data.getbuffer())
            target.flush()
            os.fsync(target.fileno())
        partial.replace(path)


def mirror(place: str, copy: Path) -> None:
    """Bring a local copy up to date. Unlike the table, it holds still while it is read."""
    files, root = open_place(place, "[outcomes] path")
    with reaching(f"the outcomes in {place}"):
        root = files._strip_protocol(root)
        listed = {
            p.removeprefix(f"{root}/"): own for p, own in files.find(root, detail=True).items()
        }
        wanted = {copy / name: own for name, own in listed.items() if _FILE.fullmatch(name)}
        for local in set(copy.glob("*/*/*")) - wanted.keys():
            local.unlink()
        for local, own in wanted.items():
            if not local.exists() or local.stat().st_size != own["size"]:
                local.parent.mkdir(parents=True, exist_ok=True)
                local.unlink(missing_ok=True)
                with suppress(FileNotFoundError):  # retention has just taken it
                    _fetch(files, own["name"], local)


def _fetch(files: Any, path: str, local: Path) -> None:
    if "file" in files.protocol:
        with suppress(OSError):  # it is on another disk
            local.hardlink_to(path)
            return
    local.write_bytes(files.cat_file(path))
