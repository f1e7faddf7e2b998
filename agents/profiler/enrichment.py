"""Rebuilds, for logs that lack them, the history features that a bidder would have had."""

from collections.abc import Mapping

import numpy as np
import polars as pl
import pyarrow as pa

from agents.joiner.activity import tags_of
from agents.joiner.privacy import pseudonyms_of
from agents.plan import Plan
from agents.profiler.identity.links import Links
from agents.profiler.stage import Profiler
from bidloop_contract.arrays import Array
from bidloop_contract.config.history import LABEL_FEATURE, PAIRS, PREFIX, SEQUENCE
from bidloop_contract.events.kinds import Kind, feature_column
from bidloop_contract.profiles.reading import (
    Reading,
    cohort_token,
    pair_token,
    token,
    verticals_taken_up,
)
from bidloop_contract.profiles.record import to_seconds
from state.profiles import ProfileStore
from streams.activity import Activity
from streams.features import column_of

_ROWS_AT_ONCE = 1 << 14
_SWEPT_AT_ONCE = 1 << 14


class Enricher:
    """A bid sees the activity that was due `lag` before it.

    An event that took longer than `lag` to arrive is taken to have been bid on `lag` before its
    arrival, which bounds how much activity must be held.
    """

    def __init__(self, plan: Plan, store: ProfileStore, links: Links | None = None) -> None:
        assert plan.history and plan.pseudonyms
        self._plan, self._settings, self._pseudonyms = plan, plan.history, plan.pseudonyms
        self._profiler = Profiler(plan.history, store, links)
        self._coming = Activity.none()

    def add(self, activity: Activity) -> None:
        self._coming = Activity.concat([self._coming, activity]).sorted()

    def enrich(self, frames: Mapping[Kind, pl.DataFrame]) -> dict[Kind, pl.DataFrame]:
        """Takes the next frames in order of arrival, once their activity has been added."""
        scored = {kind: f for kind, f in frames.items() if kind != Kind.CONVERSION and len(f)}
        if not scored:
            return dict(frames)
        arrivals = np.sort(np.concatenate([f["received"].to_numpy() for f in scored.values()]))
        starts = np.unique(arrivals[::_ROWS_AT_ONCE]).tolist()
        parts: dict[Kind, list[pl.DataFrame]] = {kind: [] for kind in scored}
        for start, end in zip(starts, [*starts[1:], int(arrivals[-1]) + 1], strict=True):
            self.settle(start - 2 * self._settings.lag)
            for kind, frame in scored.items():
                first, stop = frame["received"].to_numpy().searchsorted([start, end]).tolist()
                if first < stop:
                    parts[kind].append(self._with_history(frame[first:stop]))
        return dict(frames) | {kind: pl.concat(own) for kind, own in parts.items()}

    def settle(self, until: int) -> None:
        """Store the activity that was due by then. No later question may be about before."""
        count = int(self._coming.due.searchsorted(until, side="right"))
        self._profiler.add(self._coming[:count])
        self._coming = self._coming[count:]
        self._profiler.expire(until, min(count, _SWEPT_AT_ONCE) // 4 + 1)

    def _with_history(self, frame: pl.DataFrame) -> pl.DataFrame:
        lag, received = self._settings.lag, frame["received"].to_numpy()
        bid_at = np.clip(frame["time"].to_numpy(), received - lag, received)
        coming = self._coming[: int(self._coming.due.searchsorted(received[-1]))]
        records = self._profiler.as_of(pseudonyms_of(frame, self._pseudonyms), bid_at - lag, coming)
        reading = Reading(self._settings, records, to_seconds(bid_at))
        tags = tags_of(frame, "campaign"), tags_of(frame, column_of(self._plan.joining.vertical))
        found = {
            PREFIX + name: pl.Series(values, nan_to_null=True)
            for name, values in reading.features(*tags).items()
        }
        if SEQUENCE in self._settings.multi_valued:
            found[SEQUENCE] = self._sequences(frame, recent := reading.recent())
            found[PAIRS] = _pairs(verticals_taken_up(recent), tags[1])
        if labels := reading.labels():
            rows, which = np.nonzero(np.transpose([*labels.values()]))
            found[LABEL_FEATURE] = _lists(pl.Series([*labels]), rows, which, len(frame))
        columns = [pl.lit(values).alias(feature_column(name)) for name, values in found.items()]
        if "has_features" in frame:  # features would make a click stand alone
            columns = [pl.when("has_features").then(column) for column in columns]
        return frame.with_columns(columns)

    def _sequences(self, frame: pl.DataFrame, recent: Array) -> pl.Series:
        distinct, which = np.unique(recent[recent > 0], return_inverse=True)
        tokens = pl.Series(map(token, distinct.tolist()), dtype=pl.String)
        lists = _lists(tokens, np.nonzero(recent)[0], which, len(frame))
        if not self._settings.cohort:
            return lists
        columns = [
            name if name == "campaign" else feature_column(name) for name in self._settings.cohort
        ]
        values = [pl.col(c).fill_null("") if c in frame else pl.lit("") for c in columns]
        cohorts = frame.with_columns(cohort=pl.concat_str(values, separator="/"))["cohort"]
        named = {cohort: cohort_token([cohort]) for cohort in cohorts.unique()}
        fresh = pl.concat_list(pl.lit(cohorts).replace_strict(named))
        return pl.select(pl.when(lists.list.len() > 0).then(lists).otherwise(fresh)).to_series()


def _pairs(taken_up: Array, ad_verticals: Array) -> pl.Series:
    rows, places = np.nonzero(taken_up)
    both = taken_up[rows, places] << np.uint64(32) | ad_verticals[rows]
    distinct, which = np.unique(both, return_inverse=True)
    tokens = [pair_token(*divmod(pair, 2**32)) for pair in distinct.tolist()]
    return _lists(pl.Series(tokens, dtype=pl.String), rows, which, len(taken_up))


def _lists(texts: pl.Series, rows: Array, which: Array, count: int) -> pl.Series:
    """A list for each of `count` rows. `rows` is sorted, and says where each item goes."""
    offsets = rows.searchsorted(np.arange(count + 1)).astype(np.int64)
    items = texts.gather(which).to_arrow()
    kind, buffers = pa.large_list(items.type), [None, pa.py_buffer(offsets)]
    return pl.Series(pa.Array.from_buffers(kind, count, buffers, children=[items]))
