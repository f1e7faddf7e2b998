import json
import math
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidloop_contract.events.feature_text import spelled
from bidloop_contract.events.json_values import decode_object
from bidloop_contract.events.kinds import Kind
from bidloop_contract.events.scalars import NO_ID
from bidloop_contract.events.schemas import SCHEMAS
from streams.decoding.cells import read_id
from streams.decoding.codec import Decoder, encode
from tests.support.logs import FUNNEL, filled, micros, read, sources_of, write_funnel

NOW = micros("2024-06-01T00:00Z")
T = "2024-03-20T10:00:00Z"
PLAIN = sources_of(FUNNEL)
MAPPED = sources_of("""
    [impressions]
    id = ["request.id", "imp.0.id"]
    time = "ts"
    time_format = "%d/%m/%Y %H:%M"
    timezone = "+02:00"
    campaign = "line item"
    price = "cpm"
    price_scale = 0.001
    decimal = ","
    missing = ["n/a"]
    features = ["site", "country"]
    numeric = ["floor"]
    multi_valued = ["tags"]
    feature_columns = { country = "device.geo.country" }
    skip = { test = 1 }
    [clicks]
    [conversions]
    value = "cents"
    value_scale = 0.01
    [currencies]
    EUR = 2
""")


def decode(records, sources=PLAIN, kind=Kind.IMPRESSION):
    values = [json.dumps(r).encode() if isinstance(r, dict) else r for r in records]
    offsets = [10 + 2 * n for n in range(len(values))]
    return Decoder(sources, kind).decode(values, offsets, [NOW] * len(values), "topic[0]")


def test_a_teams_own_json_and_events_by_their_own_names_share_a_topic():
    theirs = {
        "request": {"id": "r"},
        "imp": [{"id": 1}],
        "ts": "03/04/2024 12:00",
        "line item": 7,
        "cpm": 2.5,
        "site": "n/a",
        "floor": "1,5",
        "device": {"geo": {"country": "NAM"}},
        "user": {"id": "u"},
        "tags": [1, None, True, "é"],
    }
    ours = {"id": "b", "time": T, "price": 2.5, "features": {"site": "NA"}}
    frame, rejections = decode([ours, theirs, theirs | {"test": 1}, ours], MAPPED)
    own = {"id": "b", "time": micros(T), "received": NOW, "price": 2.5, "features.site": "NA"}
    mapped = {"id": "r:1", "time": micros("2024-04-03T10:00Z"), "received": NOW, "campaign": "7"}
    mapped |= {"price": 0.0025, "features.floor": 1.5, "features.country": "NAM"}
    assert filled(frame) == [own, mapped | {"features.tags": ["1", "true", "é"]}, own]
    assert (frame["position"].to_list(), rejections) == ([10, 12, 16], [])


@pytest.mark.parametrize("sources", [PLAIN, MAPPED], ids=["plain", "mapped"])
def test_encoded_events_decode_to_the_same_frame_under_any_mapping(tmp_path, sources):
    write_funnel(tmp_path)
    for kind, frame in read(tmp_path, FUNNEL).frames.items():
        if kind is Kind.IMPRESSION:
            floats = np.random.default_rng(0).integers(0, 0x7F000000, len(frame), np.int32)
            frame = frame.with_columns(pl.Series("features.floor", floats.view(np.float32)))
        again, rejections = decode(encode(frame, kind, sources.feature_names()), sources, kind)
        assert (filled(again), rejections) == (filled(frame), [])


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (None, "the record is empty"),
        (b"secret", "not valid JSON"),
        (b'["secret"]', "not a JSON object"),
        (b'{"id": "secret\xff"}', "not UTF-8"),
        (b'{"a":' * 33 + b"1" + b"}" * 33, "nested more than 32 deep"),
        (b'{"a":' + b"[" * 500_000, "nested more than 32 deep"),
        (b'{"id": "%b"}' % (b"x" * 2**20), "longer than 1 MiB"),
        ({"time": T, "user": "secret"}, '"id" holds no id'),
        ({"id": {"secret": 1}, "time": T}, '"id" is not a single value'),
        ({"id": "a", "time": "secret"}, '"time" is not a time'),
        ({"id": "a", "time": T, "features": "secret"}, '"features" is not a JSON object'),
        ({"id": "a", "time": T, "features": {"floor": "secret"}}, "is not a number"),
        ({"id": "a", "time": T, "features": {"floor": 1e39}}, '"floor" is not from'),
        ({"id": "a", "time": T, "features": {"site": "\ud800"}}, '"site" cannot be decoded'),
        ({"id": "a", "time": "2024-06-02T00:00:01Z"}, "in the future"),
        ({"id": "a", "time": T, "received": "2099-01-01T00:00:00Z"}, "in the future"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_record_is_explained_without_its_content(record, problem):
    good = {"id": "g", "time": "2024-06-02T00:00:00Z"}
    frame, (rejection,) = decode([good, record, good])
    assert frame["position"].to_list() == [10, 14]
    assert (rejection.source, rejection.position) == ("topic[0]", 12)
    assert rejection.reason == ("future" if "future" in problem else "invalid")
    assert problem in rejection.problem
    assert "secret" not in rejection.problem


def test_no_records():
    frame, rejections = decode([])
    assert (len(frame), frame.schema["received"], rejections) == (0, pl.Int64, [])


def test_keys_may_be_escaped_and_values_may_look_like_structure():
    record = b'{ "\\u0069d" : "a\\"}", "x": {"id": [{}, []]}, "time":1710928800 , "site":-0}'
    frame, _ = decode([record])
    assert (frame["id"][0], frame["time"][0], frame["features.site"][0]) == ('a"}', micros(T), "0")


WORDS = [
    "",
    "a",
    "4.0",
    "1.0E+19",
    "null",
    "NA",
    "{click_id}",
    "x" * 257,
    "1,5",
    "1,234",
    "yes",
    "-1",
]
SCALARS = (
    st.none()
    | st.booleans()
    | st.sampled_from([*WORDS, 0, 1, 0.5, 4.0, 1e19, 2**70, -3, 1e39, " 2 ", "a, b|c", "inf"])
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4)
)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.just({"a": [1]})
TIMES = st.sampled_from(
    [T, "2024-03-20 10:00:00.5+01:00", 1710928800, 1710928800.25, 1710928800123]
)
OPTIONAL = [
    "campaign",
    "user",
    "price",
    "dwell_ms",
    "observable",
    "incumbent_p_click",
    "event_id",
    "event",
    "value",
]
FEATURES = st.dictionaries(st.sampled_from(["site", "floor", "tags", "other"]), VALUES, max_size=2)
RECORDS = st.builds(
    lambda time, features, *changes: (
        {"id": "a", "time": time, "features": features} | dict(changes)
    ),
    TIMES,
    FEATURES,
    st.tuples(st.sampled_from(OPTIONAL), SCALARS),
    st.tuples(st.sampled_from([*OPTIONAL, "id", "time", "received", "features"]), VALUES | TIMES),
)


