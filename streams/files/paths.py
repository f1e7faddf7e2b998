"""Where a log's file is: on this machine, or at any address that fsspec knows."""

import errno
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any
from urllib.parse import unquote

from fsspec.implementations.local import LocalFileSystem

from bidloop_contract.arrays import Bools

_BLOCK_BYTES = 4 << 20
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, eq=False)
class LogPath:
    store: Any
    """An fsspec file system."""
    path: str
    size: int = 0
    partition: Mapping[str, str | None] = field(default_factory=dict)
    """The columns that have one value for the whole file, and are not in it."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """A Delta table's name for a column, by the name that the file has for it."""
    kept: Bools | None = None
    """Which of the first rows a Delta table has not deleted."""

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalFileSystem)

    @property
    def address(self) -> str:
        """In full, and without credentials."""
        return self.path if self.is_local else str(self.store.unstrip_protocol(self.path))

    def name_from(self, folder: object) -> str:
        """As messages and configs spell it."""
        return self.address.removeprefix(f"{folder}/")

    def open(self) -> IO[bytes]:
        """Any failure of the store is an OSError. The file has no name: names are often wrong,
        and only without one does xopen go by the content."""
        if not self.is_local:
            return io.BufferedReader(_RemoteFile(self))
        file = io.FileIO(self.path)
        file.name = ""
        return io.BufferedReader(file)


def partition_in(path: str) -> dict[str, str | None]:
    """The columns in a path, as Hive and Spark write them.

    >>> partition_in("logs/dt=2024-03-13/site=a%2Fb/os=__HIVE_DEFAULT_PARTITION__/x=1.csv")
    {'dt': '2024-03-13', 'site': 'a/b', 'os': None}
    """
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(name): None if value in ("", _HIVE_NULL) else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


def cause_of(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text.partition("\n")[0].rstrip(".")


class _RemoteFile(io.RawIOBase):
    def __init__(self, path: LogPath) -> None:
        self._file: Any = None
        self._file = self._call(path.store.open, path.path, "rb", block_size=_BLOCK_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._call(self._file.seek, offset, whence)
        return int(self._file.tell())

    def readinto(self, buffer: Any) -> int:
        data = self._call(self._file.read, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

    @staticmethod
    def _call(action: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return action(*arguments, **options)
        except Exception as error:  # each store has errors of its own
            raise OSError(errno.EIO, cause_of(error)) from error
