"""A conversion that has only a date happened at the end of that day."""

import json
from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest

from bidloop_contract.events.kinds import FeatureNames, Kind
from bidloop_contract.events.schemas import Conversion
from streams.decoding.codec import Decoder
from tests.support.logs import micros, read, sources_of

TABLES = '[clicks]\nfiles = "c"\n[conversions]\nfiles = "o"\n'
CLICK = {"c": "id,time\na,2014-03-20 15:00:00"}
END = micros("2014-03-21T00:00Z") - 1
HOUR = 3600 * 10**6
SPELLINGS = [
    ("2014-03-20", ""),
    ("20.03.2014", ""),
    ("20 Mar 2014", ""),
    ("20140320", ""),
    ("20/03/2014", 'time_format = "%d/%m/%Y"'),
    ("20/03/2014", 'time_format = "%d/%m/%Y %H:%M"'),
    ("2014-03-20 00:00:00", 'time_format = "%Y-%m-%d 00:00:00"'),
    ("41718", 'time_format = "excel"'),
]


def orders(cells):
    return CLICK | {"o": "id,time\n" + "".join(f"a,{cell}\n" for cell in cells)}


def from_topic(cell, now, settings=""):
    record = json.dumps({"id": "a", "time": cell}).encode()
    decoder = Decoder(sources_of(TABLES + settings), Kind.CONVERSION)
    return decoder.decode([record], [0], [now], "")[0]["time"].to_list()


@pytest.mark.parametrize(("cell", "settings"), SPELLINGS)
@pytest.mark.parametrize("rows", [1, 20])
def test_each_spelling_in_a_file_and_on_a_topic(tmp_path, cell, settings, rows):
    settings += '\ntimezone = "Europe/Berlin"'
    found = read(tmp_path, TABLES + settings, orders([cell] * rows))
    assert found.column("conversion", "time") == [END - HOUR] * rows
    assert found.column("conversion", "received") == [END - HOUR] * rows
    assert from_topic(cell, END, settings) == [END - HOUR]


@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ns"), pl.Datetime("us", "UTC")])
def test_typed_dates(tmp_path, dtype):
    days = pl.Series([date(2014, 3, 20)] * 3).cast(dtype)
    pl.DataFrame({"id": "a", "time": days}).write_parquet(tmp_path / "o")
    assert read(tmp_path, TABLES, CLICK).column("conversion", "time") == [END] * 3


def test_midnight_is_a_date_only_if_no_conversion_has_another_hour(tmp_path):
    midnights = ["2014-03-20 00:00:00"] * 3
    assert read(tmp_path, TABLES, orders(midnights)).column("conversion", "time") == [END] * 3
    found = read(tmp_path, TABLES, orders([*midnights, "2014-03-20 01:00:00"]))
    assert found.column("conversion", "time")[0] == micros("2014-03-20T00:00Z")


@pytest.mark.parametrize("day", ["20/03/2014", "20140320", "2014-03-20"])
def test_an_outcome_on_the_same_row_ends_its_day_and_a_click_begins_it(tmp_path, day):
    rows = f"time,booked\n20/03/2014 15:00,{day}\n20/03/2014,1970-01-01\n20/03/2014,"
    found = read(tmp_path, '[clicks]\nfiles = "c"\nconverted_at = "booked"', {"c": rows})
    assert found.column("conversion", "time") == [END]
    assert found.column("click", "time")[0] == micros("2014-03-20T00:00Z")


def test_a_day_whose_midnight_the_clocks_skip(tmp_path):
    found = read(tmp_path, TABLES + 'timezone = "America/Sao_Paulo"', orders(["2014-10-19"]))
    assert found.column("conversion", "time") == [micros("2014-10-20T02:00Z") - 1]


def test_a_log_that_holds_today_does_not_run_past_the_present(tmp_path):
    found = read(tmp_path, TABLES, orders([datetime.now(UTC).date()]))
    assert found.slices[-1].until <= micros(datetime.now(UTC))
    assert len(found.frames["conversion"]) == 1


def test_a_record_of_today_keeps_one_time_and_is_never_from_the_future():
    assert from_topic("2014-03-20", END - 9 * HOUR) == from_topic("2014-03-20", END + HOUR) == [END]
    assert from_topic("2014-03-21", END - HOUR) == [END + 1]  # from a sender east of UTC
    assert from_topic("2014-03-23", END) == []


def test_the_producers_schema():
    def time_of(day):
        return Conversion.read({"id": "a", "time": day}, FeatureNames()).time

    assert time_of(date(2014, 3, 20)) == time_of("2014-03-20") == END
    later = datetime.now(UTC).date() + timedelta(days=2)
    assert time_of(later) == micros(f"{later}T00:00Z")
