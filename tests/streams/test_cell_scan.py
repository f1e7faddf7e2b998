import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streams.logs.cell_scan import PADDING, find_lines, split

PIECES = [
    "a",
    "é",
    "0123456789",
    "x" * 31,
    ",",
    ",",
    ",",
    '"',
    '""',
    " ",
    "\t",
    "\xa0",
    "\x01",
    "-",
]
CELLS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
QUOTED = CELLS.map(lambda cell: '"{}"'.format(cell.replace('"', '""')))
LINES = st.lists(st.lists(CELLS | QUOTED, max_size=4).map(",".join), min_size=1, max_size=5)


@pytest.mark.slow
@settings(max_examples=400)
@given(LINES, st.sampled_from([[0], [1, 3], [0, 1, 2]]), st.booleans())
def test_it_agrees_with_the_csv_module(lines, places, rough):
    data = "".join(line + "\n" for line in lines).encode()
    found_lines = find_lines(data)
    assert found_lines.plain == data.isascii()
    assert found_lines.ends.tolist() == [at for at, byte in enumerate(data) if byte == 10]
    found = split(data, found_lines, ",", places, rough)
    try:
        rows = [next(csv.reader([line], strict=True, skipinitialspace=True)) for line in lines]
    except csv.Error:
        assert found is None
        return
    rows = [[cell.strip(PADDING) or None for cell in row] for row in rows]
    for place, column in zip(places, found.columns, strict=True):
        assert column.to_list() == [row[place] if place < len(row) else None for row in rows]
    if not rough and "\xa0".encode() not in data:
        assert found.widths.tolist() == [len(row) * any(row) for row in rows]
