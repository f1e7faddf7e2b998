"""A sheet of an Excel workbook."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import polars as pl

from bidloop_contract.errors import InputError
from bidloop_contract.events.feature_text import PADDING
from bidloop_contract.limits import MAX_DOCUMENT_BYTES, MAX_SHEET_CELLS
from streams.decoding.fields import Rows
from streams.decoding.layout import ColumnMapping
from streams.files import headers
from streams.files.log_file import LogFile
from streams.files.paths import LogPath
from streams.files.text import BLOCK_LINES

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


def is_workbook(path: LogPath) -> bool:
    try:
        with path.open() as file, zipfile.ZipFile(file) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (*_DAMAGE, OSError):
        return False


class Workbook(LogFile):
    """A position is the row's number in the sheet."""

    has_true_numbers = True

    def __init__(
        self, path: LogPath, name: str, layout: ColumnMapping, warn: Callable[[str], None]
    ) -> None:
        self.name, self._path = name, path
        source = layout.source
        sheets = {title: _head(cells) for title, cells in self._sheets(source.sheet) if len(cells)}
        if not sheets:
            raise InputError(f"{name}: the workbook is empty.")
        found = {title: headers.find_header(rows, layout) for title, rows in sheets.items()}
        self._sheet = max(sheets, key=lambda title: (found[title][1], len(sheets[title])))
        rows, (at, named) = sheets[self._sheet], found[self._sheet]
        if alike := [t for t in sheets if t != self._sheet and found[t][1] == named > 0]:
            raise InputError(
                f'{name}: the sheets "{self._sheet}" and "{alike[0]}" both have the columns. '
                f"Set sheet under {source.table}."
            )
        self.header, self._skipped = list(source.columns), 0
        if not source.columns:
            self.title, self.header, self._skipped = rows[:at], rows[at], at + 1
            if warning := headers.rows_above_warning(rows, at, name):
                warn(warning)
        self._places = headers.locate(layout, self.header[: len(rows[0])], name)

    def has(self, column: str) -> bool:
        return column in self._places

    def batches(self, columns: Sequence[str], rough: bool = False) -> Iterator[Rows]:
        ((_, cells),) = self._sheets(self._sheet)
        filled = cells.select(pl.any_horizontal(pl.all().fill_null("") != "")).to_series()
        rows = np.flatnonzero(filled.to_numpy())
        rows = rows[rows >= self._skipped]
        for start in range(0, len(rows), BLOCK_LINES):
            chosen = rows[start : start + BLOCK_LINES]
            found = {c: cells.to_series(self._places[c])[chosen] for c in columns if self.has(c)}
            yield Rows(found, chosen + 1)

    def _sheets(self, only: str | None) -> Iterator[tuple[str, pl.DataFrame]]:
        import fastexcel

        try:
            self._check_size()
            with self._path.open() as file:
                book = fastexcel.read_excel(file.read())
            if only and only not in book.sheet_names:
                titles = ", ".join(book.sheet_names)
                raise InputError(f'{self.name}: it has no sheet "{only}". It has: {titles}.')
            for title in [only] if only else book.sheet_names:
                sheet = book.load_sheet(title, header_row=None, skip_rows=0, dtypes="string")
                yield title, sheet.to_polars().select(pl.all().str.strip_chars(PADDING))
        except (fastexcel.FastExcelError, OSError, *_DAMAGE):
            raise InputError(f"{self.name}: the workbook is damaged. Save it again.") from None

    def _check_size(self) -> None:
        """A sheet is read whole, as the rectangle that reaches its furthest cell."""
        advice = "Save it as CSV, which has no such limit."
        with self._path.open() as file, zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_DOCUMENT_BYTES:
                limit = f"{MAX_DOCUMENT_BYTES >> 20} MiB"
                raise InputError(f"{self.name}: it unpacks to more than {limit}. {advice}")
            for member in archive.namelist():
                if member.endswith(".xml") and _area(archive.read(member)) > MAX_SHEET_CELLS:
                    limit = f"{MAX_SHEET_CELLS:,} cells"
                    raise InputError(f"{self.name}: a sheet spans more than {limit}. {advice}")


def _area(sheet: bytes) -> int:
    height, widest = 0, b""
    for cell in re.finditer(rb"""\br=["']([A-Za-z]{1,7})(\d{1,12})["']""", sheet):
        height = max(height, int(cell[2]))
        if len(cell[1]) > len(widest) or (len(cell[1]) == len(widest) and cell[1] > widest):
            widest = cell[1]
    return height * sum((letter - 64) * 26**at for at, letter in enumerate(widest.upper()[::-1]))


def _head(cells: pl.DataFrame) -> list[list[str]]:
    return [[cell or "" for cell in row] for row in cells.head(headers.HEAD_ROWS).rows()]
