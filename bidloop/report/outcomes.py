"""Streams a table of outcomes from a local folder, a few files at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bidloop_contract.durations import DAY
from state.outcome_files import day_of

Array = NDArray[Any]
Rows = dict[str, Array]

MOST_CAMPAIGNS = 100_000
"""Later campaigns count in the totals, but not one by one."""
_BYTES_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Selection:
    """Which auctions to read, of the tables in `folder`."""

    folder: Path
    since: int | None = None
    campaign: str | None = None

    def scans(self, table: str) -> list[pl.LazyFrame]:
        """Each has files with the same columns."""
        first = "" if self.since is None else f"day={day_of(self.since - DAY)}"
        groups: list[tuple[Any, list[Path]]] = []
        size = 0
        for path in sorted((self.folder / table).glob("day=*/*.parquet")):
            if path.parent.name >= first:
                with path.open("rb") as file:
                    schema = pl.read_parquet_schema(file)
                if not groups or groups[-1][0] != schema or size > _BYTES_AT_ONCE:
                    groups.append((schema, []))
                    size = 0
                groups[-1][1].append(path)
                size += path.stat().st_size
        wanted = [] if self.since is None else [pl.col("time").dt.epoch("us") >= self.since]
        wanted += [] if self.campaign is None else [pl.col("campaign") == self.campaign]
        scans = (pl.scan_parquet(paths, glob=False, hive_partitioning=False) for _, paths in groups)
        return [scan.filter(wanted) if wanted else scan for scan in scans]


class Outcomes:
    """One table as numpy columns. A null reads as NaN, and a time as microseconds.

    Campaigns read as positions in `campaigns`, where 0 stands for none. With `edges`, each row has
    its `bucket`, and those of other edges are left out.
    """

    def __init__(
        self,
        selection: Selection,
        table: str,
        edges: Sequence[int] = (),
        aliases: Mapping[str, str] = {},
    ) -> None:
        self._scans = selection.scans(table)
        if edges:
            edge = pl.col("edge").dt.total_microseconds()
            bucket = edge.replace_strict(list(edges), range(len(edges)), default=None)
            scans = (scan.with_columns(bucket=bucket.cast(pl.Int8)) for scan in self._scans)
            self._scans = [scan.drop_nulls("bucket") for scan in scans]
        self._aliases, self._filled = aliases, dict[str, bool]()
        self.campaigns: dict[str | None, int] = {None: 0}

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for scan in self._scans for name in scan.collect_schema()))

    def has(self, column: str) -> bool:
        """Whether the column holds anything but nulls."""
        if column not in self._filled:
            counts = (scan.select(self._column(scan, column).count()) for scan in self._scans)
            self._filled[column] = any(count.collect().item() for count in counts)
        return self._filled[column]

    def read(self, columns: Sequence[str]) -> Iterator[Rows]:
        for scan in self._scans:
            frame = scan.select(self._column(scan, name) for name in columns).collect()
            if len(frame):
                yield {column.name: self._as_numpy(column) for column in frame}

    def _column(self, scan: pl.LazyFrame, name: str) -> pl.Expr:
        stored = self._aliases.get(name, name)
        if stored in scan.collect_schema():
            return pl.col(stored).alias(name)
        return pl.repeat(None, pl.len(), dtype=pl.Float32).alias(name)

    def _as_numpy(self, column: pl.Series) -> Array:
        if column.name != "campaign":
            return column.to_physical().to_numpy()
        names = column.unique().drop_nulls().sort()
        codes = pl.Series([self._code(name) for name in names], dtype=pl.Int64)
        return column.replace_strict(names, codes, default=0, return_dtype=pl.Int64).to_numpy()

    def _code(self, campaign: str) -> int:
        if len(self.campaigns) > MOST_CAMPAIGNS:
            return self.campaigns.get(campaign, 0)
        return self.campaigns.setdefault(campaign, len(self.campaigns))


def select(rows: Rows, keep: Array) -> Rows:
    if keep.all():
        return rows
    positions = np.flatnonzero(keep)
    return {name: column.take(positions) for name, column in rows.items()}
