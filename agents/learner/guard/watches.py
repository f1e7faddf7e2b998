"""Watches: each compares one feed's events with what was predicted, for one part of the traffic.

A watch runs a CUSUM test for each of RATIOS. A test's score is the log of how much better that
ratio explains the events since its `start` than the predictions do. It restarts at zero.
"""

from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.durations import DAY, HOUR
from streams.kernels import kernel, step

CLICKS = 0
"""The first feed. Then each goal head has one."""
EVERYONE = 0
"""The watch over all traffic. As an advertiser's or publisher's watch, it stands for none."""
RATIOS = (0.2, 0.7, 1.4, 4.0)
FALLS, RISES, EXTREMES = slice(0, 2), slice(2, 4), slice(0, 4, 3)
OPEN = np.iinfo(np.int64).max
SUSPICIOUS = 6.0
"""Above this score labels are held. Chance gets there once in some 5,000 events."""
RHYTHM_DAYS = 22
"""Long enough to hold three of anything weekly."""

_LOG_RATIOS = tuple(np.log(RATIOS).tolist())
_RHYTHM_MARGIN, _BACKLOG = 1.5, 4.0
_ONE_OF_MANY = 2.0
"""Among many advertisers and publishers, chance brings some to a higher score."""
_LEVEL_EVENTS, _UNKNOWN_EVENTS = 1000.0, 8.0
_WARM_PERIODS = 12
_LONGEST_WARM_UP, _EARLY = 3 * DAY, 6 * DAY

TEST = np.dtype(
    [("start", "i8"), ("labels", "f8"), ("observed", "f8"), ("expected", "f8"), ("score", "f8")]
)
WATCH = np.dtype(
    [
        ("tests", TEST, (len(RATIOS),)),
        ("limits", "f8", (len(RATIOS),)),  # the scores that are suspicious here
        ("doubted_since", "i8"),  # or OPEN
        ("alarmed", "?"),
        ("low", "f8"),  # events are in order from `low` to `high` times the prediction
        ("high", "f8"),
        ("period", "f8", (3,)),  # in this period: events, and the fewest and most predicted
        ("labels", "f8"),  # in this period. For clicks, the impressions
        ("flow", "f8", (2,)),  # the fewest and most conversions due per microsecond
        ("flowed_until", "i8"),
        ("backlog", "f8"),  # so many conversions may yet make up for a silence
        ("stale", "f8"),  # events in this period that happened before `stale_before`
        ("stale_before", "i8"),
        ("late", "f8"),  # clicks in this period that came after their window
        ("peaks", TEST, (len(RATIOS),)),  # each test at its highest in this period
        ("level", "f8", (3,)),  # like `period`, over calm periods
        ("rate", "f8"),  # events predicted per day
        ("rate_weight", "f8"),
        ("rhythm", "f4", (RHYTHM_DAYS, len(RATIOS))),  # each day's highest scores, over `rate`
        ("early", "f4", (len(RATIOS),)),  # the highest while warming up
        ("usual", "f4", (len(RATIOS),)),
        ("day", "i8"),
        ("heard", "i8"),  # in so many periods
        ("first_heard", "i8"),
        ("believed", "f8"),  # the log of the changes that were believed of late
    ],
    align=True,
)
CAME, FEWEST, MOST = range(3)


@step
def flow_until(watch: Any, now: int) -> None:
    """Count the conversions that fell due since this was last called."""
    since = watch.flowed_until
    if now > since and watch.flow[1] > 0:
        fewest, most = watch.flow[0] * (now - since), watch.flow[1] * (now - since)
        observe(watch, 0.0, fewest, most, since, False)
    watch.flowed_until = max(now, since)


@step
def observe(watch: Any, came: float, fewest: float, most: float, since: int, overdue: bool) -> None:
    """An event that is `overdue` was missing earlier, and so is no sign of a rise."""
    watch.labels += 1
    watch.period[CAME] += came
    watch.period[FEWEST] += fewest
    watch.period[MOST] += most
    doubted_since = OPEN
    for j in range(len(RATIOS)):
        test, peak = watch.tests[j], watch.peaks[j]
        expected = fewest * watch.low if RATIOS[j] < 1 else most * watch.high
        if test.score == 0:
            test.start, test.labels, test.observed, test.expected = since, 0.0, 0.0, 0.0
        counted = 0.0 if overdue and RATIOS[j] > 1 else came
        test.labels += 1
        test.observed += counted
        test.expected += expected
        test.score = max(test.score + counted * _LOG_RATIOS[j] - expected * (RATIOS[j] - 1), 0.0)
        if test.score > peak.score:
            peak.start, peak.labels, peak.score = test.start, test.labels, test.score
            peak.observed, peak.expected = test.observed, test.expected
        if test.score > watch.limits[j]:
            doubted_since = min(doubted_since, test.start)
    if not watch.alarmed:
        watch.doubted_since = doubted_since


