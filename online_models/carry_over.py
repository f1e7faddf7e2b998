"""What the online models keep when their settings change: all that still means the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bidloop_contract.arrays import Array, Bools, Float64s, Int64s
from bidloop_contract.config.goals import GoalHead
from online_models.funnel import Funnel
from online_models.heads import KalmanHead
from online_models.kalman import FACTORS, SHOWN, VARIANCE, WEIGHT
from online_models.layout import Field
from online_models.teacher import Link
from online_models.value.revenue import RevenueModel
from streams.columns import pack_tree, unpack_tree

_MOVED_VARIANCE, _MOVED_UNITS = 0.05, 10.0
"""How sure an offset and a level of revenue are, once their bucket has other edges."""
_SWEEPS, _PRIOR_ROWS = 6, 10.0
_FACTOR_START = 0.3

State = dict[str, Any]


@dataclass(frozen=True)
class Rebucketing:
    """How a head's delay buckets lie over those that it had. Arrays have a row for each new one."""

    shares: Float64s
    """[new, old]: the share of each old bucket's conversions that come in it."""
    nearest: Int64s
    same: Bools

    @classmethod
    def of(cls, old: GoalHead, new: GoalHead) -> Self:
        # Conversions thin out within a bucket, so time counts by its root.
        was, now = (np.sqrt([0, *head.edges]) for head in (old, new))
        overlaps = np.minimum.outer(now[1:], was[1:]) - np.maximum.outer(now[:-1], was[:-1])
        nearest = overlaps.argmax(axis=1)
        same = (now[:-1] == was[nearest]) & (now[1:] == was[nearest + 1])
        return cls(overlaps.clip(0) / np.diff(was), nearest, same)

    @property
    def beyond(self) -> Bools:
        """Those that begin after the old window."""
        found: Bools = self.shares.sum(axis=1) == 0
        return found

    def taken(self, by_bucket: Array, axis: int = 0) -> Array:
        """Each new bucket's items from the nearest old one, and zero beyond."""
        found = by_bucket.take(self.nearest, axis)
        found.swapaxes(0, axis)[self.beyond] = 0
        return found


def carry_over(old: Funnel, new: Funnel, traffic: Array, found: Sequence[Field]) -> None:
    """Start a new funnel from an old one. `traffic` has recent rows, as the old one's slots.

    It gets the `found` crosses.
    """
    state = unpack_tree(pack_tree(old.state()))
    new.lay_out(found)
    saved: dict[object, Any] = dict(zip(old.heads, state["heads"], strict=True))
    heads, models, values = {new.click: (old.click, saved.get(old.click))}, {}, {}
    for was, now in new.goals.kept_from(old.goals) if old.models else ():
        buckets = Rebucketing.of(was, now)
        for before, after in zip(
            old.models[was.name].heads, new.models[now.name].heads, strict=True
        ):
            heads[after] = before, _hazards(saved[before], buckets)
        own = state["models"][was.name]
        at_risk, orders = own["delays"]
        delays = np.array([buckets.taken(at_risk), buckets.shares @ orders])
        models[now.name] = own | {"delays": delays}
        if not now.of_views and type(value := new.values[now.goal]) is type(old.values[was.goal]):
            by_bucket = isinstance(value, RevenueModel)
            values[now.goal] = _value(state["values"][was.goal], buckets, by_bucket)
            head = old.values[was.goal].head
            heads[value.head] = head, _amounts(saved[head], buckets, by_bucket)
    kept = {
        after: (before, own)
        for after, (before, own) in heads.items()
        if isinstance(before, KalmanHead) and isinstance(after, KalmanHead) and own
    }
    states: dict[object, State] = {
        after: _with_factors(own, after) for after, (_, own) in kept.items()
    }
    changed = {"heads": [*map(states.get, new.heads)], "models": models, "values": values}
    new.restore(state | changed | {"outputs": None, "found": [*map(vars, found)]})
    was_rows = old.table.rows_at(traffic)
    rows = new.table.rows_at(new.table.layout.translated(traffic, old.table.layout))
    for after, (before, _) in kept.items() if len(traffic) else ():
        if len(new.table.layout.kept_from(old.table.layout)) < len(old.table.layout.fields) or (
            before.model.factors not in (0, after.model.factors)
        ):
            _make_up_for_loss(after, rows, _effects(before, was_rows))