def by_schema(record, kind):
    """The frame row that the schema makes of a record, or None if it refuses it."""
    try:
        fields = dict(SCHEMAS[kind].read(record, PLAIN.feature_names()))
    except ValueError:
        return None
    fields["received"] = NOW if fields["received"] is None else fields["received"]
    for name, value in (fields.pop("features", None) or {}).items():
        fields[f"features.{name}"] = float(np.float32(value)) if name == "floor" else value
    for name, value in fields.items():  # the graph does this for a bidder
        if name in ("campaign", "features.site", "features.country") and value:
            fields[name] = spelled(value, name=name == "campaign")
        elif name == "features.tags":
            fields[name] = list(map(spelled, value))
    late = max(fields["time"], fields["received"]) > NOW + 86_400 * 10**6
    return None if late else {k: v for k, v in fields.items() if v not in (None, "")}


@settings(max_examples=60)
@given(
    st.lists(RECORDS, min_size=1, max_size=12),
    st.sampled_from(["impression", "conversion"]),
    st.booleans(),
)
def test_the_decoder_agrees_with_the_schemas(records, kind, marked):
    kind = Kind(kind)
    values = [
        json.dumps({"bidloop": 1} | r if marked else r, separators=",:").encode() for r in records
    ]
    frame, rejections = decode(values, kind=kind)
    expected = [by_schema(record, kind) for record in records]
    assert [r.position for r in rejections] == [10 + 2 * n for n, e in enumerate(expected) if not e]
    assert filled(frame) == [event for event in expected if event]


@pytest.mark.parametrize("seed", range(3))
def test_the_decoder_accepts_exactly_what_is_json(seed):
    draw = np.random.default_rng(seed)
    whole = b'{"id":"a","time":1710928800,"x":[1.5e+3,-0.2,{"k":[true,false,null]},'
    whole += b'"\\n\\u00e9",[],{}] }'
    pieces = [bytes([c]) for c in b'{}[],:"\\ \t0123-+.eEtrufn\0\x1f'] + [b"", b"", b"null"]
    records = []
    for _ in range(4000):
        chars = [bytes([c]) for c in whole]
        for at in draw.integers(27, len(chars), draw.integers(1, 3)):
            chars[at] = draw.choice([b"", chars[at]]) + pieces[draw.integers(len(pieces))]
        records.append(b"".join(chars))

    def is_json(record):
        try:
            return bool(json.loads(record, parse_constant=lambda _: math.sqrt(-1)))
        except ValueError:
            return False

    frame, _ = decode(records)
    valid = [10 + 2 * n for n, record in enumerate(records) if is_json(record)]
    assert 200 < len(valid) < 3000
    assert frame["position"].to_list() == valid


def test_brackets_within_text_are_no_nesting():
    assert decode_object(b'{"a": "%b\\""}' % (b"[" * 99)) == {"a": "[" * 99 + '"'}


@settings(deadline=None, max_examples=150)
@given(
    st.lists(
        st.sampled_from(b"a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xed\xef\xf0\xf4\xf5"),
        max_size=4,
    )
)
def test_a_record_is_taken_exactly_if_it_is_utf8(letters):
    text = b"x" * 29 + bytes(letters)
    records = [b'{"id":"a","time":1700000000,"campaign":"%b"}' % text] * 2
    frame, rejections = decode(records)
    if text.decode(errors="ignore").encode() == text:
        assert frame["campaign"].to_list() == [text.decode()] * 2
    else:
        assert [rejection.problem for rejection in rejections] == ["the record is not UTF-8"] * 2


def test_an_odd_id_is_noticed_among_plain_ones():
    for odd in ("null", " ", "{{click_1}}", "${id_2}", "00000000-0000-0000-0000-000000000000"):
        assert re.match(NO_ID, odd)
        assert read_id(pl.Series(["a17", odd])).values.to_list() == ["a17", None]
    assert read_id(pl.Series(["a17", "18.0"])).values.to_list() == ["a17", "18"]
    assert list(read_id(pl.Series(["a17", "1E+19"])).problems) == [1]
