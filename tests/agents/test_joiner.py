import math

import polars as pl
import pytest
from kafka.partitioner.default import murmur2

from agents.joiner.encoding import encode
from agents.joiner.stage import Joiner
from bidloop_contract.durations import format_duration
from bidloop_contract.events.kinds import Kind
from bidloop_contract.store import Store
from streams.examples import RowType
from streams.hashing import murmur3
from tests.support.timeline import (
    ORIGIN,
    SCHEMA,
    at,
    click,
    conversion,
    impression,
    join,
    moment,
    plan_of,
    push,
    set_watermark,
)

CLICKED = at("0s", impression("a")), at("20s", click("a"))


def buckets(examples):
    rows, edges = examples[examples.row_type == RowType.BUCKET], plan_of().goals.heads[0].edges
    return {
        format_duration(edges[bucket]): int(outcome == bucket)
        for bucket, outcome in zip(rows.bucket, rows.converted_in, strict=True)
        if outcome >= bucket
    }


def click_labels(examples):
    rows = examples[examples.row_type == RowType.CLICK_LABEL]
    return [
        (format_duration(due - ORIGIN), y) for due, y in zip(rows.due, rows.clicked, strict=True)
    ]


def fates(counts):
    named = {key: counts[key] for key in ("used", "waiting", "late")} | counts["dropped"]
    return {name: count for name, count in named.items() if count}


def settled(examples):
    """The first order's value and the net revenue, as the last bucket gives them."""
    closed = examples[examples.row_type == RowType.BUCKET]
    return [float(closed.first_value[-1]), float(closed.revenue[-1])]


def test_a_click_is_a_negative_in_each_bucket_until_the_one_it_converts_in():
    examples, _ = join(*CLICKED, at("3d", conversion("a", value=9.0)), until="8d")
    assert buckets(examples) == {"15m": 0, "1h": 0, "6h": 0, "1d": 0, "2d": 0, "4d": 1}


def test_a_positive_waits_for_its_bucket_to_close():
    examples, _ = join(*CLICKED, at("2h", conversion("a")), until="5h")
    assert buckets(examples) == {"15m": 0, "1h": 0}


def test_an_impression_gives_one_label_when_its_window_closes():
    examples, _ = join(*CLICKED, at("1m", impression("b")), at("5m", impression("c")), until="14m")
    assert click_labels(examples) == [("10m", 1), ("11m", 0)]


def test_windows_close_after_the_events_of_their_instant():
    examples, _ = join(
        at("0s", impression("a")), at("10m", click("a")), at("25m", conversion("a")), until="1d"
    )
    assert (click_labels(examples), buckets(examples)) == ([("10m", 1)], {"15m": 1})


def test_retries_count_once():
    _, counts = join(
        *CLICKED,
        at("30s", impression("a")),
        at("1h", conversion("a", event_id="o1", value=5.0)),
        at("2h", conversion("a", event_id="o1", value=6.0)),
        at("3h", conversion("a", value=7.0)),
        at("4h", conversion("a", value=7.0), happened="3h"),
        at("5h", conversion("a", value=8.0), happened="3h"),
        at("2d", click("a")),
        until="3d",
    )
    assert fates(counts["impression"]) == fates(counts["click"]) == {"used": 1, "duplicate": 1}
    assert fates(counts["conversion"]) == {"used": 3, "duplicate": 2}


def test_children_that_arrive_first_wait_for_their_parents():
    examples, counts = join(
        at("10m", conversion("a"), happened="2m"),
        at("20m", click("a"), happened="1m"),
        at("50m", impression("a"), happened="0s"),
        until="2h",
    )
    assert (click_labels(examples), buckets(examples)) == ([("1h", 1)], {"15m": 1})
    assert [fates(kind) for kind in counts.values()] == [{"used": 1}] * 3


@pytest.mark.parametrize(("until", "fate"), [("59m", "waiting"), ("1h", "unmatched")])
def test_an_orphan_waits_no_longer_than_grace(until, fate):
    _, counts = join(at("0s", click("a")), at("0s", conversion("b")), until=until)
    assert fates(counts["click"]) == fates(counts["conversion"]) == {fate: 1}


def test_a_click_with_features_stands_alone_and_trains_no_click_model():
    examples, _ = join(at("0s", click("a", site="shop")), at("1m", conversion("a")), until="1d")
    assert (click_labels(examples), buckets(examples)) == ([], {"15m": 1})


def test_a_click_that_finds_its_impression_takes_the_impressions_features():
    examples, _ = join(at("0s", impression("a")), at("1s", click("a", site="shop")), until="1h")
    assert set(examples.features["hash"]["site"]) == set(murmur3(["news"]))


@pytest.mark.parametrize(
    ("happened", "received", "fate"),
    [
        ("7d20s", "7d1h20s", "used"),
        ("7d21s", "7d21s", "outside_window"),
        ("19s", "1h", "used"),
        ("7d", "7d1h21s", "unmatched"),
    ],
)
def test_the_conversion_windows_edges(happened, received, fate):
    _, counts = join(*CLICKED, at(received, conversion("a"), happened), until="9d")
    assert fates(counts["conversion"]) == {fate: 1}


@pytest.mark.parametrize("hidden", [0, 1])
def test_a_click_that_cannot_be_observed_is_never_a_negative(hidden):
    events = list(CLICKED)
    events[hidden] = events[hidden] | {"observable": False}
    examples, _ = join(*events, until="9d")
    assert (click_labels(examples), buckets(examples)) == ([("10m", 1)], {})


