"""From a table's `files` to the files that they name."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import fsspec

from bidloop_contract.errors import InputError
from streams.files import delta
from streams.files.paths import LogPath, cause_of, partition_in

_NOT_A_LOG = re.compile(r"[._]|~\$|(?i:readme)|.*\.(?i:toml|md|crc|md5|sha256)$|.*_\$folder\$$")
_OTHER_TABLES = {
    "Iceberg": r"/metadata/[^/]*\.metadata\.json$",
    "Hudi": r"/\.hoodie/",
}


def find_files(
    patterns: Sequence[str], folder: Path, where: str, warn: Callable[[str], None] = lambda _: None
) -> list[LogPath]:
    """Each pattern's files by name, with numbers in order. A file named twice counts once."""
    files: dict[str, LogPath] = {}
    for pattern in patterns:
        shown = re.sub(r"(?<=://)[^/]*@", "", pattern)
        try:
            found = list(_matches(pattern, folder, warn)) if pattern and "\0" not in pattern else []
        except InputError as error:
            raise InputError(f"{where}{error}") from None
        except ImportError as error:
            remedy = 'Add the extra "s3": pip install ".[s3]"' if "s3fs" in str(error) else error
            raise InputError(f'{where}"{shown}" needs another library. {remedy}.') from None
        except Exception as error:  # each store has errors of its own
            raise InputError(f'{where}"{shown}" cannot be listed: {cause_of(error)}.') from None
        if not found:
            base = "" if "://" in pattern else f" Paths are relative to {folder.absolute()}."
            raise InputError(f'{where}no file matches "{shown}".{base}')
        for file in sorted(found, key=_naturally):
            files.setdefault(os.path.realpath(file.path) if file.is_local else file.address, file)
    return list(files.values())


def _matches(pattern: str, folder: Path, warn: Callable[[str], None]) -> Iterator[LogPath]:
    if "://" in pattern:
        store, path = fsspec.url_to_fs(pattern)
        store.invalidate_cache()
        wild = path
    else:
        store, own = fsspec.filesystem("file"), Path(pattern).expanduser()
        path = os.path.abspath(folder / own)  # noqa: PTH100
        wild = os.path.normpath(glob.escape(str(folder.absolute())) / own)
    if store.exists(path):
        named = {path.rstrip("/"): store.info(path)}
    else:
        named = store.glob(wild, detail=True) if glob.has_magic(pattern) else {}
        fixed = posixpath.dirname(re.split(r"[*?]", path)[0])
        named = {p: info for p, info in named.items() if _is_log(p, fixed)} or named
    table_of = cache(lambda inner: delta.table_of(store, inner))
    live_files = cache(lambda table: delta.live_files(store, table, warn))
    for top, info in named.items():
        is_folder = info["type"] == "directory"
        if is_folder and posixpath.dirname(top) in named:
            continue
        listed = store.find(top, detail=True) if is_folder else {top: info}
        _refuse_other_tables(listed, store, top)
        tables = {
            path.partition(f"/{delta.LOG}/")[0] for path in listed if f"/{delta.LOG}/" in path
        }
        for table in sorted(tables):
            yield from live_files(table).values()
        for path, info in listed.items():
            if not _is_log(path, top) or any(path.startswith(f"{table}/") for table in tables):
                continue
            if (table := table_of(posixpath.dirname(path))) is None:
                yield LogPath(store, path, info["size"] or 0, partition_in(path))
            elif path in live_files(table):
                yield live_files(table)[path]


def _is_log(path: str, within: str) -> bool:
    """Hidden and temporary files are none. A partition's value may look like anything."""
    parts = path.removeprefix(within).split("/")
    return not any(_NOT_A_LOG.match(part) for part in parts if not re.match(r"\w+=", part))


def _refuse_other_tables(paths: dict[str, Any], store: Any, top: str) -> None:
    for form, mark in _OTHER_TABLES.items():
        if any(re.search(mark, path) for path in paths):
            raise InputError(
                f"{LogPath(store, top).address} holds a table of {form}, whose folder also has "
                "rows that were replaced or deleted. Export it as Parquet or Delta."
            )


def _naturally(file: LogPath) -> list[str]:
    return [part.zfill(30) if part.isdecimal() else part for part in re.split(r"(\d+)", file.path)]
