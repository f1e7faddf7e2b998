"""Finds the pairs of fields that deserve a cross, and drops the crosses that no longer earn."""

import copy
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from agents.learner.samples import Latest
from agents.plan import Plan
from agents.settings.features import MAX_SLOTS
from bidloop_contract.arrays import Array
from online_models.carry_over import carry_over
from online_models.crosses import Residuals, Shadow, thinned
from online_models.funnel import Funnel
from online_models.heads import Batch, HeadScores
from online_models.kalman import WEIGHT
from online_models.layout import Field, IndexSource

_FEWEST_ROWS, _MOST_ROWS, _MOST_CELLS = 1024, 65_536, 2**21
"""Of a head's sample. With many fields it is shorter."""
_PAIRS_AT_ONCE = 300
_LEAST_NATS, _LEAST_SHARE = 10.0, 0.002
"""What a pair must gain: far more than chance gives, and this share of the sample's loss."""
_TO_STAY = 0.25
"""A cross stays while it earns this part of that share, or half of what one that waits would."""
_SEEN, _NEXT_SEARCH = range(2)


class CrossSearch:
    def __init__(self, plan: Plan, funnel: Funnel) -> None:
        self._layout, self._features, self._funnel = plan.layout, plan.features, funnel
        width, numbers = len(plan.layout.columns), np.empty(0, np.float32)
        # Within a sample, the hour and the weekday cannot be told from a passing change.
        fields = [f for f in plan.layout.fields if f.width == 1 and f.source <= IndexSource.NUMBER]
        named = [set(field.parts) for field in plan.layout.having(IndexSource.CROSS)]
        pairs = combinations([field.name for field in fields], 2)
        taken = {field.name for field in plan.layout.fields}
        self._pairs = [p for p in pairs if set(p) not in named and "*".join(p) not in taken]
        room = (MAX_SLOTS - plan.layout.slot_count) // (plan.features.size + 2)
        self._most = min(plan.features.found_crosses, room)
        heads = funnel.own_chances() if self._pairs else {}
        self._full = min(_MOST_ROWS, _MOST_CELLS // width)
        none = Residuals(np.empty((0, width), np.int32), numbers, numbers)
        self._samples = {name: Latest(none, self._full) for name in heads}
        self._counts = {name: [0, _FEWEST_ROWS] for name in heads}
        self._turn = 0
        self._found: dict[str, dict[str, Any]] = {}

    def add(self, name: str, batch: Batch, scores: HeadScores) -> None:
        """What a head has just learned."""
        if (
            self._most
            and name in self._samples
            and scores.labels is not None
            and len(scores.learned)
        ):
            head = self._funnel.own_chances()[name]
            kept, odds = thinned(head.link, scores.before, scores.labels, head.loss.keep_negatives)
            slots = self._funnel.slots_of(batch, scores.learned[kept])
            self._samples[name].add(Residuals(slots, odds, scores.labels[kept]))
            self._counts[name][_SEEN] += len(kept)

    def upkeep(self, clock: int) -> None:
        """Searches grow rarer while they change nothing."""
        if len(self._funnel.found) > self._most:  # a worker was started with a lower limit
            rows = max((own.rows() for own in self._samples.values()), key=len)
            self._change([*self._funnel.found[: self._most]], rows)
        for name, counts in self._counts.items():
            if (seen := counts[_SEEN]) >= counts[_NEXT_SEARCH]:
                counts[_NEXT_SEARCH] = seen + min(max(seen // 2, _FEWEST_ROWS), 3 * self._full)
                self._search(name, clock)

    def found(self) -> list[dict[str, Any]]:
        """Each cross in use: when and for which head it was found, and its gain on so many rows."""
        return [{"name": f.name, **self._found[f.name]} for f in self._funnel.found]

    def take_over(self, old: "CrossSearch") -> None:
        self._found = dict(old._found)

    def allowed(self, old: Funnel) -> list[Field]:
        """Those of the crosses found under other settings that mean the same under these."""
        kept = {field.name for _, field in self._layout.kept_from(old.table.layout)}
        pairs = {frozenset(pair) for pair in self._pairs if kept.issuperset(pair)}
        crosses = [cross for cross in old.found if frozenset(cross.parts) in pairs]
        return crosses[: self._most]

    def state(self) -> dict[str, Any]:
        samples = {name: own.rows().arrays() for name, own in self._samples.items()}
        return {
            "samples": samples,
            "counts": self._counts,
            "turn": self._turn,
            "found": self._found,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._turn, self._found = state["turn"], state["found"]
        for name in self._samples.keys() & state["samples"].keys():
            self._samples[name].reset(Residuals(**state["samples"][name]))
            self._counts[name] = state["counts"][name]

    def _search(self, name: str, clock: int) -> None:
        rows, found = self._samples[name].rows(), self._funnel.found
        shadow = Shadow.of(rows)
        gains = {pair: shadow.gain(*self._columns(pair)) for pair in self._candidates(rows)}
        best = max(gains, key=gains.__getitem__, default=None)
        share = gains[best].nats / shadow.loss if best and gains[best].nats > _LEAST_NATS else 0.0
        has_room = len(found) < self._most
        if best and share > _LEAST_SHARE and has_room:
            cross = self._features.cross(best)
            self._found[cross.name] = {
                "time": clock,
                "head": name,
                "gain": share,
                "rows": len(rows),
            }
            self._change([*found, cross], rows)
            self._start(name, rows, shadow, gains[best].variance)
            return
        earned = {cross: self._earned(cross) for cross in found if self._is_ripe(cross, name)}
        weakest = min(earned, key=earned.__getitem__, default=None)
        if weakest and earned[weakest] < max(_TO_STAY * _LEAST_SHARE, share / 2):
            self._change([cross for cross in found if cross != weakest], rows)

    def _candidates(self, rows: Residuals) -> list[tuple[str, str]]:
        """The next few in turn, of the pairs whose fields both vary."""
        varies, taken = (
            (rows.slots != rows.slots[0]).any(axis=0),
            [{*f.parts} for f in self._funnel.found],
        )
        fields = {
            field.name for field, own in zip(self._layout.columns, varies, strict=True) if own
        }
        pairs = [pair for pair in self._pairs if {*pair} not in taken and fields.issuperset(pair)]
        start = self._turn % max(len(pairs), 1)
        self._turn = start + _PAIRS_AT_ONCE
        return [*pairs[start:], *pairs[:start]][:_PAIRS_AT_ONCE]

    def _is_ripe(self, cross: Field, name: str) -> bool:
        """Whether the head that found it has had far more labels since than it took to find it."""
        record = self._found[cross.name]
        finder = record["head"] if record["head"] in self._samples else name
        return finder == name and self._counts[name][_SEEN] >= min(4 * record["rows"], self._full)

    def _earned(self, cross: Field) -> float:
        """The largest share of a head's loss that it would gain, if it had to be found again."""
        funnel, shares = self._funnel, [0.0]
        for name, head in funnel.own_chances().items():
            if len(rows := self._samples[name].rows()) >= _FEWEST_ROWS:
                own = funnel.table.rows_at(self._layout.crossed(cross, rows.slots))
                shadow = Shadow.of(rows).without(head.model.weights.table[own, WEIGHT])
                shares.append(shadow.gain(*self._columns(cross.parts)).nats / shadow.loss)
        return max(shares)

    def _change(self, crosses: list[Field], rows: Residuals) -> None:
        """The residuals so far are those of another model, so the samples start afresh."""
        old = copy.copy(self._funnel)
        carry_over(
            old, self._funnel, old.table.layout.translated(rows.slots, self._layout), crosses
        )
        self._found = {cross.name: self._found[cross.name] for cross in crosses}
        for name, sample in self._samples.items():
            sample.reset()
            self._counts[name] = [0, _FEWEST_ROWS]

    def _start(self, name: str, rows: Residuals, shadow: Shadow, prior: float) -> None:
        """Give a new cross what its shadow weights have learned."""
        cross = self._funnel.found[-1]
        slots, values = np.unique(self._layout.crossed(cross, rows.slots), return_inverse=True)
        known = np.bincount(values) >= self._features.min_count
        self._funnel.start_cross(name, slots[known], shadow.weights(values, prior)[known], prior)

    def _columns(self, pair: tuple[str, ...]) -> Array:
        return np.array([self._layout.column_of(name) for name in pair])
