"""From profiles to features. Bidders and the backtest both use this, so they cannot differ."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.config.history import HistorySettings
from bidloop_contract.durations import SECOND
from bidloop_contract.profiles.acts import Act, plain_label, tag_of
from bidloop_contract.profiles.record import DAY_S, FREQUENCY_HALF_LIFE_S, TALLIES, VERTICALS
from bidloop_contract.profiles.rules import Rule

_AGES = {"hour": 3600, "day": DAY_S, "earlier": 2**40}
_AGE_LIMITS = np.array(list(_AGES.values()))


class Reading:
    """Profiles as they stand at given times. One that has expired reads as empty."""

    def __init__(self, settings: HistorySettings, records: Array, now_s: Array | int) -> None:
        self._settings, self._records = settings, records
        self._now = np.array(now_s, np.int64, ndmin=1)
        updated = records["updated"]
        idle = np.maximum(self._now - updated, 0)
        self.known = (updated > 0) & (idle <= settings.expire_after // SECOND)
        half_lives = [*(horizon / SECOND for horizon in settings.horizons), FREQUENCY_HALF_LIFE_S]
        self._fading = np.exp2(-idle[:, None] / half_lives) * self.known[:, None]

    def features(self, campaigns: Array, verticals: Array) -> dict[str, Array]:
        """The measures that the models see, for an ad of these tags each. NaN is unknown.

        One record can be read for many ads.
        """
        chosen = self._measures(campaigns, verticals)[self._settings.numeric_places]
        known = np.where(self.known & (chosen < np.inf), chosen, np.nan).astype(np.float32)
        return dict(zip(self._settings.numeric, known, strict=True))

    def measure(self, name: str, of: str | None = None) -> Array:
        """As in a rule: `of` is a vertical, or for the frequency a campaign."""
        tags = np.full(len(self._records), tag_of(of), np.uint32)
        name = name if of is None or name == "frequency" else f"vertical_{name}"
        values: Array = self._measures(tags, tags)[self._settings.measures.index(name)]
        return values

    def totals(self) -> Array:
        """[n, horizons, tallies]"""
        return np.asarray(self._records["totals"] * self._fading[:, :-1, None])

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
        return np.asarray(passed & self.known)

    def labels(self) -> dict[str, Array]:
        """Who has each of the labels that the models see."""
        return {name: self.has(name) for name in (*self._settings.labels, *self._settings.imported)}

    def recent(self) -> Array:
        """[n, RECENT]: a number for each recent event, newest first, then zeros. See `token`."""
        time, act, vertical = self._records["recent"].astype(np.int64).transpose(2, 0, 1)
        age = self._now[:, None] - time
        codes = (act + 1) << 40 | _AGE_LIMITS.searchsorted(age) << 32 | vertical
        codes *= (time > 0) & (age * SECOND <= self._settings.expire_after)
        order = np.lexsort([-codes, -time], axis=1)
        return np.asarray(codes[np.arange(len(codes))[:, None], order])

    def _measures(self, campaigns: Array, verticals: Array) -> Array:
        """[measures, n] in the settings' order. All at once, which for one bid is far quicker."""
        records, fading = self._records, self._fading
        count, half = len(campaigns), len(TALLIES) * len(self._settings.horizons)
        by_vertical = records["by_vertical"].reshape(len(records), VERTICALS, half)
        own = (records["verticals"] == verticals[:, None])[:, None].astype(np.float32) @ by_vertical
        found = np.empty((len(self._settings.measures), count))
        counts = found[: 2 * half].reshape(2, len(TALLIES), len(self._settings.horizons), count)
        counts[0] = records["totals"].T
        counts[1] = own.reshape(count, *records["totals"].shape[1:]).T
        counts *= fading.T[:-1]
        last = records["last"].T
        found[-4:-1] = np.where((last > 0) & self.known, np.maximum(self._now - last, 0), np.inf)
        seen = records["frequency"] * (records["campaigns"] == campaigns[:, None])
        found[-1] = seen.sum(axis=1) * fading[:, -1]
        return found

    def _was_given(self, label: str) -> Array:
        given: Array = (self._records["labels"] == tag_of(plain_label(label))).any(
            axis=1
        ) & self.known
        return given


@lru_cache(maxsize=4096)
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
