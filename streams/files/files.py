"""From a table's `files` to a reader for each. A file's content tells its format, not its name."""

import difflib
import glob
import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Protocol

from bidloop_contract.errors import InputError
from bidloop_contract.events.scalars import NumberStyle
from streams.decoding.fields import Rows
from streams.decoding.layout import ColumnMapping
from streams.files.delimited import DelimitedFile
from streams.files.json_file import JsonFile
from streams.files.spelling import settle_numbers
from streams.files.text import TextFile
from streams.files.typed import TypedFile
from streams.files.workbook import Workbook, is_workbook

_NOT_A_LOG = re.compile(r"[._]|~\$|(?i:readme)|.*\.(?i:toml|md|crc|md5|sha256)$")
_JSON = re.compile(
    r'((//|#|```)[^\n]*\n)?\s*(\[\s*[\[{\]]|\{\s*["}])|.*\n\{"[^"\n]*" ?:',
    re.DOTALL,
)


class LogFile(Protocol):
    name: str
    header: list[str]

    def has(self, column: str) -> bool: ...

    def batches(self, columns: Sequence[str], rough: bool = False) -> Iterator[Rows]:
        """The rows, cut at the same places whichever columns are asked for.

        With `rough`, rows that are blank or broken may be among them, if that is quicker.
        """


def number_style(file: LogFile, rows: Rows, layout: ColumnMapping) -> NumberStyle:
    """From the file's first rows."""
    semicolons = isinstance(file, DelimitedFile) and file.separator == ";"
    style = settle_numbers(rows, layout, file.name, semicolons)
    if isinstance(file, JsonFile | Workbook):  # their true numbers have a point, whatever text has
        return replace(style, decimal=layout.numbers.decimal)
    return style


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


def find_files(patterns: Sequence[str], folder: Path, where: str) -> list[Path]:
    """Each pattern's files by name, with numbers in order. A file named twice counts once."""
    files: dict[Path, Path] = {}
    for pattern in patterns:
        found = _matches(pattern, folder) if pattern and "\0" not in pattern else []
        if not found:
            raise InputError(
                f'{where}no file matches "{pattern}". Paths are relative to {folder.absolute()}.'
            )
        for path in sorted(found, key=_naturally):
            files.setdefault(path.resolve(), path)
    return list(files.values())


def _matches(pattern: str, folder: Path) -> list[Path]:
    if pattern.startswith("~/"):
        pattern = str(Path(pattern).expanduser())
    paths = [folder / pattern]
    if not paths[0].exists():
        # Path.glob takes no absolute pattern.
        paths = [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]  # noqa: PTH207
        paths = [path for path in paths if not re.match(r"~\$|_SUCCESS", path.name)]
    found = [path for path in paths if path.is_file()]
    for inner in filter(Path.is_dir, paths):
        for path in inner.rglob("*"):
            if path.is_file() and not any(map(_NOT_A_LOG.match, path.relative_to(inner).parts)):
                found.append(path)
    return found


def _naturally(path: Path) -> list[str]:
    return [part.zfill(30) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def open_file(
    path: Path, name: str, layout: ColumnMapping, warn: Callable[[str], None]
) -> LogFile | None:
    """None if the file is empty."""
    try:
        with path.open("rb") as file:
            magic = file.read(8)
    except OSError as error:
        raise InputError(f"{name}: the file cannot be read: {error.strerror}.") from None
    if magic.startswith(b"PAR1"):
        return TypedFile(path, name, layout)
    zipped = magic.startswith(b"PK\x03\x04")
    if zipped and is_workbook(path):
        return Workbook(path, name, layout, warn)
    opener = partial(_only_member, path, name) if zipped else partial(_nameless, path)
    text = TextFile(opener, name, layout.source.encoding, warn)
    head = text.head()
    if head[:4096].count("\0") > 2 or head.startswith("PAR1"):
        raise InputError(
            f"{name}: this is none of the formats that can be read: delimited text, JSON Lines, "
            "Parquet or xlsx. If it is text, set encoding."
        )
    if _JSON.match(head[:4096]) and not layout.source.separator:
        return JsonFile(text, head, layout)
    if not head.strip() and not any(block.data.strip() for block in text.blocks()):
        return None
    return DelimitedFile(text, head, layout)


def _nameless(path: Path) -> IO[bytes]:
    """Names are often wrong, and only without one does xopen go by the content."""
    file = io.FileIO(path)
    file.name = ""
    return io.BufferedReader(file)


@contextmanager
def _only_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive:
        members = [n for n in archive.namelist() if not re.search(r"^__MACOSX|/$", n)]
        if len(members) != 1:
            raise InputError(f"{name}: the archive holds {len(members)} files. Unpack it.")
        with archive.open(members[0]) as member:
            yield member
