"""What is wrong with the feeds of late. `bidloop status` and the alerts share these verdicts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from math import sqrt
from typing import Any, NamedTuple

import polars as pl

from agents.joiner.goals import VIEW_THROUGH, converts, unmet_goal
from agents.runtime.monitoring.recent import SEEN
from bidloop_contract.config.goals import GoalHead, Goals
from streams.kafka.reports import JoinerReport, Report

_NAMED, _VIEWS = "event:", "view_through"
_ENOUGH = 5
_ENOUGH_NAMES, _ENOUGH_FOR_A_STEP = 20, 2000
_EXPECTED_GOALS = 10
_ORGANIC = 0.95  # with attribution by user, most orders may rightly have no click


class _Cause(NamedTuple):
    usual_share: float
    text: str


_CAUSES = {
    "rejected": _Cause(
        0.01, "were rejected. The topic {prefix}.rejected says why: repair their producer."
    ),
    "ahead": _Cause(
        0.01, "claim to have been received in the future. Set their producer's clock or time zone."
    ),
    "late": _Cause(
        0.01, "came late. Raise reorder under [join], or let received default to the record's time."
    ),
    "unmatched": _Cause(
        0.2, "found no {parent}. Check that both spell the id alike, and that all {parent}s come."
    ),
    "outside_window": _Cause(
        0.2, "happened too long after their {parent}. Check their time, or widen {feed}_window."
    ),
    "duplicate": _Cause(
        0.5, "were repeats. Check that different events have different ids, and their producer."
    ),
}
_PARENTS = {"click": "impression", "conversion": "click"}
_UNREADABLE_AUCTIONS = "could not be read. Let only SharedShader write to {prefix}.auctions."


class FeedProblem(NamedTuple):
    feed: str
    cause: str
    text: str


def fates_of(
    counts: Mapping[str, Any], ahead: int, names: Mapping[str, int], views: int = 0
) -> Counter[str]:
    """One kind's entry in a joiner's counts, under the keys that are judged here."""
    fates = Counter[str](counts["dropped"])
    fates[SEEN] = counts["used"] + fates.total()
    fates["rejected"] = fates.pop("invalid") + fates.pop("future")
    fates["late"], fates["ahead"], fates[_VIEWS] = counts["late"], ahead, views
    fates.update({_NAMED + name: count for name, count in names.items()})
    return fates


def feed_problems(
    reports: Iterable[Report], prefix: str, goals: Goals, *, attributes: bool
) -> Iterator[FeedProblem]:
    """`attributes` says that conversions without an id are attributed by their user."""
    feeds: dict[str, Counter[str]] = {}
    names: Counter[str] = Counter()
    for report in reports:
        names.update(report.event_names if isinstance(report, JoinerReport) else {})
        for feed, counts in report.recent.items():
            feeds.setdefault(feed, Counter()).update(counts)
    for feed, tally in feeds.items():
        for cause, (share, text) in _CAUSES.items():
            if attributes and (feed, cause) == ("conversion", "unmatched"):
                share = _ORGANIC
            count, seen = tally[cause], max(tally[cause], tally[SEEN])
            if _is_clearly_over(share, count, seen):
                text = _UNREADABLE_AUCTIONS if feed == "auction" else text
                if cause == "unmatched" and tally[_VIEWS] > count / 5:
                    text = f"found no click. At least {tally[_VIEWS]:,} are {VIEW_THROUGH}"
                text = text.format(prefix=prefix, feed=feed, parent=_PARENTS.get(feed))
                yield FeedProblem(feed, cause, f"{count:,} of the last {seen:,} {feed}s {text}")
    missed = (_missed_goal(names, feeds.get("conversion", {}), h) for h in goals.steps.values())
    if text := " ".join(filter(None, missed)):
        yield FeedProblem("conversion", "goal", text)


def _is_clearly_over(share: float, count: int, seen: int) -> bool:
    """By two standard deviations, so that chance on a thin feed raises no alarm."""
    usual = share * seen
    return count >= min(_ENOUGH, seen) and count > usual + 2 * sqrt(usual * (1 - share))


def _missed_goal(names: Counter[str], tally: Mapping[str, int], head: GoalHead) -> str | None:
    """The goal has never come, or no longer does though its usual share says that it should."""
    if names.total() < (_ENOUGH_FOR_A_STEP if head.after else _ENOUGH_NAMES):
        return None
    goals = (
        pl.Series(list(names.values())).filter(converts(pl.Series(list(names)), head.events)).sum()
    )
    if not goals:
        return unmet_goal(names, head)
    recent = {key.removeprefix(_NAMED): n for key, n in tally.items() if key.startswith(_NAMED)}
    if sum(recent.values()) * int(goals) < _EXPECTED_GOALS * names.total():
        return None
    return (missed := unmet_goal(recent, head)) and f"Of late: {missed}"
