"""A text file as blocks of UTF-8 lines, whatever its compression, encoding and line ends."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO

import chardet
import numpy as np
import polars as pl
from xopen import xopen

from bidloop_contract.arrays import Array, Int64s
from bidloop_contract.errors import InputError
from bidloop_contract.limits import MAX_RECORD_BYTES
from streams.decoding.fields import Rows

BLOCK_BYTES = 8 << 20
BLOCK_LINES = 1 << 16

_UNDECODABLE = "\ufffd"
"""Stands for bytes that the file's encoding does not have."""
_GARBLED = "is garbled (set encoding)"
_SAMPLE_BYTES = 1 << 20
_PIECE = 1 << 18
_LONGEST_LINE = 8 * MAX_RECORD_BYTES
"""Up to here a line that is too long costs only itself."""
_MARK = "\ufeff"
"""Files that were joined end to end have a byte-order mark in the middle."""
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "cp1252"]
_ENCODINGS += ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class Block:
    data: bytes
    """Lines that each end with a line feed."""
    first_line: int
    ends: Int64s
    """Where each line feed is."""
    unfinished: bool = False
    """The file ends here, with no line end of its own."""

    @classmethod
    def of(cls, data: bytes, first_line: int, unfinished: bool = False) -> "Block":
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        return cls(data, first_line, ends, unfinished)

    def lines(self) -> list[bytes]:
        return self.data.split(b"\n")[:-1]

    def numbers(self) -> Array:
        return np.arange(len(self.ends)) + self.first_line

    def after(self, earlier: "Block") -> "Block":
        """With the lines that come just before it."""
        return Block.of(earlier.data + self.data, earlier.first_line, self.unfinished)

    def part(self, start: int, stop: int) -> "Block":
        """These lines of the block, counted from 0."""
        ends = self.ends[start:stop]
        if len(ends) == len(self.ends):
            return self
        first = self.ends[start - 1] + 1 if start and len(ends) else 0
        data = self.data[first : ends[-1] + 1] if len(ends) else b""
        last = self.unfinished and stop >= len(self.ends)
        return Block(data, self.first_line + start, ends - first, last)


class TextFile:
    def __init__(
        self, open_binary: Opener, name: str, encoding: str | None, warn: Callable[[str], None]
    ) -> None:
        """`open_binary` gives a seekable file, anew for each reading. If that has a `name` which
        ends like a compressed file's, xopen believes it."""
        self.name, self.warn, self._open_binary = name, warn, open_binary
        # "utf-16" leaves the byte order open.
        self._encoding = encoding if encoding and encoding != "utf-16" else self._detected()

    def chunks(self) -> Iterator[str]:
        """The whole text, cut anywhere."""
        with self._decoded() as text:
            while chunk := text.read(BLOCK_BYTES):
                yield chunk.replace(_MARK, "")

    def head(self) -> str:
        """The first lines."""
        with self._decoded() as text:
            return (text.read(_PIECE) + text.readline(MAX_RECORD_BYTES)).replace(_MARK, "")

    def blocks(self, most_lines: int = BLOCK_LINES, skipped: int = 0) -> Iterator[Block]:
        """All lines but the first `skipped`."""
        line, most_lines = 1, min(most_lines, BLOCK_LINES)
        with self._decoded() as text:
            while data := b"".join(self._pieces(text)):
                unfinished = not data.endswith(b"\n")
                block = Block.of(data + b"\n" * unfinished, line, unfinished)
                for start in range(max(skipped + 1 - line, 0), len(block.ends), most_lines):
                    yield block.part(start, start + most_lines)
                line += len(block.ends)

    def _pieces(self, text: IO[str]) -> Iterator[bytes]:
        """Of the next block. Small ones are decoded twice as fast, since they stay in the cache."""
        size = 0
        while size < BLOCK_BYTES and (start := text.read(min(_PIECE, BLOCK_BYTES))):
            rest = text.readline(_LONGEST_LINE)
            if len(rest) == _LONGEST_LINE:
                raise InputError(
                    f"{self.name}: a line goes on far past the limit of "
                    f"{MAX_RECORD_BYTES >> 20} MiB. Write one event to a line."
                )
            yield (piece := (start + rest).replace(_MARK, "").encode())
            size += len(piece)

    def _detected(self) -> str:
        with self._decompressed() as file:
            sample = file.read(_SAMPLE_BYTES)
        found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
        encoding = codecs.lookup(found["encoding"] or "ascii").name
        if encoding == "cp1252":
            self.warn(
                f"{self.name} is not UTF-8, and is read as Windows-1252. Set encoding to confirm "
                '"cp1252" or to name another, such as "cp1251" or "gb18030". With "utf-8", only '
                "the rows that are not UTF-8 are rejected."
            )
        return "utf-8" if encoding == "ascii" else encoding  # the rest may hold more than ASCII

    @contextmanager
    def _decoded(self) -> Iterator[IO[str]]:
        with self._decompressed() as file:
            yield io.TextIOWrapper(file, self._encoding, errors="replace")

    @contextmanager
    def _decompressed(self) -> Iterator[IO[bytes]]:
        try:
            with self._open_binary() as file, xopen(file, "rb", threads=0) as unpacked:
                yield unpacked
        except (InputError, MemoryError):
            raise
        except (UnicodeError, RuntimeError) as error:  # such as a zip file with a password
            raise InputError(f"{self.name}: the file cannot be read: {error}.") from None
        except Exception as error:  # each of xopen's back ends has errors of its own
            if cause := getattr(error, "strerror", None):
                raise InputError(f"{self.name}: the file cannot be read: {cause}.") from None
            raise InputError(
                f"{self.name}: the compressed file is damaged or cut off. Copy it again."
            ) from error


def blame_garbled(rows: Rows, data: bytes) -> Rows:
    """Note the cells with undecodable bytes as problems. `data` is what the rows were read from."""
    if data.isascii() or _UNDECODABLE.encode() not in data:
        return rows
    for name, column in rows.columns.items():
        text = column.list.join("") if column.dtype == pl.List(pl.String) else column
        if text.dtype != pl.String:
            continue
        garbled = text.str.contains(_UNDECODABLE, literal=True).arg_true().to_list()
        rows.problems.setdefault(name, {}).update(dict.fromkeys(garbled, _GARBLED))
    return rows
