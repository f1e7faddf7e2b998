"""Rewrites the lines of a block that are no plain rows, so that polars can read all of it.

polars tells neither a row's line nor its width, and a stray quote makes it join rows.
"""

import csv
import io
import re
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from bidloop_contract.arrays import Int64s
from bidloop_contract.limits import MAX_RECORD_BYTES, TOO_LONG
from streams.files.text import Block

_LINES_IN_A_CELL = 100
_BAD_QUOTE = "the row has a quote that is not closed properly"


@dataclass(frozen=True)
class Shape:
    separator: str
    width: int
    """The most cells that a row may have."""
    named: int
    """The fewest that it should have."""


@dataclass
class Mended:
    data: bytes
    """Rows of the full width, quoted as RFC 4180 has it."""
    lines: Int64s
    """The line on which each row starts."""
    short: list[int] = field(default_factory=list)
    """The lines of the rows that were filled up with empty cells."""
    broken: list[tuple[int, str]] = field(default_factory=list)
    """The line and the problem of each row that was left out."""
    wide: list[tuple[int, list[str]]] = field(default_factory=list)
    """The line and the cells of those that were too wide."""
    rest: Block | None = None
    """The lines of a last row that the next block may finish."""


def mend(block: Block, shape: Shape, more: bool) -> Mended:
    """`more` says that another block may follow."""
    mended = Mended(block.data, block.numbers())
    text = pl.Series([block.data.decode()]).str.split("\n")[0][:-1]
    if not (irregular := _irregular(text, shape)):
        return mended
    lines = text.to_list()
    rows: list[str | None] = list(lines)
    end = 0
    for at in irregular:
        if at < end:
            continue
        cells, taken = _row_at(lines, at, shape)
        if cells is None and any('\\"' in line for line in lines[at : at + taken]):
            # Spark's escapes, in a cell of several lines.
            doubled = _row_at(list(map(_doubled, lines[at : at + _LINES_IN_A_CELL])), 0, shape)
            cells, taken = doubled if doubled[0] else (cells, taken)
        if cells is None and more and at + taken == len(lines) and taken < _LINES_IN_A_CELL:
            mended.rest = block.part(at, len(lines))
            del rows[at:]
            break
        if cells is None and shape.separator == "\t":  # where quotes are often plain text
            cells, taken = lines[at].split("\t"), 1
        end = at + (taken if cells else 1)
        rows[at:end] = [None] * (end - at)
        rows[at] = _judged(cells, lines[at:end], block.first_line + at, shape, mended)
    mended.lines = mended.lines[np.flatnonzero([row is not None for row in rows])]
    mended.data = "".join(f"{row}\n" for row in rows if row is not None).encode()
    return mended


def unescaped(line: str, separator: str, width: int | None = None) -> str | None:
    r"""The line with doubled quotes, if it only makes a row when \" is a quote, as Spark has it.

    >>> unescaped(r'1,"a \"b\" c"', ","), unescaped(r'1,"C:\"', ",")
    ('1,"a ""b"" c"', None)
    """
    if '\\"' not in line:
        return None

    def is_row(text: str) -> bool:
        try:
            cells = next(csv.reader([text], delimiter=separator, strict=True))
        except csv.Error:
            return False
        return width in (None, len(cells))

    return _doubled(line) if not is_row(line) and is_row(_doubled(line)) else None


def _doubled(line: str) -> str:
    return re.sub(r'\\(["\\])', lambda found: '""' if found[1] == '"' else "\\", line)


def _irregular(text: pl.Series, shape: Shape) -> list[int]:
    separator = rf"\x{ord(shape.separator):02x}"
    cell = f'(?:"(?:[^"]|"")*"|[^"{separator}]*)'
    regular = text.str.contains(f"^{cell}(?:{separator}{cell}){{{shape.width - 1}}}$")
    return (~regular | (text.str.len_bytes() > MAX_RECORD_BYTES)).arg_true().to_list()


def _row_at(lines: list[str], at: int, shape: Shape) -> tuple[list[str] | None, int]:
    """The row that starts at a line, or None, and how many lines were looked at."""
    separator = shape.separator
    if '"' not in lines[at] or len(lines[at]) > MAX_RECORD_BYTES:
        return lines[at].split(separator), 1
    first = unescaped(lines[at], separator, shape.width) or lines[at]
    following = (line + "\n" for line in (first, *lines[at + 1 : at + _LINES_IN_A_CELL]))
    reader = csv.reader(
        following, delimiter=separator, strict=True, skipinitialspace=separator != " "
    )
    try:
        cells = next(reader)
    except csv.Error:
        return None, reader.line_num
    spanned = lines[at : at + reader.line_num]
    # Two stray quotes can make one row of many, each of which is whole by itself.
    if len(spanned) > 1 and all(line.count(separator) >= shape.named - 1 for line in spanned):
        return None, 0
    return cells, reader.line_num


def _judged(
    cells: list[str] | None, text: list[str], line: int, shape: Shape, mended: Mended
) -> str | None:
    """The row as it should have been written. What is wrong with it goes into `mended`."""
    if len("".join(text).encode()) > MAX_RECORD_BYTES:
        mended.broken.append((line, TOO_LONG))
    elif cells is None:
        mended.broken.append((line, _BAD_QUOTE))
    elif not any(map(str.strip, cells)):
        return None
    elif len(cells) > shape.width:
        problem = f"the row has more than {shape.width} cells (check its quotes)"
        mended.broken.append((line, problem))
        mended.wide.append((line, cells))
    else:
        if len(cells) < shape.named:
            mended.short.append(line)
        return _written(cells + [""] * (shape.width - len(cells)), shape.separator)
    return None


def _written(cells: list[str], separator: str) -> str:
    row = io.StringIO()
    csv.writer(row, delimiter=separator, lineterminator="\n").writerow(cells)
    return row.getvalue()[:-1]
