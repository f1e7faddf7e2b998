import json
import re
import tomllib

import pytest

from bidloop.bidder import openrtb
from bidloop.config import parse_config
from bidloop_contract.config.source_tables import Conversions, Impressions
from bidloop_contract.errors import InputError
from bidloop_contract.events.feature_text import spelled
from bidloop_contract.events.kinds import Kind
from bidloop_contract.openrtb import requests
from streams.decoding.codec import Decoder
from tests.support.examples import EXAMPLES
from tests.support.logs import filled, micros, read, sources_of

OPENRTB = '[impressions]\nfiles = "i"\npreset = "openrtb"\n[clicks]\nfiles = "c"\n'
T = "2024-03-20T10:00:00Z"
CLICK = {"c": f"id,time\nk1,{T}"}
BROKEN = {"brandscreen-pc-multi", "rubiconproject-app-android-2"}
REQUEST = {
    "id": "r",
    "imp": [
        {"id": "1", "banner": {"format": [{"w": 320, "h": 50}]}},
        {"id": "2", "video": {"w": 640, "h": 360, "plcmt": 1}, "rwdd": 1, "bidfloor": 4.5},
    ],
    "dooh": {"id": "screen-9", "publisher": {"id": 5}},
    "device": {"os": "iOS", "langb": "de-CH", "geo": {"country": "CHE"}},
    "user": {"id": "u"},
    "at": 1,
}


def test_the_public_requests_become_features_or_are_refused(public_data):
    offers = {}
    for path in (public_data / "openrtb").glob("*.json"):
        if path.stem in BROKEN:
            with pytest.raises(
                InputError, match=r"bid request: the record is not valid JSON.*byte"
            ):
                openrtb.read_request(path.read_bytes())
        else:
            (offers[path.stem],) = openrtb.read_request(path.read_bytes())
    assert len(offers) == 6
    assert all({"size", "publisher", "property"} <= o.features.keys() for o in offers.values())
    mobile = offers["brandscreen-mobile"].features
    assert [mobile[name] for name in ("size", "os", "country", "floor")] == [
        "728x90",
        "ios",
        "usa",
        0.5,
    ]
    assert len(mobile["categories"]) == 3


def test_the_public_requests_as_log_files(tmp_path, public_data):
    config = '[impressions]\npreset = "openrtb"\nclicked = "test"\nfiles = "i"'
    for path in (public_data / "openrtb").glob("*.json"):
        files = {"i": path.read_text().replace("{", '{"test": 0,', 1)}
        if path.stem in BROKEN:
            with pytest.raises(InputError, match=r"i, line \d+: it is not valid JSON"):
                read(tmp_path, config, files)
        else:
            (event,) = read(tmp_path, config, files).events()["impression"]
            (offer,) = openrtb.read_request(path.read_bytes())
            features = {k.removeprefix("features."): v for k, v in event.items() if "." in k}
            texts = {k: spelled(v) for k, v in offer.features.items() if isinstance(v, str)}
            assert features == offer.features | texts | {
                "floor": pytest.approx(offer.features["floor"])
            }


def test_each_imp_of_a_request_is_an_opportunity():
    banner, video = openrtb.read_request(REQUEST)
    assert (banner.id, banner.user, banner.features["size"]) == ("r:1", "u", "320x50")
    assert video.features == {
        "channel": "dooh",
        "property": "screen-9",
        "publisher": "5",
        "auction_type": "1",
        "media": "video",
        "size": "640x360",
        "video_placement": "1",
        "floor": 4.5,
        "rewarded": "1",
        "interstitial": "0",
        "os": "ios",
        "language": "de-ch",
        "country": "che",
    }