@kernel
def find_suspects(watches: Array, now: int, suspects: Array) -> int:
    """At the end of a period, mark the watches in which a test passed its limit. Counts them."""
    count = 0
    for owner in range(len(watches)):
        for feed in range(watches.shape[1]):
            watch, passed = watches[owner, feed], False
            flow_until(watch, now)
            for j in range(len(RATIOS)):
                passed |= watch.peaks[j].score > watch.limits[j]
            suspects[owner, feed] = passed and not watch.alarmed
            count += suspects[owner, feed]
    return count


@kernel
def close_period(watches: Array, suspects: Array, now: int, elapsed: int) -> None:
    """Learn from the period what is normal for each watch."""
    for owner in range(len(watches)):
        for feed in range(watches.shape[1]):
            watch = watches[owner, feed]
            if watch.period[CAME]:
                watch.first_heard = watch.first_heard if watch.heard else now
                watch.heard += 1
                watch.backlog /= 2
            else:
                watch.backlog += _BACKLOG * watch.period[MOST]
            if watch.period[MOST] or watch.period[CAME]:
                if not suspects[owner, feed] and not watch.alarmed:
                    _learn_level(watch, now, elapsed)
                gain = -np.expm1(-elapsed / (12 * HOUR))
                watch.rate_weight += (1 - watch.rate_weight) * gain
                rate = watch.period[FEWEST] * DAY / elapsed
                watch.rate += (rate - watch.rate) * gain / watch.rate_weight
            _learn_rhythm(watch, now)
            _set_limits(watch, watches[EVERYONE, feed], now, _ONE_OF_MANY * (owner != EVERYONE))
            if watch.believed and not watch.alarmed:
                watch.believed *= np.exp(-elapsed / (RHYTHM_DAYS * DAY))
            watch.period[:], watch.labels, watch.stale, watch.late = 0, 0, 0, 0


@step
def _learn_level(watch: Any, now: int, elapsed: int) -> None:
    """Anything from the prediction to how events have compared with it so far is in order."""
    level = watch.level
    fade = max(_LEVEL_EVENTS / max(level[CAME], level[MOST], _LEVEL_EVENTS), np.exp(-elapsed / DAY))
    for part in range(len(level)):
        level[part] = level[part] * fade + watch.period[part]
    chance, unknown = np.sqrt(level[CAME]), _UNKNOWN_EVENTS / (level[CAME] + _UNKNOWN_EVENTS)
    watch.low = min((level[CAME] + chance) / (level[FEWEST] + 1), 1.0) * (1 - unknown)
    watch.high = max((level[CAME] - chance) / (level[MOST] + 1), 1.0) * (1 + unknown)
    if (
        watch.heard and now < watch.first_heard + HOUR
    ):  # a new model's first predictions are mere priors
        level[:] = 0


@step
def _learn_rhythm(watch: Any, now: int) -> None:
    """A score that was reached on three of the last days is this sender's habit."""
    today = now // DAY
    changed = today != watch.day
    for day in range(max(watch.day, today - RHYTHM_DAYS) + 1, today + 1):
        watch.rhythm[day % RHYTHM_DAYS] = 0
    watch.day = today
    for j in range(len(RATIOS)):
        peak, age = watch.peaks[j], now - watch.first_heard
        if peak.score > SUSPICIOUS and watch.rate > 0 and watch.heard and age >= HOUR:
            size, changed = (peak.score - SUSPICIOUS) / watch.rate, True
            day = max(peak.start // DAY, today - 3) % RHYTHM_DAYS  # one stretch counts once
            watch.rhythm[day, j] = max(watch.rhythm[day, j], size)
            if watch.limits[j] == np.inf:
                watch.early[j] = max(watch.early[j], size)
        if changed:
            early = watch.early[j] if age < _EARLY else 0.0
            watch.usual[j] = max(_third_largest(watch.rhythm[:, j]), early)
        peak.score = 0.0


@step
def _set_limits(watch: Any, everyone: Any, now: int, least_habit: float) -> None:
    """None holds before the watch has had time to see a rhythm."""
    age = now - watch.first_heard
    if watch.heard < _WARM_PERIODS and not (watch.heard and age >= _LONGEST_WARM_UP):
        return
    for mild, extreme in ((1, 0), (2, 3)):
        habit = least_habit
        for j in (extreme, mild):
            usual = max(watch.usual[j], everyone.usual[j])
            habit = max(habit, _RHYTHM_MARGIN * usual * watch.rate, least_habit)
            watch.limits[j] = SUSPICIOUS + habit if j == extreme or age >= DAY else np.inf
            habit *= _LOG_RATIOS[mild] / _LOG_RATIOS[extreme]  # what the same events score there


@step
def _third_largest(sizes: Array) -> float:
    first = second = third = 0.0
    for size in sizes:
        third = max(third, min(second, size))
        second = max(second, min(first, size))
        first = max(first, size)
    return third
