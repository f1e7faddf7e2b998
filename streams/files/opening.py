"""Opens the config's tables, and checks that they can be joined before anything is learned."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import polars as pl

from bidloop_contract.config.sources import Sources
from bidloop_contract.durations import format_time
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from streams.decoding.layout import ColumnMapping
from streams.files.files import open_file
from streams.files.listing import find_files
from streams.files.log_file import LogFile
from streams.files.table import ForEach, LogTable
from streams.files.timeline import Timeline
from streams.files.typed import TypedFile

_MOST_WARNINGS = 50


def open_logs(
    sources: Sources,
    scratch: Path,
    *,
    frames: Mapping[Kind, pl.DataFrame] | None = None,
    now: int | None = None,
    for_each: ForEach = map,
) -> Timeline:
    """The logs that a config names. Those that are far from sorted are sorted in `scratch`.

    `frames` stand in for their tables' files. What lies over a day past `now`, by default the
    present, is rejected. An InputError, here or during reading, says why logs cannot be used.
    """
    warnings: dict[str, None] = {}

    def warn(message: str) -> None:
        if len(warnings) < _MOST_WARNINGS:
            warnings["".join(c if c.isprintable() else "?" for c in message)] = None

    now = time.time_ns() // 1000 if now is None else now
    if not sources.tables():
        raise InputError("The config names no logs. Add [impressions] or [clicks], with files.")
    tables = []
    for kind in sources.tables():
        layout = ColumnMapping.of(sources, kind)
        if frames and kind in frames:
            files: list[LogFile] = [TypedFile(frames[kind], f"the {kind}s frame", layout)]
        else:
            files = _open_files(layout, sources.folder, warn)
        tables.append(LogTable(layout, files, now, warn, for_each))
    if not any(table.files for table in tables):
        raise InputError(f"{tables[0].name} files: the logs are empty.")
    tables = [table for table in tables if table.files]
    _check_joins(tables, warn)
    _check_outcomes(tables, warn)
    return Timeline(tables, scratch, warnings)


def _open_files(layout: ColumnMapping, folder: Path, warn: Callable[[str], None]) -> list[LogFile]:
    source, files = layout.source, []
    if not source.files:
        raise InputError(f'{source.table} names no logs. Set files = ["NAME.csv"].')
    for path in find_files(source.files, folder, f"{source.table} files: ", warn):
        name = path.name_from(folder.absolute())
        if file := open_file(path, name, layout, warn):
            files.append(file)
        else:
            warn(f"{name} is empty.")
    return files


def _check_joins(tables: Sequence[LogTable], warn: Callable[[str], None]) -> None:
    for table in tables if tables[1:] else ():
        if not table.has_ids:
            raise table.lacks("id", "by which the tables are joined")
        if not table.timed:
            raise table.lacks("time", "by which the tables are put in order")
    for earlier, later in itertools.combinations(tables, 2):
        shared = {file.name for file in earlier.files} & {file.name for file in later.files}
        later.shares_files |= shared
        one, other = earlier.layout, later.layout
        same_rows = (one.source.only, one.source.skip) == (other.source.only, other.source.skip)
        if shared and same_rows and one.columns["time"] == other.columns["time"]:
            raise InputError(
                f"{min(shared)}: every row would count under both {earlier.name} and "
                f'{later.name}. Tell the kinds apart with only = {{ COLUMN = "VALUE" }} in each.'
            )
        for local, fixed in ((earlier, later), (later, earlier)):
            if local.local_times and not local.layout.times.zone and _is_anchored(fixed):
                warn(
                    f"{local.name} has times without an offset, which are read as UTC, unlike "
                    f'{fixed.name}. Set timezone under {local.name}, if only to confirm "UTC".'
                )
        first, second = _period(earlier), _period(later)
        if first and second and second[1] < first[0]:
            warn(
                f"{later.name} ends at {format_time(second[1])}, before {earlier.name} starts at "
                f"{format_time(first[0])}. Check the files, timezone and time_format."
            )


def _is_anchored(table: LogTable) -> bool:
    return bool(_period(table)) and (not table.local_times or bool(table.layout.times.zone))


def _period(table: LogTable) -> tuple[int, int] | None:
    spans = [span for spans in table.spans for span in spans if span.rows]
    if not spans:
        return None
    return min(span.marks[0] for span in spans), max(span.marks[-1] for span in spans)


def _check_outcomes(tables: Sequence[LogTable], warn: Callable[[str], None]) -> None:
    for table in tables:
        columns = table.layout.columns
        when = {"converted_at", "converted_after"} & columns.keys()
        if table.timed and "converted" in columns and not when:
            warn(
                f"{table.name} says whether a row converted but not when, so every conversion "
                "counts as instant, which flatters the results. Set converted_at or "
                "converted_after if you have it."
            )
