"""What follows from the watches at the end of a period: alarms, their ends, and beliefs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from agents.learner.guard.alarms import Alarm, patience, ratio_of, surprise
from agents.learner.guard.watches import (
    CAME,
    CLICKS,
    EVERYONE,
    EXTREMES,
    FALLS,
    FEWEST,
    MOST,
    OPEN,
    RATIOS,
    RHYTHM_DAYS,
    RISES,
    SUSPICIOUS,
)
from agents.settings.outage import OutageSettings
from bidloop_contract.arrays import Array
from bidloop_contract.durations import DAY

ADVERTISER, PUBLISHER = 1, 2
"""What a watch is of, beside EVERYONE."""

_MAX_ALARMS = 1000
_LEAST_CHANGE = 0.25
"""The log of a ratio. Anything nearer to the prediction raises no alarm, however sure it is."""
_ORDINARY_CHANGE = math.log(3)
_EVERYONES_LEAD = 2.0
"""Where one advertiser is all of the traffic, the alarm is for everyone."""


class Belief(NamedTuple):
    """A change that has lasted, and that the model is to follow quickly."""

    owner: int
    feed: int
    change: float | None
    """The log of its ratio. None where the events are as many as before, and come later."""


class _Case(NamedTuple):
    owner: int
    start: int
    labels: float
    observed: float
    expected: float
    surprise: float
    """As far as the sender's habit does not explain it."""
    ongoing: bool


