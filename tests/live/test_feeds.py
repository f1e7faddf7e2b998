"""The verdicts on recent traffic, and on arrival times from the future."""

import polars as pl
import pytest

from agents.joiner.counts import Counts
from agents.joiner.live import ceiling
from agents.joiner.live.ceiling import Ceiling
from agents.runtime.monitoring.feeds import fates_of, feed_problems
from agents.runtime.monitoring.recent import SEEN, Recent
from bidloop_contract.config.goals import Goals
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.durations import DAY, HOUR, MINUTE
from bidloop_contract.events.kinds import Kind
from streams.kafka.reports import JoinerReport


def problems(names=(), ever=(), attributes=False, **fates):
    counts = Counts()
    for fate, count in fates.items():
        counts.add(Kind.CONVERSION, fate, count)
    recent = {"conversion": fates_of(counts.to_json()["conversion"], 0, dict(names))}
    report = JoinerReport(recent=recent, event_names=dict(ever or names))
    goals = Goals.of(JoinSettings(goal="purchase"))
    found = feed_problems([report], "ads", goals, attributes=attributes)
    return {problem.cause: problem.text for problem in found}


@pytest.mark.parametrize(
    ("fates", "cause", "words"),
    [
        ({"invalid": 3}, "rejected", "3 of the last 3 conversions were rejected. The topic ads."),
        ({"used": 970, "future": 30}, "rejected", "30 of the last 1,000 conversions"),
        ({"used": 60, "outside_window": 40}, "outside_window", "widen conversion_window"),
        ({"used": 60, "unmatched": 40}, "unmatched", "found no click"),
        ({"used": 1, "duplicate": 99}, "duplicate", "different ids"),
        ({"used": 100, "late": 10}, "late", "Raise reorder"),
    ],
)
def test_a_problem_names_the_feed_the_cause_and_the_remedy(fates, cause, words):
    found = problems(**fates)
    assert list(found) == [cause] and words in found[cause]


def test_chance_on_a_thin_feed_and_organic_orders_are_no_problem():
    assert problems() == problems(used=10, invalid=1, unmatched=3, outside_window=3) == {}
    assert problems(used=300, unmatched=700, attributes=True) == {}
    assert list(problems(unmatched=700, attributes=True)) == ["unmatched"]


def test_a_goal_that_never_came_or_has_stopped_is_named_and_a_rare_one_is_not():
    assert '"af_purchase"' in problems({"af_purchase": 20})["goal"]
    renamed = problems({"order": 100}, ever={"purchase": 90_000, "order": 100})
    assert renamed["goal"].startswith("Of late") and '"order"' in renamed["goal"]
    assert problems({"page_view": 1000}, ever={"purchase": 100, "page_view": 90_000}) == {}


def test_good_events_or_an_hour_end_a_problem_and_a_long_past_hides_none():
    recent = Recent()
    for _ in range(10_000):
        recent.add({SEEN: 7}, at=0)
    recent.add({SEEN: 50, "rejected": 50}, at=MINUTE)
    assert 1000 <= recent.tally(MINUTE)[SEEN] < 1200 and recent.tally(MINUTE)["rejected"] == 50
    stored = Recent.model_validate_json(recent.model_dump_json())
    assert stored.tally(2 * MINUTE + HOUR) == {}
    for _ in range(120):
        stored.add({SEEN: 10}, at=2 * MINUTE)
    assert "rejected" not in stored.tally(2 * MINUTE)


@pytest.mark.parametrize("cut", range(1, 8))
def test_events_are_restamped_alike_in_any_slices_and_at_any_later_time(monkeypatch, cut):
    wall, early = 10 * HOUR, 30 * HOUR
    received = [HOUR, 2 * HOUR, early, early, 3 * HOUR, early, 4 * HOUR, 3 * DAY]
    frame = pl.DataFrame({"position": range(0, 16, 2), "received": received})
    monkeypatch.setattr(ceiling, "now", lambda: wall)
    first = Ceiling("clicks", 0, [])
    live = pl.concat([first.apply(frame[:5], 0), first.apply(frame[5:6], 10)])["received"].to_list()
    assert live == [HOUR, 2 * HOUR, 2 * HOUR, 2 * HOUR, 3 * HOUR, wall]

    monkeypatch.setattr(ceiling, "now", lambda: 2 * DAY)  # by when they would pass
    second = Ceiling("clicks", 0, first.take_unsent())
    again = pl.concat([second.apply(part, 11) for part in (frame[:cut], frame[cut:])])
    assert again["received"].to_list()[:7] == [*live, 4 * HOUR] and again["received"][7] <= 2 * DAY
    assert [(r.start, r.end) for r in second.take_unsent()] == [(14, 15)] and not second.pending
