"""What a profile remembers, seen through the features of a later impression."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents.profiler.stage import Profiler
from agents.profiler.updates import update
from bidloop_contract.config.history import HistorySettings
from bidloop_contract.durations import DAY, HOUR, SECOND
from bidloop_contract.errors import InputError
from bidloop_contract.profiles.acts import Act, tag_of
from bidloop_contract.profiles.reading import Reading, cohort_token
from bidloop_contract.profiles.record import decode, encode, record_type
from bidloop_contract.profiles.rules import Rule
from bidloop_contract.store import Store
from state.profiles import ProfileStore
from streams.activity import Activity
from tests.support.history import bought, clicked, config_for, history_of, shown

SETTINGS = HistorySettings()
FASHION = f"{tag_of('fashion'):08x}"


@pytest.mark.slow
def test_counts_halve_with_each_horizon_and_are_kept_by_vertical():
    history = history_of(
        "now",
        shown("1h", "a"),
        shown("1h", "b", campaign="cars", vertical="motors"),
        shown("1h", "c", user="bob"),
        clicked("1h", "a", dwell_ms=4000),
        bought("1h", "a", value=80),
        shown("25h", "now"),
        features=[
            "views_1d",
            "vertical_views_1d",
            "spend_1d",
            "dwell_1d",
            "frequency",
            "since_click",
        ],
        sequence=False,
    )
    assert history == {
        "views_1d": 1,
        "vertical_views_1d": 0.5,
        "spend_1d": 40,
        "dwell_1d": 2,
        "frequency": 0.5,
        "since_click": 86_400,
    }


def test_repeats_count_once_and_a_refund_takes_back_spend_but_no_conversion():
    history = history_of(
        "now",
        *[shown("1h", "a"), clicked("1h", "a"), bought("1h", "a", value=80, event_id="1")] * 2,
        bought("1h", "a", value=-30, event_id="2"),
        shown("25h", "now"),
        features=["views_1d", "clicks_1d", "conversions_1d", "spend_1d"],
        sequence=False,
    )
    assert history == {"views_1d": 0.5, "clicks_1d": 0.5, "conversions_1d": 0.5, "spend_1d": 25}


def test_a_bid_sees_only_what_had_arrived_a_lag_before_it():
    events = shown("1h", "a"), clicked("1h1s", "a", arrives="1h9m")
    assert "since_view" not in history_of("now", *events, shown("1h1m59s", "now"))
    assert history_of("now", *events, shown("1h2m", "now"))["since_view"] == 120
    assert "since_click" not in history_of("now", *events, shown("1h10m", "now", arrives="1h11m"))


def test_the_sequence_is_newest_first_and_views_do_not_push_out_a_click():
    views = [shown(f"{hour}h", f"view-{hour}") for hour in range(30, 50)]
    events = shown("1h", "a"), clicked("1h", "a"), *views, shown("49h30m", "now")
    ages = ["view-hour", "view-day", "view-day", "click-earlier"]
    assert history_of("now", *events)["recent"] == [f"{age}-{FASHION}" for age in ages]


def test_a_stranger_starts_from_the_cohort():
    history = history_of("now", shown("1h", "now", country="NZL"), cohort=["country"])
    assert history == {"recent": [cohort_token(["NZL"])]}


@pytest.mark.parametrize(
    "earlier",
    [
        {"consent": False},
        {"consent": "a string that nobody can read"},
        {"user": "00000000-0000-0000-0000-000000000000"},
    ],
)
def test_no_profile_is_built_without_consent_or_for_a_zeroed_id(earlier):
    user = earlier.get("user", "ann")
    events = (
        shown("1h", "a", **earlier),
        clicked("1h", "a", user=user),
        bought("2h", "a", user=user),
    )
    assert history_of("now", *events, shown("3h", "now", user=user)) == {}


def test_no_profile_is_read_without_consent():
    assert history_of("now", shown("1h", "a"), shown("3h", "now", consent=False)) == {}


def test_a_profile_expires():
    events = shown("1h", "a"), shown("50h", "now")
    assert history_of("now", *events, expire_after="2d") == {}
    assert history_of("now", *events, expire_after="3d")["since_view"] == 49 * 3600


def test_an_expired_profile_leaves_the_store(tmp_path):
    with Store(tmp_path) as store:
        profiler = Profiler(SETTINGS, ProfileStore(store))
        profiler.add(Activity.of(np.array([5, 6], np.uint64), Act.VIEW, np.array([DAY, 20 * DAY])))
        store.commit()
        assert profiler.expire(32 * DAY, 10) == [(5).to_bytes(8)]
        store.commit()
        assert [*ProfileStore(store).pseudonyms(b"p")] == [6]


def test_labels_come_from_rules_and_from_files(tmp_path):
    (tmp_path / "crm.csv").write_text("User;Label;Time\nann;GOLD;\nann;late;2030-01-01\nbob;x;\n")
    history = history_of(
        "now",
        *(shown("1h", "a"), clicked("1h", "a"), shown("2h", "now")),
        folder=tmp_path,
        labels={"keen": "clicks_1d[fashion] > 0.5 and gold", "buyer": "spend_7d > 0 or not gold"},
        label_files=["crm.csv"],
        imported=["gold", "late", "x"],
    )
    assert history["labels"] == ["keen", "gold"]


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ("click_7d > 1", 'Did you mean "clicks_7d"'),
        ("clicks_7d", "needs a comparison"),
        ("clicks_7d > 1 and", "cannot be read"),
        ("clicks_7d > 1,5", "cannot be read"),
        ("frequency > 1", "needs a campaign"),
        ("", "cannot be read"),
    ],
)
def test_a_bad_rule_is_explained(rule, said):
    with pytest.raises(ValueError, match=said):
        Rule(rule, SETTINGS.measures)


@pytest.mark.parametrize(
    ("tables", "said"),
    [
        ({"history": {"vertical": "sector"}}, '"sector"'),
        ({"history": {"features": ["clicks_3d"]}}, 'no "clicks_3d"'),
        ({"history": {"cohort": ["country"]}, "features": {"personal": ["country"]}}, "personal"),
        ({"features": {"personal": ["country"], "exact": ["country"]}}, "cannot be exact"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tables, said):
    with pytest.raises(InputError, match=said):
        config_for([shown("0s", "a")], **tables)


EVENTS = st.lists(
    st.tuples(
        st.integers(1, 10 * 86_400), st.integers(0, 3), st.integers(1, 4), st.integers(0, 50)
    ),
    min_size=1,
    max_size=40,
)


@settings(max_examples=50)
@given(EVENTS)
def test_in_any_order_a_profile_is_the_plain_sum_of_decayed_events(events):
    seconds, acts, tags, amounts = map(np.array, zip(*events, strict=True))
    tagged = {"campaign": tags, "vertical": tags, "amount": amounts}
    activity = Activity.of(np.full(len(acts), 9, np.uint64), acts, seconds * SECOND, **tagged)
    now, readings = 10 * 86_400, []
    for ordered in (activity, activity.sorted()):
        records = np.zeros(1, record_type(3))
        update(SETTINGS, records, np.zeros(len(acts), np.int64), ordered)
        assert decode(encode(records), records.dtype).tobytes() == records.tobytes()
        readings.append(Reading(SETTINGS, records, now))
    for reading in readings:
        for span, half_life in (("1h", HOUR), ("7d", 7 * DAY)):
            weights = np.exp2((seconds - now) * SECOND / half_life)
            found = [reading.measure(f"{name}_{span}")[0] for name in ("clicks", "spend", "dwell")]
            expected = [
                weights @ part for part in (acts == 1, amounts * (acts > 1), amounts * (acts < 2))
            ]
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-2)
    assert np.array_equal(readings[0].recent(), readings[1].recent())
