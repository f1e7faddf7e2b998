from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidloop_contract.events.scalars import is_never
from bidloop_contract.events.time_styles import TimeStyle, check_time_format, parse_time
from streams.decoding.times import NO_TIME, read_times
from tests.support.logs import micros, read

BERLIN = TimeStyle(zone="Europe/Berlin")


def column(texts, style):
    return read_times(pl.Series(texts, dtype=pl.String), style)


@pytest.mark.parametrize(
    ("text", "pattern", "expected"),
    [
        ("2013-06-06T12:44:17.888Z", None, "2013-06-06T12:44:17.888"),
        ("2013-06-06 20:44:17,123456789+0800", None, "2013-06-06T12:44:17.123456"),
        ("2013-06-06 09:44:17-03", None, "2013-06-06T12:44:17"),
        ("2013-06-06 12:44:17.8 UTC", None, "2013-06-06T12:44:17.800"),
        ("20130606T124417Z", None, "2013-06-06T12:44:17"),
        ("06/Jun/2013:12:44:17 +0000", None, "2013-06-06T12:44:17"),
        ("Jun 6, 2013, 12:04 AM", None, "2013-06-06T00:04"),
        ("2016-12-31T23:59:60Z", None, "2017-01-01T00:00"),
        ("1370522657.888", None, "2013-06-06T12:44:17.888"),
        ("1.370522657888e12", None, "2013-06-06T12:44:17.888"),
        ("20130606124417888", None, "2013-06-06T12:44:17.888"),
        ("20130606124417888", "%Y%m%d%H%M%S%3f", "2013-06-06T12:44:17.888"),
        ("14102109", "%y%m%d%H", "2014-10-21T09:00"),
        ("03/04/2026", "%d/%m/%Y", "2026-04-03T00:00"),
        ("3/4/2026 1:05", "%m/%d/%Y %H:%M", "2026-03-04T01:05"),
        ("90", "seconds", "1970-01-01T00:01:30"),
        ("90", "milliseconds", "1970-01-01T00:00:00.090"),
        ("41431.5", "excel", "2013-06-06T12:00"),
    ],
)
def test_a_spelling(text, pattern, expected):
    style = TimeStyle(pattern and check_time_format(pattern))
    assert parse_time(text, style) == micros(f"{expected}Z")
    assert column([text] * 20, style).micros.tolist() == [micros(f"{expected}Z")] * 20


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("03/04/2026", None),
        ("2024-03-20 10:00:00 CST", None),
        ("2024-03-20 24:00:00", None),
        ("12345", None),
        ("1410219", "%y%m%d%H"),
        ("1969-12-31T00:00:00Z", None),
        ("9" * 30, "seconds"),
    ],
)
def test_what_is_no_certain_time_is_refused(text, pattern):
    assert len(column([text] * 20, TimeStyle(pattern)).problems) == 20


@pytest.mark.parametrize(
    ("cell", "expected"), [("14102109", "2014-10-21T09:00Z"), ("2014102109", "2014-10-21T09:00Z")]
)
def test_hours_in_digits_are_recognised_in_a_file(tmp_path, cell, expected):
    config = '[impressions]\nfiles = "i"\ntime = "hour"\nclicked = "click"'
    found = read(tmp_path, config, {"i": f"click,hour\n1,{cell}"})
    assert found.column("impression", "time") == [micros(expected)]


def test_a_named_zone_across_both_changes_of_the_clocks():
    walls = ["03-31 01:59", "03-31 02:30", "03-31 03:00", "10-27 02:30", "10-27 03:00"]
    texts = [f"2024-{wall}:00" for wall in walls]
    times = column(texts, BERLIN)
    instants = ["03-31T00:59", "03-31T01:00", "10-27T00:30", "10-27T02:00"]
    assert times.micros[[0, 2, 3, 4]].tolist() == [micros(f"2024-{t}Z") for t in instants]
    assert "daylight saving skips" in times.problems[1]
    assert times.in_repeated_hour == 1
    later = TimeStyle(zone="Europe/Berlin", repeated_hour="later")
    assert column(texts, later).micros[3] == micros("2024-10-27T01:30Z")


def test_the_repeated_hour_names_its_setting(tmp_path):
    config = '[impressions]\nfiles = "i"\nclicked = "click"\ntimezone = "Europe/Berlin"'
    assert (
        "repeated_hour"
        in read(tmp_path, config, {"i": "click,time\n1,2024-10-27 02:30:00"}).warnings[0]
    )


SPELLINGS = ["%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d %H:%M:%S", "%Y-%m-%d %H:%M:%S%z", "%d/%m/%y %H:%M"]
SPELLINGS += ["%d.%m.%Y %I:%M:%S %p", "%Y%m%d%H%M%S", "%y%m%d%H", "%s", "%s.%f", "%s%f", "%s%f123"]
SPELLINGS += [
    "%Y-%m-%d",
    "%Y%m%d",
    "%Y%m%d%H%M%S%f",
    "%-m/%-d/%Y %-H:%M",
    "%Y-%m-%d %H:%M:%S,%f123",
]
STYLES = st.builds(
    TimeStyle,
    format=st.sampled_from([None, None, None, "seconds", "nanoseconds", "excel", *SPELLINGS[:7]]),
    zone=st.sampled_from([None, "Europe/Berlin", "Australia/Lord_Howe", "-03:30"]),
    day_first=st.sampled_from([None, True, False]),
)


@settings(max_examples=120)
@given(STYLES, st.sampled_from(SPELLINGS), st.randoms(use_true_random=True))
def test_columns_agree_with_single_values_however_damaged(style, spelling, draw):
    spelling = style.format if "%" in (style.format or "") else spelling
    start = draw.choice([1711843200, 1729987200, 1712415600, 951696000, 3_000_000_000])
    texts = []
    for _ in range(40):
        moment = datetime.fromtimestamp(start + draw.uniform(-9000, 9000), UTC)
        written = spelling.replace("%s", str(int(moment.timestamp())))
        text = list(moment.astimezone(ZoneInfo("Europe/Berlin")).strftime(written))
        for _ in range(draw.choice([0, 0, 1, 2])):
            text[draw.randrange(len(text))] = draw.choice([*"0123456789 -:.eé٣", "", "99"])
        texts.append("".join(text))
    times = column(texts, style)
    for row, text in enumerate(texts):
        try:
            expected = parse_time(text, style)
        except ValueError:
            expected = NO_TIME
        assert times.micros[row] == expected, text
        assert (row in times.problems) == (expected == NO_TIME and not is_never(text)), text
