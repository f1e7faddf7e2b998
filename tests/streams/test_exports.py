"""What ordinary exports hold, and what it means."""

import io
import json
import uuid
from datetime import timedelta

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidloop.bidder import Request, openrtb
from bidloop_contract.config.inputs import InputConfig
from bidloop_contract.durations import SECOND
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from streams.decoding.codec import Decoder
from streams.files import open_logs
from tests.support.logs import filled, micros, read, sources_of, write_files

T = "2024-03-20 10:00:00+00:00"
CLICKS = {"c": f"id,time\na,{T}"}
ORDERS = '[clicks]\nfiles = "c"\n[conversions]\nfiles = "o"\n'
SHOWN = '[impressions]\nfiles = "i"\nclicked = "click"\nfeatures = ["site"]\n'


def parquet(**columns):
    data = io.BytesIO()
    pq.write_table(pa.table(columns), data, store_schema=False)
    return data.getvalue()


def test_a_placeholder_is_no_id_order_or_user(tmp_path):
    none = [
        "(not set)",
        "(none)",
        "<NA>",
        "unknown",
        "-",
        "-1",
        "[CLICK_ID]",
        "__CID__",
        "%%ID%%",
        "%7Bclickid%7D",
    ]
    real = ["0", "not", "unknown1", "{0f3a}", "12e45", "nan1"]
    lines = [f"a,{T},{word},{word}" for word in none + real] + [f"{word},{T},," for word in none]
    found = read(tmp_path, ORDERS, CLICKS | {"o": "\n".join(["id,time,event_id,user", *lines])})
    for field in ("event_id", "user"):
        assert found.column("conversion", field) == [None] * len(none) + real
    assert [problem for _, problem in found.problems()] == ['column "id" holds no id'] * len(none)
    assert [Request("a", {}, user=word).user for word in none + real] == [None] * len(none) + real


def test_a_conversion_with_neither_an_id_nor_a_user_says_so(tmp_path):
    write_files(tmp_path, CLICKS | {"o": f"time,user,campaign\n{T},null,c"})
    tables = {"clicks": {"files": "c"}, "conversions": {"files": "o", "id": ""}}
    config = InputConfig.model_validate(tables, context={"folder": tmp_path})
    with pytest.raises(InputError, match='column "user" holds no user'):
        list(open_logs(config, tmp_path))


@pytest.mark.parametrize(
    "rounded",
    [
        pa.array([120210000000000123.0]),
        pa.array([20_000_001.0], pa.float32()),
        ["1.2021000000000013E17"],
        ["120210000000000128.0"],
        ["1,2021E+17"],
    ],
)
def test_what_went_through_a_float_is_caught(tmp_path, rounded):
    plain = {"id": ["a"], "time": [T], "click": [1], "site": ["s"], "campaign": ["c"]}
    for column in ("id", "campaign"):
        with pytest.raises(InputError, match=f'column "{column}" is an id that .* has rounded'):
            read(tmp_path, SHOWN, {"i": parquet(**plain | {column: rounded})})
    warnings = read(tmp_path, SHOWN, {"i": parquet(**plain | {"site": rounded})}).warnings
    assert any('"site"' in warning and "rounded" in warning for warning in warnings)


def test_two_versions_that_count_as_one_number_are_warned_of_but_campaigns_stay_apart(tmp_path):
    found = read(tmp_path, SHOWN, {"i": "click,site,campaign\n1,3.10,3.10\n0,3.1,3.1"})
    assert found.column("impression", "campaign") == ["3.10", "3.1"]
    assert found.warnings == [
        '[impressions] column "site" has "3.10" and "3.1", which count as one number.'
    ]


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16)])
def test_a_parquet_uuid_is_its_text(tmp_path, kind):
    ids = [uuid.UUID(int=n * 7**40) for n in (1, 2)] + [uuid.UUID(bytes=b"sixteen letters!")]
    column = pa.array([own.bytes for own in ids], kind)
    files = CLICKS | {"o": parquet(id=column, time=[T] * 3)}
    assert read(tmp_path, ORDERS, files).column("conversion", "id") == list(map(str, ids))


@pytest.mark.parametrize(
    "second",
    ["time,id,value", "ID,Time,Order,Value", "id,time", "id,time,event", "click,ts,tax", "id;time"],
)
def test_joined_files_with_differing_headers_are_refused(tmp_path, second):
    text = f"id,time,value\na,{T},1\na,{T},2\n{second}\n"
    with pytest.raises(InputError, match="o, line 4: another header begins here"):
        read(tmp_path, ORDERS, CLICKS | {"o": text + f"a,{T},3\n"})