def test_billed_requests_read_the_same_from_a_file_and_from_a_topic(tmp_path):
    billed = {"time": T, "received": T, "impid": "2", "campaign": "c"}
    records = [
        REQUEST | billed | {"price": "2.50"},
        {"request": REQUEST} | billed | {"impid": 1, "price": "${AUCTION_PRICE}"},
        REQUEST | billed | {"price": "AUDIT"},
        REQUEST | {"time": T},
    ]
    lines = [json.dumps(record).encode() for record in records]
    found = read(tmp_path, OPENRTB, CLICK | {"i": b"\n".join(lines)})
    assert found.column("impression", "id") == ["r:2", "r:1"]
    assert found.column("impression", "price") == [0.0025, None]
    assert found.problems() == [
        (4, 'the request has several "imp", and no "impid" says which was billed')
    ]
    decoder = Decoder(sources_of(OPENRTB), Kind.IMPRESSION)
    frame, rejections = decoder.decode(lines, range(4), [micros(T)] * 4, "topic")
    assert (filled(frame), len(rejections)) == (found.events()["impression"], 1)


def test_an_appsflyer_export(tmp_path):
    config = """[clicks]\nfiles = "c"\n[conversions]\nfiles = "o"\npreset = "appsflyer"
        id = "Sub Param 1"\ntimezone = "America/New_York" """
    export = """\ufeffEvent Time,Event Name,Event Value,Event Revenue,Event Revenue USD,Sub Param 1,Is Primary Attribution,Blocked Reason
        2024-03-20 06:01:00,install,null,,,k1,,
        2024-03-20 06:02:00,af_purchase,"{""af_revenue"":""900""}",900,6.05,k1,true,
        2024-03-20 06:02:00,af_purchase,"{""af_revenue"":""900""}",900,6.05,k1,false,
        2024-03-20 06:03:00,install,null,,,k2,,bots
        2024-03-20 06:04:00,install,null,,,,,
    """  # noqa: E501
    found = read(tmp_path, config, CLICK | {"o": export})
    assert found.column("conversion", "time") == [micros(T) + 60e6, micros(T) + 120e6]
    assert found.column("conversion", "event") == ["install", "af_purchase"]
    assert found.column("conversion", "value") == [None, 6.05]
    assert found.problems() == [(6, 'column "Sub Param 1" holds no id')]
    assert found.warnings == ["only and skip leave out 2 rows of o."]


def test_an_adjust_export(tmp_path):
    config = '[clicks]\nfiles = "c"\n[conversions]\nfiles = "o"\npreset = "adjust"\n'
    export = """{activity_kind},{created_at},{click_id},{revenue},{revenue_float},{currency},{environment}
        install,1710928860,k1,,,,production
        session,1710928870,k1,,,,production
        rejected_install,1710928875,k2,,,,production
        event,1710928880,k1,250,2.5,EUR,production
        event,1710928890,k1,250,2.5,EUR,sandbox
    """  # noqa: E501
    found = read(tmp_path, config + "[currencies]\nEUR = 2", CLICK | {"o": export})
    assert found.column("conversion", "time") == [micros(T) + 60e6, micros(T) + 80e6]
    assert found.column("conversion", "value") == [None, 5]
    assert found.column("conversion", "event") == ["install", "event"]


@pytest.mark.parametrize(
    ("preset", "record", "event"),
    [
        ("adjust", {"activity_kind": "Install", "event_name": ""}, "install"),
        ("adjust", {"activity_kind": "reattribution"}, "reattribution"),
        ("adjust", {"activity_kind": "event", "event_name": "Buy"}, "Buy"),
        ("appsflyer", {}, "install"),
        ("appsflyer", {"event_name": "null"}, "install"),
        ("appsflyer", {"event_name": "af_purchase"}, "af_purchase"),
    ],
)
def test_a_vendors_install_is_named_so(preset, record, event):
    sources = sources_of(f'[clicks]\n[conversions]\npreset = "{preset}"\nid = "k"\ntime = "t"')
    value = json.dumps({"k": "k1", "t": T} | record).encode()
    frame, _ = Decoder(sources, Kind.CONVERSION).decode([value], [0], [micros(T)], "topic")
    assert frame["event"].to_list() == [event]


def test_the_manuals_configs_are_valid_and_it_names_every_setting_and_feature(tmp_path):
    manual = (EXAMPLES.parent / "docs" / "inputs.md").read_text()
    configs = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert len(configs) == 10
    for config in configs:
        parse_config(tomllib.loads(config), folder=tmp_path)
    names = {*Impressions.model_fields, *Conversions.model_fields, *requests.CATEGORICAL}
    assert {name for name in names if not re.search(rf"[`\n]{name}[` ]", manual)} == set()
