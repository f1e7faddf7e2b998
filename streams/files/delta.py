"""Which files and rows of a Delta table are live. Its folder also holds those that were removed."""

import json
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import polars as pl
import pyarrow as pa

from bidloop_contract.errors import InputError, needs_extra
from streams.decoding.cells import read_text
from streams.files.paths import LogPath, cause_of, partition_in

LOG = "_delta_log"


def table_of(store: Any, folder: str) -> str | None:
    """The table that a folder belongs to. Its files may lie in partitions, or one level down."""
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    for table in (folder, posixpath.dirname(folder)):
        with suppress(PermissionError):
            if table.strip("/") and store.isdir(f"{table}/{LOG}"):
                return table
    return None


def live_files(store: Any, table: str, warn: Callable[[str], None]) -> dict[str, LogPath]:
    """By path, as of the latest commit."""
    name = LogPath(store, table).address
    with needs_extra("delta", f"{name} is a Delta table, which"):
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    # deltalake has stores and credentials of its own, so it is given a local copy of the log.
    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
        copy = Path(scratch).resolve()
        for path in _log_files(store, table):
            target = copy / path.removeprefix(f"{table}/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(store.cat_file(path))
        try:
            if (bare := _bare_log(copy)) is not None:
                warn(f"{name} is a Delta table without metadata. Only its list of files is used.")
                files = [LogPath(store, f"{table}/{path}", 0, partition_in(path)) for path in bare]
            else:
                files = list(_files(DeltaTable(copy, skip_stats=True), store, table, copy))
        except (DeltaError, pa.ArrowException, OSError, ValueError) as error:
            cause = cause_of(error).replace(str(copy), name)
            raise InputError(f"{name} is a Delta table that cannot be read: {cause}.") from None
    return {file.path: file for file in files}


def _log_files(store: Any, table: str) -> list[str]:
    """What the latest version needs: nothing from before the last checkpoint."""
    paths, first = store.find(f"{table}/{LOG}"), 0
    if (pointer := f"{table}/{LOG}/_last_checkpoint") in paths:
        first = json.loads(store.cat_file(pointer))["version"]
    versions = (re.match(r"\d{20}", path.removeprefix(f"{table}/{LOG}/")) for path in paths)
    needed = [
        p
        for p, version in zip(paths, versions, strict=True)
        if not version or int(version[0]) >= first
    ]
    found = store.find(table, maxdepth=2)
    return needed + [path for path in found if re.search(r"/deletion_vector_[^/]*\.bin$", path)]


def _files(table: Any, store: Any, folder: str, copy: Path) -> Iterator[LogPath]:
    renamed = dict(_physical_names(json.loads(table.schema().to_json())))
    kept = {
        unquote(urlsplit(path).path): np.array(rows, np.bool_)
        for path, rows in pl.DataFrame(pa.table(table.deletion_vectors())).rows()
    }
    added = pl.DataFrame(pa.table(table.get_add_actions(flatten=True)))
    partitions = {
        column.name.removeprefix("partition."): read_text(column).values
        for column in added
        if column.name.startswith("partition.")
    }
    for at, (written, size) in enumerate(added.select("path", "size_bytes").rows()):
        path = unquote(written)
        if "://" in path or path.startswith(("/", "file:")) or ".." in path.split("/"):
            raise ValueError("it has files outside its folder, as a shallow clone does")
        values = {renamed.get(name, name): column[at] for name, column in partitions.items()}
        yield LogPath(store, f"{folder}/{path}", size, values, renamed, kept.get(f"{copy}/{path}"))


def _physical_names(schema: Any) -> Iterator[tuple[str, str]]:
    for field in schema.get("fields", ()) if isinstance(schema, dict) else ():
        if physical := field["metadata"].get("delta.columnMapping.physicalName"):
            yield physical, field["name"]
        yield from _physical_names(field["type"])


def _bare_log(table: Path) -> list[str] | None:
    """The live files, if the log has every commit and nothing in them but adds and removes."""
    live: dict[str, None] = {}
    for version, commit in enumerate(sorted((table / LOG).iterdir())):
        if commit.name != f"{version:020}.json":
            return None
        for action in map(json.loads, commit.read_bytes().splitlines()):
            if "add" in action:
                live[unquote(action["add"]["path"])] = None
            elif "remove" in action:
                live.pop(unquote(action["remove"]["path"]), None)
            elif "commitInfo" not in action:
                return None
    return list(live)
