"""CSV, TSV and their kin. The first lines tell the separator and the header, and polars parses."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.config.source_tables import Source
from bidloop_contract.errors import InputError
from bidloop_contract.events.feature_text import PADDING
from bidloop_contract.limits import MAX_COLUMNS, MAX_RECORD_BYTES
from streams.decoding.fields import Rows
from streams.decoding.layout import ColumnMapping
from streams.decoding.names import plain
from streams.files import headers
from streams.files.irregular import Mended, Shape, mend, unescaped
from streams.files.log_file import LogFile
from streams.files.text import Block, TextFile, blame_garbled

SEPARATORS = ",\t;|\x01 "

_CELLS_AT_ONCE = 4_000_000
_HEAD_LINES = 1000
_CUT_OFF = "the row is cut off by the end of the file"


class DelimitedFile(LogFile):
    def __init__(self, text: TextFile, head: str, layout: ColumnMapping) -> None:
        self.name, self._text = text.name, text
        source = layout.source
        self._separator, rows, last_lines = _best_split(head, layout, self.name)
        self.separator = self._separator
        if source.columns:
            self.header, self._skipped = list(source.columns), 0
        else:
            at, _ = headers.find_header(rows, layout)
            self.title, self.header, self._skipped = rows[:at], rows[at], last_lines[at]
            if warning := headers.rows_above_warning(rows, at, self.name):
                text.warn(warning)
            rows = rows[at + 1 :]
        self.first_rows = rows[:20]
        self._places = headers.locate(layout, self.header, self.name)
        words = (re.findall(r"[^\W_]+", name[:60]) for name in self.header[:100])
        self._any_name = (
            rf"(?i)^[ {{_]*(?:{'|'.join('[ _.-]*'.join(w) for w in words if w)})[ }}]*$"
        )
        self._time = self._places.get(layout.columns.get("time", ""))
        self._shape = self._shape_of(rows, source)

    def has(self, column: str) -> bool:
        return column in self._places

    def batches(self, columns: Sequence[str], rough: bool = False) -> Iterator[Rows]:
        places = {column: self._places[column] for column in columns if self.has(column)}
        rest = None
        for block in self._text.blocks(_CELLS_AT_ONCE // self._shape.width, self._skipped):
            rows, rest = self._read(block.after(rest) if rest else block, places, rough)
            yield rows
        if rest:
            yield self._read(rest, places, rough, last=True)[0]

    def _shape_of(self, rows: list[list[str]], source: Source) -> Shape:
        width = named = len(self.header)
        while not source.columns and named > 1 and not self.header[named - 1]:
            named -= 1
        usual = headers.usual_width(rows)
        if usual > width and not any(any(row[width:]) for row in rows if len(row) == usual):
            width = min(usual, MAX_COLUMNS)  # every row ends with a separator
        elif source.columns and usual and not usual <= width <= max(map(len, rows)):
            raise InputError(
                f"{self.name}: its rows have {usual} cells, but columns under {source.table} "
                f"names {width}. Name every column, and set separator if it is unusual."
            )
        return Shape(self._separator, width, named)

    def _read(
        self, block: Block, places: dict[str, int], rough: bool, last: bool = False
    ) -> tuple[Rows, Block | None]:
        """Also returns the lines of a last row that the next block may finish."""
        if rough and b'"' not in block.data:
            cells = self._parse(block.data, only=sorted(set(places.values())) or [0])
            return Rows(self._stripped(cells, places, block.data), block.numbers()), None
        cells, mended = self._parse_strictly(block, more=not (last or block.unfinished))
        columns = self._stripped(cells, places, block.data)
        keep = ~_blank(cells, columns) & ~self._headers_again(cells, mended)
        if block.unfinished and mended.short and mended.short[-1] == block.numbers()[-1]:
            mended.broken.append((mended.short.pop(), _CUT_OFF))
            keep[-1] = False
        if mended.short:
            self._text.warn(
                f"{self.name} has rows with fewer cells than its {self._shape.named} columns. "
                "The last columns are read as empty there."
            )
        if not keep.all():
            columns = {name: column.filter(pl.Series(keep)) for name, column in columns.items()}
        rows = Rows(columns, mended.lines[keep], mended.broken)
        return blame_garbled(rows, block.data), mended.rest

    def _parse_strictly(self, block: Block, more: bool) -> tuple[pl.DataFrame, Mended]:
        if self._seems_regular(block):
            with suppress(pl.exceptions.ComputeError):  # a row is too wide, and another too short
                return self._parse(block.data), Mended(block.data, block.numbers())
        mended = mend(block, self._shape, more)
        return self._parse(mended.data), mended

    def _seems_regular(self, block: Block) -> bool:
        """Whether it has no quote, no overlong line, and as many cells as its lines should have."""
        separators = np.count_nonzero(np.frombuffer(block.data, np.uint8) == ord(self._separator))
        return bool(
            b'"' not in block.data
            and separators == len(block.ends) * (self._shape.width - 1)
            and np.diff(block.ends, prepend=-1).max() <= MAX_RECORD_BYTES + 1
        )

    def _parse(self, data: bytes, only: list[int] | None = None) -> pl.DataFrame:
        """Columns of text, named by their places. With `only`, a row may have any width."""
        header = self._separator.join(map(str, range(self._shape.width)))
        return pl.read_csv(
            f"{header}\n".encode() + data,
            columns=only,
            separator=self._separator,
            quote_char='"' if b'"' in data else None,
            infer_schema=False,
            truncate_ragged_lines=only is not None,
        )

    def _stripped(
        self, cells: pl.DataFrame, places: dict[str, int], data: bytes
    ) -> dict[str, pl.Series]:
        # Most logs have no padding, and only within quotes can a cell have a line feed.
        if any(mark in data for mark in b' \t\xa0"' if mark != ord(self._separator)):
            chosen = pl.col(sorted(map(str, set(places.values()))))
            cells = cells.select(chosen.str.strip_chars(PADDING).replace("", None))
        return {column: cells[str(place)] for column, place in places.items()}

    def _headers_again(self, cells: pl.DataFrame, mended: Mended) -> Array:
        """Files that were joined end to end repeat their header. With another header, the rows
        below would be read into the wrong columns."""
        probes = sorted({0, min(1, cells.width - 1), max(self._shape.named - 1, 0)})
        signs = [pl.nth(probes).str.contains(self._any_name)]
        if self._time is not None:
            signs.append(~pl.nth(self._time).str.contains("[0-9]").fill_null(False))
        rows = cells.select(pl.any_horizontal(signs)).to_series().arg_true().to_list()
        own, same = [plain(name) for name in self.header if name], np.zeros(len(cells), np.bool_)
        suspects = [*zip(mended.lines[rows], cells[rows].rows(), strict=True), *mended.wide]
        for at, (line, row) in enumerate(suspects):
            filled = [cell.strip(PADDING) for cell in row if cell and cell.strip(PADDING)]
            if at < len(rows) and list(map(plain, filled)) == own:
                same[rows[at]] = True
            elif headers.is_another_header(filled, own):
                raise InputError(
                    f"{self.name}, line {line}: another header begins here, with other columns or "
                    "in another order. List the files that were joined as files of their own."
                )
        return same


def _blank(cells: pl.DataFrame, stripped: dict[str, pl.Series]) -> Array:
    """The rows that hold only padding, also in the columns that are not read."""
    if not all(column.has_nulls() for column in stripped.values()):
        return np.zeros(len(cells), np.bool_)
    empty = pl.all().fill_null("").str.strip_chars(PADDING) == ""
    return cells.select(pl.all_horizontal(empty)).to_series().to_numpy()


def split_head(head: str, separator: str) -> tuple[list[list[str]], list[int]]:
    """The first rows that are not blank, and the line that each ends on."""
    lines = head.split("\n", _HEAD_LINES)[:_HEAD_LINES]
    lines = [unescaped(line, separator) or line for line in lines]
    reader = csv.reader(
        (line + "\n" for line in lines), delimiter=separator, skipinitialspace=separator != " "
    )
    rows: list[list[str]] = []
    last_lines = []
    for _ in lines:
        try:
            row = [cell.strip() for cell in next(reader, [])[: MAX_COLUMNS + 1]]
        except csv.Error:
            continue
        if any(row):
            rows.append(row)
            last_lines.append(reader.line_num)
        if len(rows) == headers.HEAD_ROWS:
            break
    return rows, last_lines


def _best_split(
    head: str, layout: ColumnMapping, name: str
) -> tuple[str, list[list[str]], list[int]]:
    source = layout.source
    present = [mark for mark in SEPARATORS if mark in head] or [","]
    splits = {mark: split_head(head, mark) for mark in source.separator or present}
    if " " in splits and any(_is_even(rows) for mark, (rows, _) in splits.items() if mark != " "):
        del splits[" "]  # or a word within a cell could pass for a column's name

    def fit(separator: str) -> tuple[float, ...]:
        rows = splits[separator][0]
        width = headers.usual_width(rows)
        steady = sum(len(row) == width for row in rows) / max(len(rows), 1)
        shape = width > 1 and separator != " ", round(steady, 1), width
        if source.columns:
            return any(len(row) == len(source.columns) for row in rows) * (1 + steady), *shape
        at, named = headers.find_header(rows, layout)
        return named, bool(rows) and len(rows[at]) == width > 1 and separator != " ", *shape

    separator = max(splits, key=fit)
    rows, last_lines = splits[separator]
    if not rows:
        raise InputError(f"{name}: its first lines hold no header and no row within the limits.")
    return separator, rows, last_lines


def _is_even(rows: list[list[str]]) -> bool:
    return len(rows) > 1 and len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows)
