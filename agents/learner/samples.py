"""The latest rows and labels, which go with each snapshot."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from agents.learner.snapshots import Labelled, Traffic
from agents.plan import Plan
from bidloop_contract.models.outputs import P_CLICK, VALUE, kind_of
from online_models.carry_over import Rebucketing
from streams.columns import Columns

_Rows = TypeVar("_Rows", bound=Columns)
_LEAST_TRAFFIC = 8192
"""So many rows are kept even where nothing is published. A change of the features needs them."""


class Latest(Generic[_Rows]):
    """The last `limit` rows that were added."""

    def __init__(self, empty: _Rows, limit: int) -> None:
        self._empty, self._limit = empty, limit
        self.reset()

    def add(self, rows: _Rows) -> None:
        if len(rows):
            self._parts.append(rows)
            self._count += len(rows)
        if self._count > 2 * self._limit or len(self._parts) > 1000:
            self.rows()

    def rows(self) -> _Rows:
        rows = self._empty.concat(self._parts)[-self._limit :]
        self.reset(rows)
        return rows

    def reset(self, rows: _Rows | None = None) -> None:
        self._parts = [self._empty if rows is None else rows]
        self._count = len(self._parts[0])


class Samples:
    def __init__(self, plan: Plan) -> None:
        self._plan, heads, most = plan, plan.goals.head_names, plan.net.sample
        due, slots = np.empty(0, np.int64), np.empty((0, len(plan.layout.columns)), np.int32)
        number = np.empty(0, np.float32)
        none = Labelled(due, slots, number, number, number, np.empty(0, np.int8))
        traffic = Traffic(due, slots, np.empty((0, len(heads)), np.float32))
        self.traffic = Latest(traffic, most if plan.publish.every else _LEAST_TRAFFIC)
        self._seen = {head: Latest(none, most) for head in heads}
        self._unseen = {head: Latest(none, most) for head in heads if kind_of(head) != VALUE}
        self.gate_is_open = False
        """A snapshot waits for labels that it has not seen."""

    def add(self, head: str, rows: Labelled) -> None:
        self._seen[head].add(rows)
        if self.gate_is_open and head in self._unseen:
            self._unseen[head].add(rows)

    def seen(self) -> dict[str, Labelled]:
        return {head: sample.rows() for head, sample in self._seen.items()}

    def unseen(self) -> dict[str, Labelled]:
        return {head: sample.rows() for head, sample in self._unseen.items()}

    def open_gate(self) -> None:
        self.gate_is_open = True
        for sample in self._unseen.values():
            sample.reset()

    def take_over(self, old: "Samples") -> None:
        """Those of other settings, as far as they mean the same."""
        goals, layout, earlier = self._plan.goals, self._plan.layout, old._plan
        names, seen = {P_CLICK: P_CLICK}, old.seen()
        for was, head in goals.kept_from(earlier.goals):
            names[head.name], buckets = was.name, Rebucketing.of(was, head)
            if not head.of_views and goals.is_plain == earlier.goals.is_plain:
                names[head.value] = was.value
            moved = np.full(len(was.edges), -1, np.int8)
            moved[buckets.nearest[buckets.same]] = np.flatnonzero(buckets.same)
            rows = replace(seen[was.name], bucket=moved[seen[was.name].bucket])
            seen[was.name] = rows[rows.bucket >= 0]
        traffic = old.traffic.rows()
        scores = np.full((len(traffic), len(goals.head_names)), np.nan, np.float32)
        for name, was_name in names.items():
            column = earlier.goals.head_names.index(was_name)
            scores[:, goals.head_names.index(name)] = traffic.scores[:, column]
            slots = layout.translated(seen[was_name].slots, earlier.layout)
            self._seen[name].reset(replace(seen[was_name], slots=slots))
        slots = layout.translated(traffic.slots, earlier.layout)
        self.traffic.reset(Traffic(traffic.due, slots, scores))

    def state(self) -> dict[str, Any]:
        labelled = [{h: r.arrays() for h, r in own.items()} for own in (self.seen(), self.unseen())]
        return {"traffic": self.traffic.rows().arrays(), "samples": labelled}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.traffic.reset(Traffic(**state["traffic"]))
        for own, saved in zip((self._seen, self._unseen), state["samples"], strict=True):
            for head, sample in own.items():
                sample.reset(Labelled(**saved[head]))
