"""Sorts more events than memory holds, with DuckDB. polars' sort has no limit of its own."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

_LEAST_MEMORY = 256 << 20
_ROWS_IN_MEMORY = 300_000
"""DuckDB fails if its memory holds too few rows, so wide rows get more."""
_CELL_BYTES = 16


def sort_on_disk(
    frames: Iterable[pl.DataFrame], scratch: Path, step: int
) -> Iterator[pl.DataFrame | None]:
    """The events by `received` and then `position`, `step` at a time.

    First comes None for each frame that is taken in, so that the caller can show progress.
    """
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        parts: list[str] = []
        aliases: dict[str, str] = {}  # to DuckDB, "Site" and "site" are one column
        rows, size = 0, 0.0
        for frame in frames:
            if len(frame):
                rows, size = rows + len(frame), size + frame.estimated_size()
                frame = frame.rename(lambda name: aliases.setdefault(name, f"c{len(aliases)}"))
                parts.append(f"{folder}/{len(parts)}.parquet")
                frame.write_parquet(parts[-1], compression="lz4", statistics=False)
            yield None
        if parts:
            row_bytes = size / rows + _CELL_BYTES * len(aliases)
            memory = max(_LEAST_MEMORY, int(row_bytes * _ROWS_IN_MEMORY))
            yield from _sorted(parts, aliases, folder, memory, step)


def _sorted(
    parts: list[str], aliases: dict[str, str], folder: str, memory: int, step: int
) -> Iterator[pl.DataFrame]:
    import duckdb  # most logs need no sorting

    settings = {"memory_limit": f"{memory}B", "temp_directory": folder, "threads": "1"}
    try:
        with duckdb.connect(config=dict(settings)) as database:
            database.execute("SET enable_progress_bar = false")
            events = database.read_parquet(parts, union_by_name=True, hive_partitioning=False)
            events = events.order(f"{aliases['received']}, {aliases['position']}")
            for batch in events.to_arrow_reader(step):
                yield pl.DataFrame(batch).rename({alias: name for name, alias in aliases.items()})
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0]
        raise OSError(
            f"the logs could not be sorted in {folder}: {cause}. Set TMPDIR to a folder with more "
            "room, or sort them by time."
        ) from error