class Rulings:
    def __init__(
        self, settings: OutageSettings, name: Callable[[int], tuple[str | None, str | None]]
    ) -> None:
        """`name` gives the field and the value that a watch is of."""
        self._settings, self._name = settings, name
        self.alarms: list[Alarm] = []

    def open_alarms(self) -> list[Alarm]:
        return [alarm for alarm in self.alarms if alarm.end is None]

    def rule(self, watches: Array, kinds: Array, suspects: Array, clock: int) -> list[Belief]:
        """`kinds` says what each watch is of, and `suspects` [n, feeds] which passed a limit."""
        beliefs = []
        for alarm in self.open_alarms():
            beliefs += self._follow(alarm, watches, kinds, clock)
        for feed in np.flatnonzero(suspects.any(axis=0)).tolist():
            owners = np.flatnonzero(suspects[:, feed]).tolist()
            for tests in (FALLS, RISES):
                cases = [case for owner in owners if (case := _case(watches, owner, feed, tests))]
                if cases:
                    beliefs += self._try(cases, watches, kinds, feed, tests, clock)
        ended = [alarm for alarm in self.alarms[:-_MAX_ALARMS] if alarm.end is not None]
        self.alarms = [alarm for alarm in self.alarms if alarm not in ended]
        return beliefs

    def _follow(self, alarm: Alarm, watches: Array, kinds: Array, clock: int) -> list[Belief]:
        watch = watches[alarm.owner, alarm.feed]
        period = watch["period"].tolist()
        expected = period[FEWEST] * watch["low"] if alarm.falls else period[MOST] * watch["high"]
        if alarm.most_per_label:
            expected = min(expected, alarm.most_per_label * watch["labels"])
        recovered = alarm.follow(period[CAME], float(expected), float(watch["stale"]), clock)
        alarm.late += float(watch["late"])
        watch["stale_before"] = alarm.until
        case = _Case(alarm.owner, alarm.start, 0.0, alarm.observed, alarm.expected, 0.0, True)
        lasted = self._has_lasted(case, watch, alarm.feed, kinds, alarm.until)
        alarm.believed = lasted and not recovered
        if not recovered and not alarm.believed:
            return []
        alarm.end, watch["alarmed"] = clock, False
        _restart(watches, [alarm.owner], alarm.feed, slice(None))
        if alarm.believed:
            return [_believe(case, watches, kinds, alarm.feed)]
        if self._is_batch(alarm):
            alarm.believed = True
            days = (clock // DAY - np.arange(3)) % RHYTHM_DAYS
            watch["rhythm"][days] = watch["usual"] = watch["rhythm"][days].max(axis=0)
            return [Belief(alarm.owner, alarm.feed, None)]
        # Losses and bots are no habit, however often they come. Bursts of conversions can be.
        if not alarm.was_delay and (alarm.falls or alarm.feed == CLICKS):
            days = np.arange(alarm.start // DAY, clock // DAY + 1) % RHYTHM_DAYS
            watch["rhythm"][days, EXTREMES] = 0
        return []

    def _is_batch(self, alarm: Alarm) -> bool:
        """One backlog straight after another: the sender now uploads its conversions in batches."""
        return (
            alarm.feed != CLICKS
            and alarm.was_delay
            and any(
                (other.owner, other.feed, other.was_delay) == (alarm.owner, alarm.feed, True)
                and other.start < alarm.start
                and alarm.start - other.until < (alarm.until - alarm.start) / 2
                for other in self.alarms
            )
        )

    def _try(
        self, cases: list[_Case], watches: Array, kinds: Array, feed: int, tests: slice, clock: int
    ) -> list[Belief]:
        """One accident shows in several watches. Only those of the likeliest kind answer for it."""
        latitudes = watches["low" if tests == FALLS else "high"][:, feed]

        def likelihood(case: _Case) -> float:
            predicted = case.expected / max(latitudes[case.owner], 1e-9)
            return surprise(case.observed, predicted) + _EVERYONES_LEAD * (case.owner == EVERYONE)

        likeliest = max(cases, key=likelihood)
        others = [case.owner for case in cases if kinds[case.owner] != kinds[likeliest.owner]]
        beliefs, settled = [], False
        for case in cases:
            watch, change = watches[case.owner, feed], _change(case)
            if case.owner in others:
                continue
            if case.ongoing and self._has_lasted(case, watch, feed, kinds, clock):
                beliefs.append(_believe(case, watches, kinds, feed))
                _restart(watches, [case.owner], feed, tests)
            elif case.surprise >= self._settings.missing and abs(change) >= _LEAST_CHANGE:
                self._raise(case, watch, feed, clock)
            else:
                continue
            settled = True
        if settled and likeliest.owner == EVERYONE:
            _restart(watches, np.arange(1, len(watches)), feed, tests)
        elif settled:
            _restart(watches, [EVERYONE, *others], feed, tests)
        return beliefs

    def _raise(self, case: _Case, watch: np.void, feed: int, clock: int) -> None:
        field, segment = self._name(case.owner)
        seen = case.start, clock, case.observed, case.expected
        alarm = Alarm(case.owner, feed, field, segment, *seen, clock, late=float(watch["late"]))
        if feed == CLICKS and not alarm.falls:
            alarm.most_per_label = case.expected / case.labels
        self.alarms.append(alarm)
        watch["alarmed"], watch["doubted_since"], watch["stale_before"] = True, case.start, clock

    def _has_lasted(self, case: _Case, watch: np.void, feed: int, kinds: Array, until: int) -> bool:
        change, before = _change(case), float(watch["believed"])
        undoes = change * before < 0 and abs(change) < 1.5 * abs(before)
        # A new ad or a sale does this to an advertiser. Only missing orders are doubted there.
        ordinary = abs(change) < _ORDINARY_CHANGE and (feed == CLICKS or change > 0)
        if undoes or (ordinary and kinds[case.owner] == ADVERTISER):
            return True
        known_for = case.start - int(watch["first_heard"])
        surely = max(abs(change) - 1 / math.sqrt(max(case.observed, case.expected, 1)), 0)
        return until - case.start >= min(patience(surely, self._settings.longest), known_for)


def _case(watches: Array, owner: int, feed: int, tests: slice) -> _Case | None:
    """The stretch with the most evidence, among the tests that passed their limits."""
    watch, cases = watches[owner, feed], []
    for test in range(len(RATIOS))[tests]:
        start, labels, observed, expected, score = watch["peaks"][test].tolist()
        if score > (limit := float(watch["limits"][test])) and not watch["alarmed"]:
            # So many events more or fewer are this sender's habit.
            habit = (limit - SUSPICIOUS) / abs(math.log(RATIOS[test]))
            if RATIOS[test] < 1:
                evidence = surprise(min(observed + habit, expected), expected)
            else:  # a few events in one instant are no flood
                evidence = surprise(observed, min(expected + habit + 1, observed))
            ongoing = watch["tests"][test]["score"] > max(limit, score - SUSPICIOUS / 2)
            cases.append(_Case(owner, start, labels, observed, expected, evidence, ongoing))
    return max(cases, key=lambda case: case.surprise, default=None)


def _change(case: _Case) -> float:
    return math.log(ratio_of(case.observed, case.expected))


def _believe(case: _Case, watches: Array, kinds: Array, feed: int) -> Belief:
    """Predictions made before it stay off for a while, in each watch that shares the traffic."""
    change, watches = _change(case), watches[:, feed]
    share = min(watches["rate"][case.owner] / max(watches["rate"][EVERYONE], 1e-9), 1.0)
    shares = np.where(kinds == kinds[case.owner], 0, share)
    shares[case.owner] = 1
    # A fall shows only by and by, so it may well be deeper than it has been on average.
    factors = 1 + shares * math.expm1(2 * change if change < 0 else change)
    watches["low" if change < 0 else "high"] *= factors
    watches["level"][:, CAME] *= factors
    before = watches["believed"]
    before[:] = np.where((before * change < 0) & (shares == 1), 0, before + shares * change)
    return Belief(case.owner, feed, change)


def _restart(watches: Array, owners: list[int] | Array, feed: int, tests: slice) -> None:
    """Drop these tests' evidence, in those of the watches that have no alarm."""
    calm = np.asarray(owners, np.intp)[~watches["alarmed"][owners, feed]]
    for name in ("tests", "peaks"):
        watches[name]["score"][calm, feed, tests] = 0
    left = watches["tests"][calm, feed]
    passed = left["score"] > watches["limits"][calm, feed]
    watches["doubted_since"][calm, feed] = np.where(passed, left["start"], OPEN).min(axis=1)