def test_joined_files_whose_headers_differ_only_in_case(tmp_path):
    found = read(
        tmp_path, ORDERS, CLICKS | {"o": f"id,time,value\na,{T},1\nID,Time,VALUE\na,{T},2"}
    )
    assert (found.column("conversion", "value"), found.problems()) == ([1, 2], [])


@pytest.mark.parametrize(("between", "indent"), [("", None), (" ", None), ("\n", 1), ("", 1)])
def test_json_objects_with_little_or_nothing_between_them(tmp_path, between, indent):
    rows = [{"id": "a", "time": T, "value": n, "event": "}{"} for n in range(3)]
    text = between.join(json.dumps(row, indent=indent) for row in rows)
    assert read(tmp_path, ORDERS, CLICKS | {"o": text}).column("conversion", "value") == [0, 1, 2]
    lines = "{}\n{}{}\n".format(*map(json.dumps, rows))
    assert read(tmp_path, ORDERS, {"o": lines}).column("conversion", "value") == [0, 1, 2]


def test_sparks_escapes_and_backslashes_that_are_none(tmp_path):
    cells = {
        r'"{\"a\":1,\"b\":\"x\"}"': '{"a":1,"b":"x"}',
        r'"5\" disk"': '5" disk',
        r'"a\",b"': 'a",b',
        r'"end\""': 'end"',
        '"x \\"y\\"\nz"': 'x "y"\nz',
        r'"C:\"': "C:\\",
        r'"say ""hi"""': 'say "hi"',
    }
    text = "site,click\n" + "".join(f"{cell},1\n" for cell in cells)
    assert read(tmp_path, SHOWN, {"i": text}).column("impression", "features.site") == [
        *cells.values()
    ]


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("Parameters:TimeZone=Europe/Berlin\nid,time\na,2024-03-20 11:00:00", "time"),
        ("Parameters:TimeZone=-0500,\nid,time\na,2024-03-20 05:00:00", "time"),
        ("Orders\nTime zone:,(GMT+08:00) Asia/Shanghai\nid,time\na,2024-03-20 18:00:00", "time"),
        ("id,Time (UTC+8)\na,2024-03-20 18:00:00", "Time (UTC+8)"),
        ("id,time\na,2024-03-20 03:00:00 America/Los_Angeles", "time"),
        ("id,time\na,2024-03-20T11:00:00+01:00[Europe/Berlin]", "time"),
    ],
)
def test_a_time_zone_that_a_file_states_is_used(tmp_path, text, time):
    found = read(tmp_path, f'{ORDERS}time = "{time}"', CLICKS | {"o": text})
    assert (found.column("conversion", "time"), found.warnings) == ([micros(T)], [])


def test_a_stated_zone_that_is_no_name_is_warned_of(tmp_path):
    found = read(tmp_path, ORDERS, CLICKS | {"o": f"Time zone: Pacific Time\nid,time\na,{T}"})
    assert '"Pacific Time"' in found.warnings[0]
    found = read(tmp_path, ORDERS, {"o": "id,time,timezone\na,2024-03-20 11:00:00,Europe/Berlin"})
    assert 'a column "timezone"' in found.warnings[0]


def test_a_delay_column(tmp_path):
    config = '[clicks]\nfiles = "c"\nconverted_after = "delay"\n'
    text = f"id,time,sale,delay\na,{T},1,90\nb,{T},0,-1\nc,{T},1,-1\nd,{T},0,\ne,{T},1,0"

    def delays(more="", content=text):
        found = read(tmp_path, config + more, {"c": content})
        times = found.frames["conversion"].select("id", (pl.col("time") - micros(T)) / SECOND)
        return dict(times.rows()), found.warnings

    assert delays() == ({"a": 90, "e": 0}, [])
    assert delays("delay_scale = 60")[0] == {"a": 5400, "e": 0}
    found, (warning,) = delays('converted = "sale"')
    assert found == {"a": 90, "c": 0, "e": 0} and "instant" in warning
    durations = io.BytesIO()
    pl.DataFrame({"id": "a", "time": T, "delay": timedelta(hours=1)}).write_parquet(durations)
    assert delays("", durations.getvalue())[0] == {"a": 3600}


def test_keys_of_a_parquet_map(tmp_path):
    maps = pa.array(
        [[("Site", "a"), ("x", "y")], None, [("x", "z")]], pa.map_(pa.string(), pa.string())
    )
    found = read(tmp_path, SHOWN, {"i": parquet(click=[1, 0, 0], features=maps)})
    assert found.column("impression", "features.site") == ["a", None, None]


