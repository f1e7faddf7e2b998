"""What the collector makes of postbacks, short of sending them to Kafka."""

import asyncio
import tomllib
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from agents.joiner.encoding import encode
from bidloop.config import parse_config
from bidloop.http.answers import Refusal
from bidloop.http.collecting.intake import EventIntake
from bidloop.http.collecting.postbacks import Postbacks
from bidloop_contract.events.kinds import Kind
from streams.decoding.codec import Decoder
from tests.support.logs import filled, micros

T = micros("2024-03-20T10:00Z")
ADJUST = "activity_kind=event&created_at=1710928800&"
FLYER = "event_time=2024-03-20+10:00:00.000&"
EXPORTS = """preset = "appsflyer"\nid = "Sub Param 1"\ntimezone = "America/New_York"
    decimal = ","\nonly = { "Media Source" = "ours" }"""
CENTS = 'id = "sub"\nvalue = "revenue"\nvalue_scale = 0.01\nevent_id = "order"'


def config_of(table=""):
    return parse_config(tomllib.loads(f"[clicks]\n[conversions]\n{table}"), folder=Path())


def taken(route, config, *queries):
    """The frame that a joiner reads, after one request for each query."""
    records = [dict(parse_qsl(query, keep_blank_values=True)) for query in queries]
    values = [value for record in records for _, value in asyncio.run(route.take([record]))]
    decoder = Decoder(config, Kind.CONVERSION)
    frame, rejections = decoder.decode(values, range(len(values)), [2**61] * len(values), "")
    assert rejections == []
    return frame


@pytest.mark.parametrize(
    ("queries", "orders"),
    [
        (["id=a&value=5", "id=a&value=5.0&attempt=2", "id=a&value=5&time="], 1),
        (["id=a", "id=a", "id=b"], 2),
        (["id=a&value=5", "id=a&value=6", "id=a&value=5&event=renewal", "id=a&value=-5"], 4),
        (["id=a&value=5&event_id=1", "id=a&value=5&event_id=2", "id=a&value=5&event_id=1"], 2),
        (["id=a&value=5&time=1710928800", "id=a&value=5&time=1710928801"], 2),
    ],
)
def test_a_retry_is_the_same_order_even_to_another_collector(queries, orders):
    config = config_of()
    frames = [taken(EventIntake(config, Kind.CONVERSION), config, query) for query in queries]
    events = [
        encode(config.plan().joining, Kind.CONVERSION, frame, keep_ids=False) for frame in frames
    ]
    assert len({int(event.order[0]) for event in events}) == orders


@pytest.mark.parametrize(
    ("preset", "table", "query", "expected"),
    [
        (
            "adjust",
            f'preset = "adjust"\n{CENTS}',
            f"{ADJUST}sub=a&click_id=theirs&revenue=250&revenue_float=9&order=o1",
            {"value": 2.5, "event_id": "o1"},
        ),
        ("adjust", f'preset = "adjust"\n{CENTS}', f"{ADJUST}sub=a&revenue_float=9", {"value": 9}),
        ("adjust", CENTS, f"{ADJUST}sub=a&revenue=250", {"value": 2.5}),
        (
            "adjust",
            'value = "revenue"',
            f"{ADJUST}click_id=a&revenue=250&revenue_float=2.5",
            {"value": 2.5},
        ),
        (
            "adjust",
            'preset = "adjust"\nvalue_scale = 0.5\nuser = "idfa"\nevent = ""',
            f"{ADJUST}click_id=a&revenue_float=9&idfa=u&event_name=buy",
            {"value": 4.5, "user": "u", "event": None},
        ),
        ("appsflyer", EXPORTS, f"{FLYER}clickid=a&event_revenue_USD=1.500", {"value": 1.5}),
        ("appsflyer", EXPORTS, f"{FLYER}sub_param_1=a&media_source=ours", {"event": "install"}),
        ("appsflyer", EXPORTS, f"{FLYER}sub_param_1=a&media_source=theirs", None),
        (
            "appsflyer",
            'preset = "appsflyer"\ntime = "local"\ntimezone = "+02:00"',
            "clickid=a&local=2024-03-20+12:00:00",
            {},
        ),
    ],
)
def test_a_vendors_route_follows_the_table_where_it_fits(preset, table, query, expected):
    config = config_of(table)
    events = filled(taken(Postbacks(config, preset, pytest.fail), config, query))
    expected = [] if expected is None else [{"id": "a", "time": T} | expected]
    assert [{key: event.get(key) for key in expected[0]} for event in events] == expected


def test_a_postback_without_an_id_is_told_the_configs_column():
    config = config_of(f'preset = "adjust"\n{CENTS}')
    with pytest.raises(Refusal, match='"sub" holds no id'):
        taken(Postbacks(config, "adjust", pytest.fail), config, ADJUST)


def test_a_currency_without_a_rate_costs_a_postback_only_its_value():
    config, notes = config_of("[currencies]\nEUR = 2"), []
    queries = [f"{ADJUST}click_id=a&revenue_float=9&currency={code}" for code in ("eur", "JPY")]
    frame = taken(Postbacks(config, "adjust", notes.append), config, *queries)
    assert frame["value"].to_list() == [18, None]
    assert len(notes) == 1 and "no rate for JPY" in notes[0]
