"""Conversions that have a user and no auction."""

import pytest

import bidloop
from bidloop_contract.errors import InputError
from tests.support.history import bought, clicked, frames_of, history_of, shown
from tests.support.outcomes import read_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ANN = {"user": "ann", "campaign": "shoes"}


def backtest(*events, out, without=(), **join):
    frames = frames_of([*events, shown("20d", "last", user="bob"), clicked("20d", "last")])
    logs = {f"{kind}s": frame for kind, frame in frames.items()}
    logs["conversions"] = logs["conversions"].drop(without)
    tables = {
        "impressions": {"features": ["vertical"]},
        "join": join,
        "publish": {"every": "never"},
    }
    return bidloop.backtest(tables, out=out, **logs)


def fates(result):
    counts = result.summary["events"]["conversion"]
    return {fate: n for fate, n in ({"used": counts["used"]} | counts["dropped"]).items() if n}


def converted_hours(result):
    """When the impressions that converted were shown."""
    buckets = read_table(result.out, "goal.conversion")
    return sorted(buckets.filter("converted")["scored_at"].unique().dt.hour())


@pytest.mark.parametrize("without", [(), ("id",)])
def test_it_goes_to_the_last_click_of_that_user_and_campaign_before_it(tmp_path, without):
    result = backtest(
        *(shown("1h", "earlier"), clicked("1h", "earlier")),
        *(shown("2h", "last before"), clicked("2h", "last before")),
        *(shown("3h", "other campaign", campaign="cars"), clicked("3h", "other campaign")),
        *(shown("4h", "other user", user="bob"), clicked("4h", "other user")),
        shown("5h", "not clicked"),
        *(shown("7h", "after the order"), clicked("7h", "after the order")),
        bought("6h", arrives="8h", value=10, **ANN),
        bought("6h", arrives="9h", value=10, **ANN),
        out=tmp_path,
        without=without,
    )
    assert fates(result) == {"used": 1, "duplicate": 1}
    assert converted_hours(result) == [2]


def test_it_learns_the_same_as_from_the_auctions_id(tmp_path):
    events = shown("1h", "a"), clicked("1h", "a")
    by_id = backtest(*events, bought("30h", "a", value=10), out=tmp_path / "id")
    by_user = backtest(*events, bought("30h", value=10, **ANN), out=tmp_path / "user")
    assert by_user.summary["weights_sha256"] == by_id.summary["weights_sha256"]
    assert converted_hours(by_user) == [1]


@pytest.mark.parametrize(
    ("order", "join", "fate"),
    [
        (bought("9d", **ANN), {}, "unmatched"),
        (bought("2h", **ANN, consent=False), {}, "unmatched"),
        (bought("6h", user="ann", campaign="cars"), {}, "unmatched"),
        (bought("6h", user="ann", campaign="cars"), {"attribution": "view"}, "used"),
        (bought("2d", user="ann", campaign="cars"), {"attribution": "view"}, "unmatched"),
        (bought("2h", user="ann"), {}, "used"),
    ],
)
def test_without_a_click_it_is_counted_and_teaches_no_model(tmp_path, order, join, fate):
    events = shown("1h", "a"), clicked("1h", "a"), shown("5h", "b", campaign="cars")
    result = backtest(*events, order, out=tmp_path, **join)
    assert (fates(result), converted_hours(result)) == ({fate: 1}, [])


def test_it_can_be_turned_off(tmp_path):
    with pytest.raises(InputError, match="holds no id"):
        backtest(shown("1h", "a"), bought("2h", **ANN), out=tmp_path, attribution="none")


def test_a_purchase_with_no_ad_behind_it_reaches_the_profile():
    events = *[bought("1h", user="ann", value=60)] * 2, shown("25h", "now")
    assert history_of("now", *events, features=["spend_1d"], sequence=False) == {"spend_1d": 30}
