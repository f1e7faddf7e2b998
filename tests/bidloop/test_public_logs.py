"""`init` and then `backtest` on real logs, against counts that DuckDB makes from the files."""

import tomllib

import duckdb
import pytest

import bidloop
from bidloop.config.inference import guess_config

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def drafted(folder, **join):
    tables = tomllib.loads(guess_config([str(folder)]).text)
    result = bidloop.backtest(tables | {"join": join, "publish": {"every": "never"}})
    return tables["clicks"], result.summary["events"], result.predictions


def test_criteo_search_with_its_delays(public_data):
    folder = public_data / "criteo-search"
    table, events, predictions = drafted(folder, conversion_window="7d")
    assert "product_price" not in table["features"] + table["numeric"]
    clicks, sales, in_time = duckdb.sql(f"""
        select count(*), sum(Sale), sum(Sale * (time_delay_for_conversion <= 7 * 86400)::int)
        from read_csv('{folder}/*.csv', union_by_name = true, sample_size = -1)
    """).fetchall()[0]
    assert events["click"]["used"] == len(predictions) == clicks
    assert (events["conversion"]["read"], events["conversion"]["used"]) == (sales, in_time)


def test_airbnb_whose_bookings_have_only_a_date(public_data, tmp_path):
    """The first 12,000 sign-ups and their months. The cost follows the calendar."""
    lines = (public_data / "airbnb" / "signups.csv").read_text().splitlines(keepends=True)
    ((folder := tmp_path) / "signups.csv").write_text("".join(lines[:12_001]))
    _, events, _ = drafted(folder, conversion_window="30d")
    signups, bookings, in_time = duckdb.sql(f"""
        select count(*), count(booked_on), count(*) filter (
            booked_on + interval 1 day - interval 1 microsecond <= time + interval 30 day)
        from '{folder}/signups.csv'
    """).fetchall()[0]
    assert events["click"]["used"] == signups
    assert (events["conversion"]["read"], events["conversion"]["used"]) == (bookings, in_time)


@pytest.mark.parametrize("goal", [None, "begin_checkout"])
def test_ga4s_sessions(public_data, goal):
    folder = public_data / "ga4"
    _, events, _ = drafted(folder, **({"goal": goal} if goal else {}))
    rows = duckdb.sql(f"""
        select event_name, event_timestamp, user_pseudo_id, event_value_in_usd,
            list_filter(event_params, lambda p: p.key = 'ga_session_id')[1].value.int_value session,
            list_filter(event_params, lambda p: p.key = 'transaction_id')[1].value parameter
        from read_parquet('{folder}/*.parquet', union_by_name = true)
    """)
    rows.create_view("rows")
    (sessions,) = duckdb.sql("""
        select count(distinct (user_pseudo_id, session))
        from rows where event_name = 'session_start'
    """).fetchall()[0]
    assert events["click"]["used"] == sessions
    read = duckdb.sql(f"select count(*) from rows where event_name in ('purchase', '{goal}')")
    assert (events["conversion"]["read"],) == read.fetchall()[0]
    orders = duckdb.sql(f"""
        select count(distinct (user_pseudo_id, session, event_name, coalesce(
            nullif(parameter.string_value, '(not set)'), parameter.int_value::text,
            event_timestamp::text)))
        from rows semi join (from rows where event_name = 'session_start')
        using (user_pseudo_id, session)
        where event_name in ('purchase', '{goal}')
    """)
    assert (events["conversion"]["used"],) == orders.fetchall()[0]
