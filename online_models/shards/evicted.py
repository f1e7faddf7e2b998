"""The learner's side of the parameter servers: rows leave the working set, and come back.

A row is stored as what the labels alone say: precisions without the prior's, and means times
precisions. So it comes back under its field's prior of that day, and no sweep need visit it.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from bidloop_contract.arrays import Array
from online_models.heads import KalmanHead
from online_models.kalman import SWEPT, VARIANCE, WEIGHT
from online_models.shards.runs import FACTS, Part, Run, matches
from online_models.shards.server import MOST_SHARDS, Hold, Pull, Push, RunEntry, Servers
from online_models.slot_table import SWEEPS_TO_FORGET, SlotTable
from online_models.worth import priors_by_field
from streams.hashing import mix
from streams.kernels import kernel

_FEWEST_SHARDS, _WORKING_SET_A_SHARD = 4, 15_625
"""Each shard has a fixed cost in every request, so a small working set starts with fewer."""
_MERGED_AT_ONCE = 6


class Bounds(NamedTuple):
    """In values."""

    working_set: int
    capacity: int


class EvictedRows:
    """A value that has come back leaves its old row behind, which its next eviction replaces."""

    def __init__(self, servers: Servers, table: SlotTable, heads: Sequence[KalmanHead]) -> None:
        self._servers, self._table, self._heads = servers, table, heads
        self.shards: list[list[RunEntry]] = []
        """Each one's runs, oldest first."""
        self.digest = b""
        """Of every row that was ever evicted."""
        self.shed = self._sweeps = 0
        self._pulled: list[tuple[Array, Run]] = []

    def __len__(self) -> int:
        return sum(run.values for runs in self.shards for run in runs)

    def asking(self) -> Callable[[Array, Array], Array] | None:
        """For `SlotTable.look_up`. Call `bring_back` after it."""
        return self._pull if any(self.shards) else None

    def bring_back(self) -> None:
        """Fill the rows that the pulled keys have been given."""
        pulled, self._pulled = self._pulled, []
        for keys, run in pulled:
            rows = self._table.rows_with(keys)
            for head in self._heads:
                self._fill(head, rows, run.parts)

    def add(self, rows: Array, worth: Array, bounds: Bounds) -> None:
        table = self._table
        keys = self._stored_keys(table.key_of[rows], fields := table.fields_of(rows))
        order = np.argsort(keys)
        learned = [head.model.weights.table[rows, VARIANCE][order] > 0 for head in self._heads]
        rows, fields, facts, parts = rows[order], fields[order], np.zeros(len(rows), FACTS), {}
        facts["sweep"] = self._sweeps - table.ages[rows].astype(np.int32)
        facts["sightings"] = np.ldexp(table.sightings[rows], table.ages[rows])
        facts["worth"] = worth[order]
        for head, own in zip(self._heads, learned, strict=True):
            at, priors = np.flatnonzero(own).astype(np.int32), priors_by_field(table, head)
            for name, (weights, kind) in head.parts().items():
                told = np.empty((len(at), weights.shape[1]), np.float32)
                _without_prior(weights, rows[at], priors[fields[at], kind], told)
                parts[name] = Part(at, _shortened(told) if kind else told)
        run = Run(keys[order], facts, parts)
        self.digest = hashlib.sha256(self.digest + run.to_bytes()).digest()
        count = min(max(bounds.working_set // _WORKING_SET_A_SHARD, _FEWEST_SHARDS), MOST_SHARDS)
        self.shards = self.shards or [[] for _ in range(count)]
        self._push(run, bounds.capacity // len(self.shards))

    def sweep(self) -> None:
        self._sweeps += 1
        self.shards = [[run for run in runs if run.sweep > self._stale] for runs in self.shards]

    def state(self) -> dict[str, Any]:
        counts = [self.shed, self._sweeps]
        return {"shards": self.shards, "digest": self.digest.hex(), "counts": counts}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.shards = [[RunEntry(*run) for run in runs] for runs in state["shards"]]
        self.digest, (self.shed, self._sweeps) = bytes.fromhex(state["digest"]), state["counts"]

    @property
    def _stale(self) -> int:
        return self._sweeps - SWEEPS_TO_FORGET - 1

    def _stored_keys(self, keys: Array, fields: Array) -> Array:
        """A field of another size has other values under the same keys."""
        return mix(keys, np.array([field.size for field in self._table.layout.fields])[fields])

    def _by_shard(self, keys: Array) -> list[tuple[int, slice]]:
        firsts = np.arange(len(self.shards), dtype=np.uint64) * np.uint64(2**64 // len(self.shards))
        bounds = pairwise([*keys.searchsorted(firsts).tolist(), len(keys)])
        return [(shard, slice(*own)) for shard, own in enumerate(bounds) if own[0] < own[1]]

    def _pull(self, keys: Array, fields: Array) -> Array:
        wanted, first, places = np.unique(self._stored_keys(keys, fields), True, True)
        requests = {
            shard: Pull([run.name for run in self.shards[shard]], wanted[own], self._stale)
            for shard, own in self._by_shard(wanted)
            if self.shards[shard]
        }
        run = Run.merged([*self._servers.ask(requests).values()])
        found = matches(wanted, run.keys)[1]
        self._pulled.append((keys[first[found]], run))
        sightings = np.full(len(wanted), np.nan, np.float32)
        sightings[found] = np.ldexp(run.facts["sightings"], run.facts["sweep"] - self._sweeps)
        return sightings[places]

    def _push(self, run: Run, most: int) -> None:
        parts, requests = {name for head in self._heads for name in head.parts()}, {}
        for shard, own in self._by_shard(run.keys):
            runs, rows = self.shards[shard], run.take(np.arange(own.start, own.stop))
            kept, level = len(runs), 0
            while [r.level for r in runs[:kept][1 - _MERGED_AT_ONCE :]].count(level) == (
                _MERGED_AT_ONCE - 1
            ):
                kept, level = kept + 1 - _MERGED_AT_ONCE, level + 1
            if sum(r.values for r in runs) + len(rows) > most:
                kept, level = 0, max((r.level for r in runs), default=0) + 1
            names = [r.name for r in runs[kept:]]
            requests[shard] = Push(names, rows, level, self._stale, parts, most)
        for shard, (entry, shed) in self._servers.ask(requests).items():
            runs = self.shards[shard]
            self.shards[shard] = [*runs[: len(runs) - len(requests[shard].runs)], entry]
            self.shed += shed

    def _fill(self, head: KalmanHead, rows: Array, stored: Mapping[str, Part]) -> None:
        """A part that the head did not have then starts at its prior."""
        own = head.parts()
        if not (linear := stored.get(next(iter(own)))):
            return
        rows = rows[linear.at]
        priors, admitted = priors_by_field(self._table, head)[self._table.fields_of(rows)], rows > 0
        for name, (weights, kind) in own.items():
            told = np.zeros((len(rows), weights.shape[1]), np.float32)
            if part := stored.get(name):
                told[linear.at.searchsorted(part.at)] = (
                    _lengthened(part.rows) if kind else part.rows
                )
            pulls, precisions = np.hsplit(told, 2)
            variances = 1 / (precisions + 1 / priors[:, kind, None])
            weights[rows[admitted]] = np.hstack([pulls * variances, variances])[admitted]
        head.model.weights.notes[rows, SWEPT] = head.model.weights.table[rows, WEIGHT]


@kernel
def _without_prior(weights: Array, rows: Array, priors: Array, told: Array) -> None:
    count = weights.shape[1] // 2
    for at, row in enumerate(rows):
        for k in range(count):
            precision = 1 / weights[row, count + k]
            told[at, k] = weights[row, k] * precision
            told[at, count + k] = max(precision - 1 / priors[at], 0)


def _shortened(numbers: Array) -> Array:
    """As bfloat16, whose two or three digits are all that a rare value's factors deserve."""
    return ((numbers.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def _lengthened(numbers: Array) -> Array:
    return (numbers.astype(np.uint32) << 16).view(np.float32)


def runs_in_use(stores: Iterable[EvictedRows]) -> dict[int, Hold]:
    names: list[set[str]] = [set() for _ in range(MOST_SHARDS)]
    for store in stores:
        for own, runs in zip(names, store.shards, strict=False):
            own.update(run.name for run in runs)
    return dict(enumerate(map(Hold, names)))
