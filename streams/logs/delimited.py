"""CSV, TSV and their kin. Blocks with odd quotes or quoted line breaks go to the csv module."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from bidloop_contract.limits import MAX_COLUMNS, MAX_RECORD_BYTES, TOO_LONG
from streams.ahead import ahead
from streams.decoding.fields import Rows
from streams.decoding.layout import Layout
from streams.logs import headers
from streams.logs.cell_scan import PADDING, Lines, split
from streams.logs.text import UNDECODABLE, Block, TextFile

SEPARATORS = ",\t;|\x01 "

_CELLS_AT_ONCE = 4_000_000
_HEAD_LINES = 1000
_LINES_IN_A_CELL = 100
_BAD_QUOTE = "the row has a quote that is not closed properly"


@dataclass
class _Cells:
    """The chosen columns of a block, and what is known of each row's shape."""

    columns: list[pl.Series]
    lines: Array
    widths: Array
    """0 for a blank row."""
    broken: dict[int, str] = field(default_factory=dict)
    """By row."""


class DelimitedFile:
    def __init__(self, text: TextFile, head: bytes, layout: Layout) -> None:
        self.name, self._text = text.name, text
        source = layout.source
        self.separator, rows, last_lines = _best_split(head, layout, self.name)
        if source.columns:
            self.header, self._skipped = list(source.columns), 0
        else:
            at, _ = headers.find_header(rows, layout)
            self.header, self._skipped = rows[at], last_lines[at]
            if warning := headers.rows_above_warning(rows, at, self.name):
                text.warn(warning)
            rows = rows[at + 1 :]
        self.first_rows = rows[:20]
        self._places = headers.locate(layout, self.header, self.name)
        self._width = self._named = len(self.header)
        while not source.columns and self._named > 1 and not self.header[self._named - 1]:
            self._named -= 1
        usual = headers.usual_width(rows)
        if usual > self._width and not any(any(r[self._width :]) for r in rows if len(r) == usual):
            self._width = min(usual, MAX_COLUMNS)  # every row ends with a separator
        elif source.columns and usual and not usual <= self._width <= max(map(len, rows)):
            raise InputError(
                f"{self.name}: its rows have {usual} cells, but columns under {source.table} "
                f"names {self._width}. Name every column, and set separator if it is unusual."
            )

    def has(self, column: str) -> bool:
        return column in self._places

    def batches(self, columns: Sequence[str], rough: bool = False) -> Iterator[Rows]:
        columns = [column for column in columns if self.has(column)]
        places = sorted({self._places[column] for column in columns}) or [0]
        step = max(_CELLS_AT_ONCE // self._width, 1)
        unclosed: list[str] = []
        line = 0
        # In the first pass, reading is half of the work and the other core is idle.
        for whole in self._blocks_read_ahead() if rough else self._text.blocks():
            for start in range(max(self._skipped + 1 - whole.first_line, 0), len(whole.ends), step):
                block = whole.part(start, start + step)
                line = block.first_line + len(block.ends)
                cells = None if unclosed else self._regular(block, places, rough)
                if cells is None:
                    lines = unclosed + block.data.decode().split("\n")[:-1]
                    cells, unclosed = self._irregular(lines, line, places, more=True)
                yield self._rows(cells, places, columns, block, rough)
        if unclosed:
            cells, _ = self._irregular(unclosed, line, places, more=False)
            yield self._rows(cells, places, columns, None, rough)

    def _blocks_read_ahead(self) -> Iterator[Block]:
        with ahead(self._text.blocks(), depth=1) as blocks:
            yield from blocks

    def _regular(self, block: Block, places: list[int], rough: bool) -> _Cells | None:
        """A block in which each line is a row."""
        if np.diff(block.ends, prepend=-1).max() > MAX_RECORD_BYTES + 1:
            return None
        found = split(block.data, Lines(block.ends, block.plain), self.separator, places, rough)
        lines = np.arange(len(block.ends)) + block.first_line
        return found and _Cells(found.columns, lines, found.widths)

    def _irregular(
        self, lines: list[str], next_line: int, places: list[int], more: bool
    ) -> tuple[_Cells, list[str]]:
        """Row by row. Also returns the lines of a last row that the next block may finish."""
        rows: list[list[str]] = []
        numbers, broken, at = [], {}, 0
        while at < len(lines):
            row, taken = self._next_row(lines, at)
            if row is None and more and at + taken == len(lines) and taken < _LINES_IN_A_CELL:
                break
            if sum(map(len, lines[at : at + (taken if row else 1)])) > MAX_RECORD_BYTES:
                broken[len(rows)], row = TOO_LONG, None
            elif row is None and self.separator == "\t":  # where quotes are often plain text
                row, taken = lines[at].split("\t"), 1
            elif row is None:
                broken[len(rows)] = _BAD_QUOTE
            rows.append([cell.strip(PADDING) for cell in row or ["?"]])
            numbers.append(next_line - len(lines) + at)
            at += 1 if row is None else taken
        columns = [
            pl.Series([(row[p] or None) if p < len(row) else None for row in rows], dtype=pl.String)
            for p in places
        ]
        widths = np.array([len(row) * any(row) for row in rows], np.int64)
        return _Cells(columns, np.array(numbers, np.int64), widths, broken), lines[at:]

    def _next_row(self, lines: list[str], at: int) -> tuple[list[str] | None, int]:
        """The row that starts at a line, or None, and how many lines were looked at."""
        if '"' not in lines[at] or len(lines[at]) > MAX_RECORD_BYTES:
            return lines[at].split(self.separator, self._width + 1), 1
        following = (lines[n] + "\n" for n in range(at, min(at + _LINES_IN_A_CELL, len(lines))))
        reader = csv.reader(
            following, delimiter=self.separator, strict=True, skipinitialspace=self.separator != " "
        )
        try:
            row = next(reader)
        except csv.Error:
            return None, reader.line_num
        spanned = lines[at : at + reader.line_num]
        # Two stray quotes can make one row of many, each of which is whole by itself.
        if len(spanned) > 1 and all(n.count(self.separator) >= self._named - 1 for n in spanned):
            return None, 0
        return row, reader.line_num

    def _rows(
        self, cells: _Cells, places: list[int], columns: list[str], block: Block | None, rough: bool
    ) -> Rows:
        found = dict(zip(places, cells.columns, strict=True))
        if rough:
            return Rows({column: found[self._places[column]] for column in columns}, cells.lines)
        keep, broken = (cells.widths > 0) & ~self._headers_again(cells, places), cells.broken
        for row in np.flatnonzero(keep & (cells.widths > self._width)).tolist():
            broken.setdefault(row, f"the row has more than {self._width} cells (check its quotes)")
        keep[list(broken)] = False
        short = np.flatnonzero(keep & (cells.widths < self._named))
        if block and block.unfinished and short.tolist() == [len(keep) - 1]:
            broken[int(short[0])] = "the row is cut off by the end of the file"
            keep[-1] = False
        elif len(short):
            self._text.warn(
                f"{self.name} has rows with fewer cells than its {self._named} columns. "
                "The last columns are read as empty there."
            )
        if not keep.all():
            mask = pl.Series(keep)
            found = {place: column.filter(mask) for place, column in found.items()}
        rows = Rows({column: found[self._places[column]] for column in columns}, cells.lines[keep])
        rows.broken = [(int(cells.lines[row]), problem) for row, problem in broken.items()]
        if not block or block.is_garbled():
            for name, column in rows.columns.items():
                garbled = column.str.contains(UNDECODABLE, literal=True).arg_true().to_list()
                rows.problems[name] = dict.fromkeys(garbled, "is garbled (set encoding)")
        return rows

    def _headers_again(self, cells: _Cells, places: list[int]) -> Array:
        """Files that were joined end to end repeat their header."""
        same = np.ones(len(cells.lines), np.bool_)
        for place, column in zip(places, cells.columns, strict=True):
            if same.any():
                name = self.header[place] if place < len(self.header) else ""
                same &= (column == name).fill_null(False).to_numpy()
        return same


def split_head(head: bytes, separator: str) -> tuple[list[list[str]], list[int]]:
    """The first rows that are not blank, and the line that each ends on."""
    lines = head.decode().split("\n", _HEAD_LINES)[:-1]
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


def _best_split(head: bytes, layout: Layout, name: str) -> tuple[str, list[list[str]], list[int]]:
    source = layout.source
    present = [mark for mark in SEPARATORS if mark.encode() in head] or [","]
    splits = {mark: split_head(head, mark) for mark in source.separator or present}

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
