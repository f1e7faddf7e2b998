"""Opens a file with the reader for its format, which its content tells and not its name."""

import difflib
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO

from bidloop_contract.errors import InputError, needs_extra
from bidloop_contract.events.scalars import NumberStyle
from streams.decoding.fields import Rows
from streams.decoding.layout import ColumnMapping
from streams.files.delimited import DelimitedFile
from streams.files.json_file import JsonFile
from streams.files.log_file import LogFile, Partition
from streams.files.paths import LogPath
from streams.files.spelling import settle_numbers
from streams.files.text import TextFile
from streams.files.typed import TypedFile
from streams.files.workbook import Workbook, is_workbook

_JSON = re.compile(
    r'((//|#|```)[^\n]*\n)?\s*(\[\s*[\[{\]]|\{\s*["}])|.*\n\{"[^"\n]*" ?:',
    re.DOTALL,
)


def number_style(file: LogFile, rows: Rows, layout: ColumnMapping) -> NumberStyle:
    """From the file's first rows."""
    style = settle_numbers(rows, layout, file.name, commas_likely=file.separator == ";")
    return replace(style, decimal=layout.numbers.decimal) if file.has_true_numbers else style


def no_column(file: LogFile, column: str, why: str = "", hint: str = "") -> InputError:
    close = difflib.get_close_matches(column, file.header, n=1)
    guess = f'Did you mean "{close[0]}"? ' if close else ""
    return InputError(
        f'{file.name}: there is no column "{column}"{why}. {guess}{hint}'
        f"The file has: {listed(file.header)}."
    )


def listed(names: Sequence[str]) -> str:
    """Names from a file, as far as a message can show them."""
    shown = ", ".join("".join(filter(str.isprintable, name[:40])) for name in names[:40])
    return shown + (", ..." if len(names) > 40 else "")


def open_file(
    path: LogPath, name: str, layout: ColumnMapping, warn: Callable[[str], None]
) -> LogFile | None:
    """None if the file is empty."""
    file = _reader(path, name, layout, warn)
    return Partition(file, path.partition, layout) if file and path.partition else file


def _reader(
    path: LogPath, name: str, layout: ColumnMapping, warn: Callable[[str], None]
) -> LogFile | None:
    try:
        with path.open() as file:
            magic = file.read(8)
    except OSError as error:
        raise InputError(f"{name}: the file cannot be read: {error.strerror}.") from None
    if magic.startswith(b"PAR1"):
        return TypedFile(path, name, layout)
    if magic.startswith(b"Obj\x01"):
        with needs_extra("avro", f"{name} is an Avro file, which"):
            from streams.files.avro_file import AvroFile
        return AvroFile(path, name, layout)
    zipped = magic.startswith(b"PK\x03\x04")
    if zipped and is_workbook(path):
        return Workbook(path, name, layout, warn)
    opener = partial(_only_member, path, name) if zipped else path.open
    text = TextFile(opener, name, layout.source.encoding, warn)
    head = text.head()
    if head[:4096].count("\0") > 2 or head.startswith("PAR1"):
        raise InputError(
            f"{name}: this is none of the formats that can be read: delimited text, JSON Lines, "
            "Parquet, Avro or xlsx. If it is text, set encoding."
        )
    if _JSON.match(head[:4096]) and not layout.source.separator:
        return JsonFile(text, head, layout)
    if not head.strip() and not any(block.data.strip() for block in text.blocks()):
        return None
    return DelimitedFile(text, head, layout)


@contextmanager
def _only_member(path: LogPath, name: str) -> Iterator[IO[bytes]]:
    with path.open() as file, zipfile.ZipFile(file) as archive:
        members = [n for n in archive.namelist() if not re.search(r"^__MACOSX|/$", n)]
        if len(members) != 1:
            raise InputError(f"{name}: the archive holds {len(members)} files. Unpack it.")
        with archive.open(members[0]) as member:
            yield member
