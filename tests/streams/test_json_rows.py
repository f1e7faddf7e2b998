"""What a JSON record gives, alone and among others."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidloop_contract.events.json_values import paths_of
from bidloop_contract.events.kinds import Kind
from streams.decoding import json_rows
from streams.decoding.json_rows import JsonRows
from streams.decoding.layout import ColumnMapping
from tests.support.logs import sources_of

CONFIG = """
    [impressions]
    features = ["site", "geo.city", "imp.0.id", 'a "b"']
    numeric = ["floor"]
    multi_valued = ["tags"]
    [clicks]
"""
LAYOUT = ColumnMapping.of(sources_of(CONFIG), Kind.IMPRESSION)
PATHS = {column: paths_of(column, column in LAYOUT.features) for column in LAYOUT.wanted()}
READERS = {
    "dicts": JsonRows(PATHS, LAYOUT),  # msgspec has no struct for a key with a quote
    "structs": JsonRows({c: paths for c, paths in PATHS.items() if '"' not in c}, LAYOUT),
}


def outcomes(records, reader=READERS["structs"]):
    """For each record why it is refused, or else its cells and its problems in their order."""
    rows = reader.read(records, np.arange(len(records)))
    found = dict(rows.broken)
    for row, position in enumerate(rows.positions.tolist()):
        cells = {column: values.to_list()[row] for column, values in rows.columns.items()}
        problems = [(column, own[row]) for column, own in rows.problems.items() if row in own]
        found[position] = {c: cell for c, cell in cells.items() if cell is not None}, problems
    return [found[position] for position in range(len(records))]


def object_of(pairs):
    return b"{%b}" % b",".join(b'"%b":%b' % pair for pair in pairs)


SCALARS = st.sampled_from(
    b"null true false 0 -0 4 4.0 0.5 1e3 1e999 NaN 9007199254740993 9223372036854775808 "
    b'18446744073709551617 "" "4" "a,b" "2024-03-20" "2024-03-20T10:00:00Z" "\\u00e9" "\\ud800" '
    b'"\xc3\xa9" "\xff" "a\\nb"'.split(b" ")
)
NAMES = rb"id \u0069d time user site floor tags features geo city geo.city imp 0 other".split()
KEYS = st.sampled_from([*NAMES, rb"a \"b\""])
VALUES = st.recursive(
    SCALARS | st.sampled_from([31, 32, 5000]).map(lambda depth: b"[" * depth + b"]" * depth),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: b"[%b]" % b",\n".join(items))
        | st.lists(st.tuples(KEYS, inner), max_size=3).map(object_of)
    ),
    max_leaves=4,
)
OBJECTS = st.lists(st.tuples(KEYS, SCALARS | VALUES), max_size=5).map(object_of)
HALVES = st.sampled_from([b"", b"null", b'{"id":', b'"a"}', b'{"id":"\xc3', b'\xa9"}'])
RECORDS = OBJECTS | HALVES | st.lists(OBJECTS, min_size=2, max_size=2).map(b"\n".join)


@settings(deadline=None, max_examples=300)
@given(st.lists(RECORDS, max_size=8), st.sampled_from([3, 1024]), st.sampled_from(list(READERS)))
def test_a_record_gives_the_same_whatever_else_is_in_its_batch(records, at_once, name):
    alone = [outcomes([record], READERS[name])[0] for record in records]
    with patch.object(json_rows, "_RECORDS_AT_ONCE", at_once):
        assert outcomes(records, READERS[name]) == alone


@pytest.mark.parametrize(
    ("record", "cells"),
    [
        (b'{"id": 9007199254740993, "site": 4.0}', {"id": "9007199254740993", "site": "4"}),
        (b'{"id": 18446744073709551617}', {"id": "18446744073709551617"}),
        (b'{"site": "2024-03-20T10:00:00+01:00"}', {"site": "2024-03-20T10:00:00+01:00"}),
        (b'{"floor": 0.10, "tags": [1, null, 2.0]}', {"floor": "0.10", "tags": ["1", "2"]}),
        (b'{"id": "first",\n "id": "last"}', {"id": "last"}),
        (b'{"site": "outer", "features": {"site": "inner"}}', {"site": "inner"}),
        (
            b'{"geo": "plain", "geo.city": "x", "imp": [{"id": 1}]}',
            {"geo.city": "x", "imp.0.id": "1"},
        ),
        (b'{"id": "a", "unread": "cut \\ud83d", "large": 1e999}', {"id": "a"}),
    ],
)
def test_values_are_read_as_they_are_written(record, cells):
    for reader in READERS.values():
        assert outcomes([record], reader) == [(cells, [])]


def test_what_is_not_read_is_checked_too():
    deep = b'{"unread": %b}' % (b"[" * 32 + b"]" * 32)
    assert outcomes([b'{"unread": "\xff"}', deep, b"{}\n{}", b'{"unread": NaN}']) == [
        "the record is not UTF-8",
        "the record is nested more than 32 deep",
        "the record is not valid JSON: trailing characters (byte 4)",
        "the record is not valid JSON: invalid character (byte 11). Write null for NaN",
    ]
