"""A text file as blocks of UTF-8 lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from bidloop_contract.limits import MAX_RECORD_BYTES
from streams.logs.cell_scan import Lines, find_lines

BLOCK_BYTES = 8 << 20
BLOCK_LINES = 1 << 16
UNDECODABLE = "\ufffd"
"""Stands for bytes that the file's encoding does not have."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_LINE_GUESS = 4096
_ZSTD_STEP = 1024  # of input, which can grow 32,000-fold


@dataclass(frozen=True)
class Block:
    data: bytes
    """Lines that each end with a line feed."""
    first_line: int
    ends: Array
    """Where each line feed is."""
    unfinished: bool = False
    """The file ends here, with no line end of its own."""
    plain: bool = False
    """It is known to be ASCII."""

    def lines(self) -> list[bytes]:
        return self.data.split(b"\n")[:-1]

    def is_garbled(self) -> bool:
        mark = UNDECODABLE.encode()
        return not self.plain and mark in self.data

    def part(self, start: int, stop: int) -> "Block":
        """These lines of the block, counted from 0."""
        ends = self.ends[start:stop]
        if len(ends) == len(self.ends):
            return self
        first = self.ends[start - 1] + 1 if start and len(ends) else 0
        data = self.data[first : ends[-1] + 1] if len(ends) else b""
        last = self.unfinished and stop >= len(self.ends)
        return Block(data, self.first_line + start, ends - first, last, self.plain)


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str
    encoding: str | None
    warn: Callable[[str], None]

    def head(self) -> bytes:
        """The first lines."""
        block = next(self.blocks(MAX_RECORD_BYTES // 4), None)
        return block.data if block else b""

    def blocks(self, size: int | None = None) -> Iterator[Block]:
        line = 1
        for data, (ends, plain), unfinished in self._whole_lines(size or BLOCK_BYTES):
            block = Block(data, line, ends, unfinished, plain)
            for start in range(0, len(ends), BLOCK_LINES):
                yield block.part(start, start + BLOCK_LINES)
            line += len(ends)

    def _whole_lines(self, size: int) -> Iterator[tuple[bytes, Lines, bool]]:
        rest, known_utf8 = b"", bool(self.encoding)
        for chunk in self.chunks(size):
            data = rest + chunk
            if data.endswith(b"\n") and (lines := find_lines(data)).plain:  # nothing to change
                rest = b""
                yield data, lines, False
                continue
            held = b"\r" if data.endswith(b"\r") else b""  # its line feed may come next
            if b"\r" in data:
                data = data.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if not chunk and (data or held) and not (data.endswith(b"\n") and not held):
                data += b"\n"
            cut = data.rfind(b"\n") + 1
            unfinished = not chunk and not held
            data, rest = data[:cut], data[cut:] + held
            if len(rest) > max(BLOCK_BYTES, MAX_RECORD_BYTES):
                raise InputError(
                    f"{self.name}: a line goes on far past the limit of "
                    f"{MAX_RECORD_BYTES >> 20} MiB. Write one event to a line."
                )
            if np.frombuffer(data, np.uint8).max(initial=0) > 127:
                data, known_utf8 = self._as_utf8(data, known_utf8)
            if data:
                yield data, find_lines(data), unfinished

    def _as_utf8(self, data: bytes, known_utf8: bool) -> tuple[bytes, bool]:
        text = data.decode(errors="replace")
        if UNDECODABLE not in text:
            return data.replace(codecs.BOM_UTF8, b""), True
        if known_utf8 or len(re.findall("[^\0-\x7f\ufffd]", text)) >= text.count(UNDECODABLE):
            return text.replace("\ufeff", "").encode(), True
        self.warn(
            f"{self.name} is not UTF-8, and is read as Windows-1252. "
            'Set encoding to confirm "cp1252" or to name another, such as "cp1251" or "gb18030".'
        )
        return data.decode("cp1252", errors="replace").encode(), False

    def chunks(self, size: int) -> Iterator[bytes]:
        """The content, recoded unless it may be UTF-8. Only the last chunk is empty."""
        decoder = None
        try:
            with _decompressed(self.path, self.name) as file:
                first = True
                while chunk := _read_lines(file, max(size, 4)):
                    if first and (encoding := _encoding(chunk, self.encoding)) != "utf-8":
                        decoder = codecs.getincrementaldecoder(encoding)("replace")
                    first = False
                    if (
                        recoded := decoder.decode(chunk).encode(errors="replace")
                        if decoder
                        else chunk
                    ):
                        yield recoded
        except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile):
            raise InputError(
                f"{self.name}: the compressed file is damaged or cut off. Copy it again."
            ) from None
        except (OSError, UnicodeError, NotImplementedError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{self.name}: the file cannot be read: {cause}.") from None
        yield b""


def _read_lines(file: io.BufferedIOBase, size: int) -> bytes:
    """About this much. From a plain file it ends with a line, which saves copying it twice."""
    if type(file) is io.BufferedReader and isinstance(file.raw, io.FileIO):
        start = file.tell()
        file.seek(start + size)
        size += file.read(_LINE_GUESS).find(b"\n") + 1
        file.seek(start)
    return file.read(size)


def _encoding(head: bytes, configured: str | None) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if configured and configured != "utf-16":
        return configured
    if len(head) >= 4 and head[0:4:2].count(0) + head[1:4:2].count(0) == 2:
        if head[1] == head[3] == 0:
            return "utf-16-le"
        if head[0] == head[2] == 0:
            return "utf-16-be"
    return "utf-8"


@contextmanager
def _decompressed(path: Path, name: str) -> Iterator[io.BufferedIOBase]:
    """Known by its first bytes, since names are often wrong."""
    with path.open("rb") as file:
        magic = file.peek(10)
        if magic.startswith(b"\x1f\x8b"):
            yield gzip.GzipFile(fileobj=file)
        elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):
            yield _Zstd(file)
        elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", magic):
            yield bz2.BZ2File(file)
        elif magic.startswith(b"\xfd7zXZ\0"):
            with lzma.LZMAFile(file) as unpacked:
                yield unpacked
        elif magic.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(file)
            members = [n for n in archive.namelist() if not re.search(r"^__MACOSX|/$", n)]
            if len(members) != 1:
                raise InputError(f"{name}: the archive holds {len(members)} files. Unpack it.")
            yield io.BufferedReader(archive.open(members[0]))  # type: ignore[type-var]
        else:
            yield file


class _Zstd(io.BufferedIOBase):
    """zstandard's own reader takes a file that is cut off for a whole one."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        import zstandard

        self._file, self._error = file, zstandard.ZstdError
        self._new_frame = zstandard.ZstdDecompressor().decompressobj
        self._frame = self._new_frame()
        self._ready = bytearray()

    def read(self, size: int | None = -1) -> bytes:
        assert size and size > 0
        while len(self._ready) < size:
            data = self._frame.unused_data or self._file.read(_ZSTD_STEP)
            if not data:
                if not self._frame.eof:
                    raise EOFError
                break
            if self._frame.eof:
                self._frame = self._new_frame()
            try:
                self._ready += self._frame.decompress(data)
            except self._error:
                raise EOFError from None
        chunk = bytes(self._ready[:size])
        del self._ready[:size]
        return chunk