def ga4_event(name, session, order=None, revenue=None):
    def parameter(key, value):
        slots = {"string_value": None, "int_value": None}
        slot = "int_value" if isinstance(value, int) else "string_value"
        return {"key": key, "value": slots | {slot: value}}

    parameters = {"page_title": "Home", "ga_session_id": session, "transaction_id": order}
    return {
        "event_timestamp": micros(T),
        "event_name": name,
        "user_pseudo_id": "17.250",
        "event_params": [parameter(*pair) for pair in parameters.items()],
        "geo": {"country": "Peru", "region": "(not set)"},
        "ecommerce": {"transaction_id": "(not set)", "purchase_revenue_in_usd": revenue},
    }


def test_ga4s_export_as_parquet_as_json_and_on_a_topic(tmp_path):
    config = '[clicks]\nfiles = "e"\npreset = "ga4"\n[conversions]\nfiles = "e"\npreset = "ga4"'
    rows = [
        ga4_event("session_start", 1),
        ga4_event("page_view", 1),
        ga4_event("purchase", 1, 77, 9.5),
    ]
    lines = [json.dumps(row) for row in rows]
    shared = {"id": "17.250:1", "user": "17.250", "time": micros(T), "received": micros(T)}
    features = {"features.event_params.page_title": "Home", "features.geo.country": "Peru"}
    expected = {
        "click": [shared | features | {"has_features": True}],
        "conversion": [shared | {"event": "purchase", "event_id": "77", "value": 9.5}],
    }
    for content in (parquet(**pa.Table.from_pylist(rows).to_pydict()), "\n".join(lines)):
        assert read(tmp_path, config, {"e": content}).events() == expected
    for kind, events in expected.items():
        decoder = Decoder(sources_of(config), Kind(kind))
        frame, _ = decoder.decode([line.encode() for line in lines], range(3), [micros(T)] * 3, "")
        assert filled(frame) == events


@pytest.mark.parametrize(
    ("preset", "record"),
    [
        (
            "appsflyer",
            {"Click ID": "a", "Event Time": T, "Event Name": "buy", "event_revenue_USD": 2},
        ),
        (
            "adjust",
            {
                "{click_id}": "a",
                "{created_at}": T,
                "{activity_kind}": "event",
                "{event_name}": "buy",
                "{revenue_float}": 2,
            },
        ),
    ],
)
def test_a_vendors_names_read_alike_in_a_file_and_on_a_topic(tmp_path, preset, record):
    config = f'{ORDERS}preset = "{preset}"'
    text = "\n".join(",".join(map(str, row)) for row in (record, record.values()))
    (event,) = read(tmp_path, config, CLICKS | {"o": text}).events()["conversion"]
    assert (event["event"], event["value"]) == ("buy", 2)
    decoder = Decoder(sources_of(config), Kind.CONVERSION)
    for other in range(3):  # whatever keys the decoder has met before
        value = json.dumps(record | {f"other_{other}": [1]}).encode()
        assert filled(decoder.decode([value], [0], [micros(T)], "")[0]) == [event]


def test_an_exact_key_beats_a_similar_one_before_and_after_other_keys_were_met():
    decoder = Decoder(sources_of(ORDERS), Kind.CONVERSION)
    records = [{"Value": 1}, {"Value": 1, "value": 2}, {"value": 2, "other": {"value": 3}}]
    values = [json.dumps({"id": "a", "time": T} | record).encode() for record in records]
    for _ in range(2):
        assert decoder.decode(values, range(3), [micros(T)] * 3, "")[0]["value"].to_list() == [
            1,
            2,
            2,
        ]


def test_a_replacement_character_in_an_unused_column_leaves_a_file_utf8(tmp_path):
    found = read(tmp_path, SHOWN, {"i": "click,site,agent\n" + "1,Été,\ufffd\n" * 10})
    assert (set(found.column("impression", "features.site")), found.warnings) == ({"Été"}, [])


def test_null_objects_in_a_bid_request_are_absent():
    imp = {"id": "1", "video": {"w": 640, "h": 360}}
    plain = {"id": "r", "imp": [imp], "app": {"publisher": {"id": "p"}, "cat": ["IAB9"]}}
    nulls = plain | {"site": None, "imp": [imp | {"banner": None}]}
    assert openrtb.read_request(nulls) == openrtb.read_request(plain)
    assert openrtb.read_request(nulls)[0].features["channel"] == "app"