def test_revenue_sums_the_goals_orders_and_refunds():
    examples, _ = join(
        *CLICKED,
        at("1m", conversion("a", event="install", value=1.0)),
        at("2h", conversion("a", event="purchase", value=40.0)),
        at("2d", conversion("a", event="purchase", value=25.0)),
        at("3d", conversion("a", event="refund", value=-10.0)),
        until="8d",
        goal="purchase",
    )
    assert buckets(examples) == {"15m": 0, "1h": 0, "6h": 1}
    assert settled(examples) == [40, 55]


def test_a_refund_alone_is_no_conversion():
    examples, _ = join(*CLICKED, at("1m", conversion("a", value=-5.0)), until="20m")
    assert buckets(examples) == {"15m": 0}


def test_a_missing_value_is_not_zero():
    examples, _ = join(*CLICKED, at("1m", conversion("a")), until="8d")
    assert all(map(math.isnan, settled(examples)))


def test_an_event_behind_its_inputs_watermark_is_late_and_handled_at_once():
    examples, counts = join(at("10m", impression("a")), at("1m", impression("b")), until="1h")
    assert fates(counts["impression"]) == {"used": 2, "late": 1}
    assert click_labels(examples) == [("19m", 0), ("20m", 0)]


def test_a_click_that_is_delivered_hours_late_still_joins_and_converts():
    late = at("5h", click("a"), happened="20s")
    examples, counts = join(CLICKED[0], late, at("5h1m", conversion("a")), until="6h")
    assert fates(counts["click"]) == fates(counts["conversion"]) == {"used": 1}
    assert buckets(examples) == {"15m": 1}


def test_a_click_that_happened_after_its_window_is_no_click():
    _, counts = join(CLICKED[0], at("11m", click("a")), until="6h")
    assert fates(counts["click"]) == {"outside_window": 1}


def test_an_impression_that_is_sent_again_after_its_window_is_a_repeat():
    examples, counts = join(*CLICKED, at("5h", impression("a"), happened="0s"), until="6h")
    assert fates(counts["impression"]) == {"used": 1, "duplicate": 1}
    assert click_labels(examples) == [("10m", 1)]


@pytest.mark.parametrize("stamped", ["1h", "5h"])
def test_a_click_whose_clock_is_wrong_joins_and_converts(stamped):
    events = at("3h", impression("a")), at("3h20s", click("a"), happened=stamped)
    examples, _ = join(*events, at("3h5m", conversion("a")), until="4h")
    assert (click_labels(examples), buckets(examples)) == ([("190m", 1)], {"15m": 1})


@pytest.mark.parametrize("strays", [1, 3])
def test_events_stamped_far_ahead_do_not_make_their_neighbours_late(strays):
    ahead = [at("20h", impression(f"x{n}")) for n in range(strays)]
    events = at("0s", impression("a")), *ahead, at("1m", impression("b")), at("2m", click("b"))
    examples, counts = join(*events, until="1h")
    assert counts["impression"]["late"] == 0
    assert click_labels(examples) == [("10m", 0), ("11m", 1)]


@pytest.mark.parametrize("refund", [{"value": -10.0}, {"event": "Refund", "value": 10.0}])
def test_a_refund_under_its_orders_id_is_a_refund_and_counts_once(refund):
    order = at("1m", conversion("a", event_id="o1", value=40.0))
    refunds = [at(when, conversion("a", event_id="o1", **refund)) for when in ("1d", "2d")]
    assert settled(join(*CLICKED, order, *refunds, until="8d")[0]) == [40, 30]


@pytest.mark.parametrize("goal", [None, "install"])
def test_purchases_after_an_install_without_a_value_are_its_revenue(goal):
    install = at("1m", conversion("a", event="install"))
    buys = [at(when, conversion("a", event="purchase", value=5.0)) for when in ("1d", "2d")]
    assert settled(join(*CLICKED, install, *buys, until="8d", goal=goal)[0]) == [5, 10]


@pytest.mark.parametrize(("goal", "converted"), [(None, 0), ("page_view", 1)])
def test_browsing_converts_only_where_it_is_the_goal(goal, converted):
    browsed = at("1m", conversion("a", event="Page View"))
    assert buckets(join(*CLICKED, browsed, until="20m", goal=goal)[0]) == {"15m": converted}


def test_the_clock_is_the_slowest_input_less_reorder(tmp_path):
    with Store(tmp_path) as store:
        joiner = Joiner(plan_of().joining, store)
        push(joiner, [at("1h", impression("a")), at("2h", click("b")), at("30m", conversion("c"))])
        assert joiner.advance().clock == moment("29m") - 1
        assert joiner.buffered == 3


def test_nothing_is_left_on_disk_once_every_window_has_closed(tmp_path):
    with Store(tmp_path) as store:
        joiner = Joiner(plan_of().joining, store)
        push(joiner, [*CLICKED, at("1h", conversion("a"))])
        for until in ("0s", "2h", "9d"):
            set_watermark(joiner, moment(until))
            joiner.advance()
            store.commit()
        assert [key for key, _ in store.scan(b"")] == [b"joiner/progress"]


def test_a_keys_lower_half_is_the_hash_that_kafka_partitions_by():
    ids = ["a", "ab", "abc", "abcd", "auction-17", "é漢字"]
    frame = pl.DataFrame([at("0s", impression(id)) for id in ids], schema=SCHEMA)
    keys = encode(plan_of().joining, Kind.IMPRESSION, frame, keep_ids=False).key
    assert (keys & 0xFFFFFFFF).tolist() == [murmur2(id.encode()) for id in ids]
