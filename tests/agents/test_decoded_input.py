"""What the readers hand to the joiner arrives there as it was meant."""

import json
from functools import partial

import polars as pl
import pytest

from agents.joiner.encoding import encode
from agents.plan import Plan
from agents.settings.features import FeatureSettings
from bidloop_contract.events.kinds import Kind
from bidloop_contract.events.schemas import Conversion, Impression
from streams.decoding import codec
from streams.decoding.packing import packed
from streams.examples import RowType
from tests.support.logs import micros, read, sources_of
from tests.support.timeline import NAMES, at, click, impression, join

T = "2024-03-20T10:00:00Z"
TABLES = '[clicks]\nfeatures = ["site"]\n[conversions]\n'
ORDERS = [
    {"id": "a", "time": T, "value": 1000, "currency": code} for code in (" jpy", "EUR", "null")
]


def decoded(values, config=TABLES, kind=Kind.CONVERSION):
    decoder = codec.Decoder(sources_of(config), kind)
    frame, rejections = decoder.decode(values, range(len(values)), [micros(T)] * len(values), "")
    assert rejections == []
    return frame


@pytest.mark.parametrize(
    ("kind", "schema"), [(Kind.CONVERSION, Conversion), (Kind.IMPRESSION, Impression)]
)
def test_an_amount_keeps_its_currency_however_it_travels(kind, schema):
    read = partial(
        decoded, config=TABLES.replace("[clicks]", "[impressions]") + "[clicks]", kind=kind
    )
    events = [order | {"price": 2} for order in ORDERS]
    frame = read([json.dumps(event).encode() for event in events])
    collected = read(codec.encode(frame, kind, NAMES))
    produced = read([schema.read(event, NAMES).to_json() for event in events])
    for found in (frame, collected, produced, read(list(packed(frame)))):
        assert found["currency"].to_list() == ["JPY", "EUR", None]


def test_an_amount_is_converted_once():
    rates = TABLES + "[currencies]\nJPY = 0.01\nEUR = 2"
    frame = decoded([json.dumps(order).encode() for order in ORDERS], rates)
    again = decoded(codec.encode(frame, Kind.CONVERSION, NAMES), rates)
    assert frame["value"].to_list() == again["value"].to_list() == [10, 2000, 1000]
    assert "currency" not in again


@pytest.mark.parametrize(
    "config",
    [
        '[clicks]\nfiles = "c"\n[conversions]\nfiles = "o"',
        '[clicks]\nfiles = "c"\nconverted_at = "time"\nvalue = "value"',
    ],
)
def test_a_files_currency_is_kept_too(tmp_path, config):
    found = read(tmp_path, config, dict.fromkeys("co", f"id,time,value,currency\na,{T},5,eur"))
    assert found.column("conversion", "currency") == ["EUR"]
    assert "currency" not in found.frames["click"]


def test_the_joiner_adds_up_only_the_orders_in_one_currency():
    frame = decoded([json.dumps(ORDERS[n] | {"event_id": n}).encode() for n in range(2)])
    orders = [
        at(f"{minute}m", order | {"kind": Kind.CONVERSION})
        for minute, order in enumerate(frame.to_dicts(), 1)
    ]
    examples, counts = join(at("0s", impression("a")), at("9s", click("a")), *orders, until="9d")
    settled = examples[examples.row_type == RowType.BUCKET]
    assert (counts["conversion"]["used"], settled.first_value[-1], settled.revenue[-1]) == (
        2,
        1000,
        1000,
    )
    assert settled.currency[-1].tobytes() == b"JPY\0"


def test_packed_slots_in_place_of_an_exact_field_do_not_stop_the_joiner():
    plan = Plan.of(tuple(Kind), NAMES, features=FeatureSettings(exact=("site",)))
    bare = pl.DataFrame({"id": "a", "time": micros(T), "received": micros(T)})
    reduced = bare.with_columns(pl.lit(7, pl.UInt32).alias("slots.site"))
    frame = decoded(list(packed(reduced)), kind=Kind.CLICK)
    assert frame["slots.site"].to_list() == [7]
    found, missing = (encode(plan.joining, Kind.CLICK, f, keep_ids=False) for f in (frame, bare))
    assert found.features.tobytes() == missing.features.tobytes()