def _hazards(head: State, buckets: Rebucketing) -> State:
    """A bucket's hazard is the sum of its parts. One beyond the old window starts as unknown."""
    if buckets.same.all() and buckets.shares.shape[1] == len(buckets.same):
        return head
    shared = head["shared"]
    hazards = buckets.shares @ np.exp(np.append(0, shared[1:, WEIGHT] + shared[1:, SHOWN]))
    known, moved = hazards > 0, buckets.taken(shared)
    moved[known, WEIGHT], moved[:, SHOWN] = np.log(hazards[known] / hazards[0]), 0
    moved[~buckets.same, VARIANCE] = moved[~buckets.same, VARIANCE].clip(_MOVED_VARIANCE)
    moved[~known] = 0, 0, -np.inf
    moved[0] = shared[0, WEIGHT] + np.log(hazards[0]), shared[0, VARIANCE], 0
    return head | {"shared": moved, "offsets": buckets.taken(head["offsets"], axis=1)}


def _amounts(head: State, buckets: Rebucketing, by_bucket: bool) -> State:
    shared, offsets = head["shared"], head["offsets"]
    places = _places(buckets) if by_bucket else buckets.nearest
    moved = shared[places]
    moved[1:][places[1:] == 0] = 0, _MOVED_VARIANCE, 0  # that place holds the bias
    moved[0] = shared[0]
    return head | {"shared": moved, "offsets": offsets[:, places]}


def _value(state: State, buckets: Rebucketing, by_bucket: bool) -> State:
    payers = state["payers"] | {"_closed": buckets.taken(state["payers"]["_closed"], axis=1)}
    if not by_bucket:
        return state | {"payers": payers}
    first, later = np.split(state["levels"], [buckets.shares.shape[1]])
    later = buckets.shares[1:, 1:] @ np.nan_to_num(later)
    levels, places = np.append(first[buckets.nearest], later), _places(buckets)
    beyond, same = (np.append(own, own[1:]) for own in (buckets.beyond, buckets.same))
    expected = state["tallies"][places, 1] * ~beyond
    tallies = np.stack([np.nan_to_num(levels) * expected, expected], axis=1)
    tallies[~same] *= _MOVED_UNITS / np.maximum(tallies[~same, :1], _MOVED_UNITS)
    levels[expected == 0] = np.nan
    trust = state["trust"][places] * (levels > 0)
    return state | {"payers": payers, "levels": levels, "tallies": tallies, "trust": trust}


def _places(buckets: Rebucketing) -> Array:
    """A model of revenue has a place for each bucket, and then one more for each but the first."""
    count = buckets.shares.shape[1]
    return np.append(buckets.nearest, (count - 1) + buckets.nearest[1:].clip(min(count - 1, 1)))


def _with_factors(state: Mapping[str, Any], head: KalmanHead) -> State:
    """Factors start afresh if their number changes."""
    table, count, model = state["table"], head.model.factors, head.model
    if table.shape[1] != FACTORS + 2 * count:
        noise = np.random.default_rng(model.seed).standard_normal((len(table), count))
        starts = noise * _FACTOR_START * np.sqrt(model.factor_variance)
        table = np.hstack([table[:, :FACTORS], starts, np.full_like(starts, model.factor_variance)])
    offsets = head.model.weights.offsets
    has_offsets = state["segments"] < len(offsets) * (len(offsets) > 1)
    kept = {name: state[name][has_offsets] for name in ("segments", "offsets")}
    return {**state, **kept, "table": table}


def _effects(head: KalmanHead, rows: Array) -> Array:
    """The part of these rows' scores that their features make."""
    scorer = head.scorer(np.arange(rows.max() + 1))
    effects: Array = scorer.score(rows) - np.nan_to_num(scorer.bias)
    return effects


def _make_up_for_loss(head: KalmanHead, rows: Array, wanted: Array) -> None:
    """A field that is gone, such as the advertiser, held much that those which stay could hold.

    So the weights are fitted to the old scores, column by column, and the mean rate is kept.
    """
    table, shared = head.model.weights.table, head.model.weights.shared
    if np.isnan(shared[0, WEIGHT]):
        return
    gaps = wanted - _effects(head, rows)
    columns = [np.unique(own, return_inverse=True, return_counts=True) for own in rows.T]
    for _ in range(_SWEEPS):
        gaps -= gaps.mean()
        for used, places, counts in columns:
            moves = np.bincount(places, gaps) / (counts + _PRIOR_ROWS)
            moves *= table[used, VARIANCE] > 0
            table[used, WEIGHT] += moves
            gaps -= moves[places]
    link, effects = head.link if head.link is Link.LOGISTIC else Link.LOG, _effects(head, rows)
    rate = link.predict(shared[0, WEIGHT] + wanted).mean()
    for _ in range(_SWEEPS):
        shared[0, WEIGHT] += np.log(rate / link.predict(shared[0, WEIGHT] + effects).mean())
