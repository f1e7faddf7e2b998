import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents.joiner.stage import Joiner, scratch_joiner
from bidloop_contract.config.goals import VIEW_SAMPLE
from bidloop_contract.durations import HOUR, format_duration
from bidloop_contract.store import Store
from streams.examples import RowType, head_tag, is_sampled
from streams.hashing import keys_of
from tests.support.timeline import (
    ORIGIN,
    as_rows,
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

GOALS = {
    "install": {"window": "1d", "view_window": "1d", "buckets": ["1h"]},
    "purchase": {"after": "install", "window": "7d", "buckets": ["1d"]},
    "revenue": {
        "after": "install",
        "window": "2d",
        "buckets": ["1d"],
        "events": ["purchase", "ad"],
    },
}
HEADS = {head.name: head for head in plan_of(goals=GOALS).goals.heads}
CLICKED = at("0s", impression("a")), at("20s", click("a"))
IDS = pl.Series([f"id{n}" for n in range(100)])
SAMPLED, UNSAMPLED = (IDS.filter(is_sampled(keys_of(IDS)) == own)[0] for own in (True, False))


def install(id="a"):
    return conversion(id, event="install")


def purchase(value, id="a"):
    return conversion(id, event="purchase", value=value)


def closed(examples, name, row_type=RowType.BUCKET):
    return examples[(examples.row_type == row_type) & (examples.head == head_tag(HEADS[name]))]


def labels(examples, name):
    rows = closed(examples, name)
    return {
        format_duration(HEADS[name].edges[bucket]): int(outcome == bucket)
        for bucket, outcome in zip(rows.bucket, rows.converted_in, strict=True)
        if outcome >= bucket
    }


def fates(counts):
    own = counts["conversion"]
    named = {key: own[key] for key in ("used", "waiting")} | own["dropped"]
    return {name: count for name, count in named.items() if count}


def test_a_later_step_counts_from_the_step_before():
    events = at("20h", install()), at("7d12h", purchase(5.0))
    examples, counts = join(*CLICKED, *events, until="10d", goals=GOALS)
    assert labels(examples, "p_conversion.install") == {"1h": 0, "1d": 1}
    assert labels(examples, "p_step.purchase") == {"1d": 0, "7d": 1}
    assert labels(examples, "p_step.revenue") == {"1d": 0, "2d": 0}
    assert fates(counts) == {"used": 2}


def test_a_later_step_has_no_label_without_the_step_before():
    examples, counts = join(*CLICKED, at("2h", purchase(5.0)), until="10d", goals=GOALS)
    assert labels(examples, "p_step.purchase") == {}
    assert fates(counts) == {"unmatched": 1}


def test_a_purchase_that_overtakes_its_install_waits_for_it():
    events = at("10m", purchase(5.0)), at("40m", install(), happened="5m")
    assert fates(join(*CLICKED, events[0], until="30m", goals=GOALS)[1]) == {"waiting": 1}
    examples, counts = join(*CLICKED, *events, until="3d", goals=GOALS)
    assert labels(examples, "p_step.purchase") == {"1d": 1}
    assert fates(counts) == {"used": 2}


def test_each_bucket_tells_what_was_earned_in_it():
    events = [
        at("1m", install()),
        at("2h", purchase(5.0)),
        at("3h", conversion("a", event="ad", value=0.5)),
    ]
    events += [at("30h", purchase(7.0)), at("31h", conversion("a", event="refund", value=5.0))]
    examples, _ = join(*CLICKED, *events, at("4d", purchase(9.0)), until="10d", goals=GOALS)
    assert closed(examples, "p_step.revenue").earned.tolist() == [5.5, 2.0]
    assert closed(examples, "p_step.purchase").earned.tolist() == [5.0, 11.0]
    assert closed(examples, "p_conversion.install").earned.tolist() == [0.0, 5.5]


def test_steps_that_share_an_event_id_are_no_repeats_of_each_other():
    events = [at("1m", install() | {"event_id": "7"})]
    events += [at(time, purchase(5.0) | {"event_id": "7"}) for time in ("2m", "3m")]
    assert fates(join(*CLICKED, *events, until="1d", goals=GOALS)[1]) == {"used": 2, "duplicate": 1}


@pytest.mark.parametrize(
    ("id", "wanted"), [(SAMPLED, {"15m": 0, "1h": 0, "6h": 0, "1d": 1}), (UNSAMPLED, {"1d": 1})]
)
def test_a_view_converts_long_after_the_impression_has_left_memory(id, wanted):
    events = at("0s", impression(id)), at("20h", install(id)), at("30h", purchase(4.0, id))
    examples, counts = join(*events, until="10d", goals=GOALS)
    assert labels(examples, "p_view_conversion.install") == wanted
    assert labels(examples, "p_conversion.install") == {}
    assert labels(examples, "p_step.purchase") == {"1d": 1}
    assert closed(examples, "p_step.purchase").viewed.all()
    assert fates(counts) == {"used": 2}


def test_only_a_sample_of_the_views_are_negatives():
    events = [at("0s", impression(f"v{n}")) for n in range(3200)]
    examples, _ = join(*events, until="2d", goals=GOALS)
    first = np.count_nonzero(closed(examples, "p_view_conversion.install").bucket == 0)
    assert first == pytest.approx(3200 / VIEW_SAMPLE, rel=0.2)


@pytest.mark.parametrize("id", [SAMPLED, UNSAMPLED])
def test_a_click_takes_precedence_even_if_it_arrives_after_the_conversion(id):
    events = at("0s", impression(id)), at("2m", install(id)), at("50m", click(id), happened="1m")
    examples, _ = join(*events, until="3d", goals=GOALS)
    assert labels(examples, "p_conversion.install") == {"1h": 1}
    assert labels(examples, "p_view_conversion.install") == {}


def test_a_click_whose_window_has_closed_does_not_become_a_view():
    goals = {"install": {"window": "1h", "view_window": "1d"}}
    examples, counts = join(*CLICKED, at("20h", install()), until="3d", goals=goals)
    assert RowType.CONVERSION not in examples.row_type
    assert fates(counts) == {"unmatched": 1}


def test_a_view_has_its_window():
    events = at("0s", impression("a")), at("24h30m", install())
    assert fates(join(*events, until="3d", goals=GOALS)[1]) == {"outside_window": 1}


def test_without_a_view_window_such_conversions_are_counted_as_view_through():
    with scratch_joiner(plan_of().joining) as joiner:
        push(joiner, [at("0s", impression("a")), at("2h", install()), at("2h", install("b"))])
        set_watermark(joiner, moment("1d"))
        joiner.advance()
    assert (joiner.counts.view_through, fates(joiner.counts.to_json())) == (1, {"unmatched": 2})


_MAKERS = (impression, click, install, lambda id: purchase(3.0, id), lambda id: purchase(-1.0, id))
_EVENT = st.tuples(
    st.integers(0, 160), st.sampled_from(_MAKERS), st.sampled_from([SAMPLED, UNSAMPLED])
)


@settings(max_examples=40)
@given(st.lists(_EVENT, max_size=25), st.lists(st.integers(0, 200), max_size=6))
def test_any_batches_and_restarts_give_the_same_rows(tmp_path_factory, drawn, stops):
    drawn = [(0, impression, SAMPLED), (1, impression, UNSAMPLED), *drawn]
    events = [at(f"{20 * step}m", make(id)) for step, make, id in sorted(drawn, key=lambda e: e[0])]
    whole, counts = join(*events, until="12d", goals=GOALS, click_window="2h")
    marks = [ORIGIN - 1, *sorted(ORIGIN + stop * HOUR // 3 for stop in stops), moment("12d")]
    parts, plan = [], plan_of(goals=GOALS, click_window="2h").joining
    with Store(tmp_path_factory.mktemp("state")) as store:
        for after, until in itertools.pairwise(marks):
            joiner = Joiner(plan, store)
            push(joiner, [event for event in events if after < event["received"] <= until])
            set_watermark(joiner, until)
            parts.append(joiner.advance().examples)
            store.commit()
    assert as_rows(parts) == as_rows([whole])
    assert joiner.counts.to_json() == counts
    assert counts["conversion"]["read"] == sum(event["kind"] == "conversion" for event in events)


def revenue(examples, name):
    return closed(examples, name).revenue[-1]


def test_a_purchase_whose_postback_overtakes_the_installs_is_still_its_revenue():
    events = at("1h", purchase(5.0)), at("1h20m", install()), at("2h", purchase(2.0))
    examples, _ = join(*CLICKED, *events, until="10d", goals=GOALS)
    assert revenue(examples, "p_conversion.install") == revenue(examples, "p_step.purchase") == 7
    assert closed(examples, "p_conversion.install").earned.sum() == 7


def test_one_goals_refund_takes_nothing_from_another():
    goals = GOALS | {"revenue": GOALS["revenue"] | {"events": ["ad"]}}
    events = [at("1h", install()), at("2h", purchase(9.0))]
    events += [at("3h", conversion("a", event="refund", value=1.0))]
    events += [at("4h", conversion("a", event="ad", value=50.0)), at("5h", purchase(-3.0))]
    examples, _ = join(*CLICKED, *events, until="10d", goals=goals)
    found = [revenue(examples, f"p_step.{goal}") for goal in ("purchase", "revenue")]
    assert found == [5, 50] and revenue(examples, "p_conversion.install") == 55
