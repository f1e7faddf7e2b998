"""From profiles to features. Bidders and the backtest both use this, so they cannot differ."""

from collections.abc import Sequence

import numpy as np

from streams.activity import Act, plain_label, tag_of
from streams.columns import Array
from streams.durations import SECOND, format_duration
from streams.profiles.record import DAY_S, FREQUENCY_HALF_LIFE_S, TALLIES
from streams.profiles.rules import Rule
from streams.profiles.settings import RECENCIES, HistorySettings

_AGES = {"hour": 3600, "day": DAY_S, "earlier": 2**40}


class Reading:
    """Profiles as they stand at given times. One that has expired reads as empty."""

    def __init__(self, settings: HistorySettings, records: Array, now_s: Array | int) -> None:
        self._settings, self._records = settings, records
        self._now = np.broadcast_to(np.asarray(now_s, np.int64), len(records))
        self._idle = np.maximum(self._now - records["updated"], 0)
        self.known = (records["updated"] > 0) & (self._idle * SECOND <= settings.expire_after)
        self._fading = {
            format_duration(horizon): (at, self._faded(horizon / SECOND))
            for at, horizon in enumerate(settings.horizons)
        }

    def features(self, campaigns: Array, verticals: Array) -> dict[str, Array]:
        """The measures that the models see, for an ad of these tags each. NaN is unknown.

        One record can be read for many ads.
        """
        found = {}
        for name in self._settings.numeric:
            of = campaigns if name == "frequency" else verticals
            values = self._measure(name.removeprefix("vertical_"), of, name.startswith("vertical_"))
            found[name] = np.where(self.known & (values < np.inf), values, np.nan).astype("f4")
        return found

    def measure(self, name: str, of: str | None = None) -> Array:
        """As in a rule: `of` is a vertical, or for the frequency a campaign."""
        return self._measure(name, np.array([tag_of(of)], np.uint32), of is not None)

    def views_today(self) -> Array:
        """[n, CAMPAIGNS]: since midnight UTC, of each of the record's `campaigns`."""
        today = self._records["today"]
        views: Array = (today & 0xFFFF) * (today >> 16 == self._now[:, None] // DAY_S)
        return views

    def has(self, label: str) -> Array:
        """Whether each has a label, by a rule of the config or because it was given."""
        rule = self._settings.rules.get(label)
        return self.passes(rule, by_rules=False) if rule else self._was_given(label)

    def passes(self, rule: Rule, *, by_rules: bool = True) -> Array:
        passed: Array = rule.holds(self.measure, self.has if by_rules else self._was_given)
        return passed & self.known

    def labels(self) -> dict[str, Array]:
        """Who has each of the labels that the models see."""
        return {name: self.has(name) for name in (*self._settings.labels, *self._settings.imported)}

    def recent(self) -> Array:
        """[n, RECENT]: a number for each recent event, newest first, then zeros. See `token`."""
        time, act, vertical = self._records["recent"].astype(np.int64).transpose(2, 0, 1)
        age = self._now[:, None] - time
        codes = (act + 1) << 40 | np.searchsorted(list(_AGES.values()), age) << 32 | vertical
        codes *= (time > 0) & (age * SECOND <= self._settings.expire_after)
        return np.asarray(np.take_along_axis(codes, np.lexsort([-codes, -time], axis=1), axis=1))

    def _measure(self, name: str, of: Array, by_vertical: bool) -> Array:
        records = self._records
        if name in RECENCIES:
            last = records["last"][:, RECENCIES.index(name)]
            return np.where((last > 0) & self.known, np.maximum(self._now - last, 0), np.inf)
        if name == "frequency":
            counts = (records["frequency"] * (records["campaigns"] == of[:, None])).sum(axis=1)
            return np.asarray(counts * self._faded(FREQUENCY_HALF_LIFE_S))
        tally, _, span = name.partition("_")
        horizon, fading = self._fading[span]
        if by_vertical:
            counts = records["by_vertical"][:, :, horizon, TALLIES.index(tally)]
            return np.asarray((counts * (records["verticals"] == of[:, None])).sum(axis=1) * fading)
        return np.asarray(records["totals"][:, horizon, TALLIES.index(tally)] * fading)

    def _was_given(self, label: str) -> Array:
        given: Array = (self._records["labels"] == tag_of(plain_label(label))).any(
            axis=1
        ) & self.known
        return given

    def _faded(self, half_life_s: float) -> Array:
        return np.asarray(np.exp2(-self._idle / half_life_s) * self.known)


def token(code: int) -> str:
    """A recent event as the models' input.

    >>> token((Act.CLICK + 1) << 40 | 1 << 32 | tag_of("shoes"))
    'click-day-14cf8197'
    """
    return f"{Act((code >> 40) - 1).name.lower()}-{[*_AGES][code >> 32 & 0xFF]}-{code % 2**32:08x}"


def verticals_taken_up(recent: Array) -> Array:
    """Of `Reading.recent`, the tag of each click's and conversion's vertical, and else 0."""
    return np.where(recent >> 40 > Act.VIEW + 1, recent % 2**32, 0).astype(np.uint64)


def pair_token(event_vertical: int, ad_vertical: int) -> str:
    """One weight for "clicked on this, is shown that" learns far sooner than factors do."""
    return f"{event_vertical:08x}-{ad_vertical:08x}"


def cohort_token(values: Sequence[str]) -> str:
    """What stands in the sequence of a user who has no events."""
    return f"new-{tag_of('/'.join(values)):08x}"
