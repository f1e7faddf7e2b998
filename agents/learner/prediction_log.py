"""Each prediction as it was made, kept until its labels close. Metrics rest on these."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import VIEW_SAMPLE, GoalHead, Goals
from bidloop_contract.events.kinds import Kind
from state.open_index import OpenIndex
from streams.examples import Examples, RowType, head_tag, is_sampled


def prediction_columns(goals: Goals) -> tuple[str, ...]:
    served = (f"served_{name}" for name in goals.predicted)
    return (*goals.predicted, *served, "incumbent_p_click", "incumbent_p_conversion")


def expected_by_bucket(head: GoalHead, entries: Array, keys: Array) -> Array:
    """[n, K]: how many conversions each entry stands for in a bucket, if it gets that far."""
    chances: Array = -np.expm1(-entries[head.name])
    if head.of_views:
        return np.where(is_sampled(keys)[:, None], VIEW_SAMPLE * chances, 0)
    return chances


class PredictionLog:
    """An entry has `scored_at`, `predictions` in the order of `prediction_columns`, and under the
    name of each goal head its hazards. It passes from an impression down its funnel."""

    def __init__(self, plan: Plan) -> None:
        self._heads = plan.goals.heads if Kind.CONVERSION in plan.kinds else ()
        numbers = [("predictions", len(prediction_columns(plan.goals)))]
        numbers += [(head.name, len(head.edges)) for head in self._heads]
        self.entry = np.dtype([("scored_at", "<i8"), *((n, "<f4", (k,)) for n, k in numbers)])
        self._unknown = np.zeros(1, self.entry)
        for name, _ in numbers:
            self._unknown[name] = np.nan
        self._raw = np.dtype((np.void, self.entry.itemsize))  # copied whole, not field by field
        self._lives = {"impressions": plan.join.click_window, "clicks": 0}
        for head in self._heads:
            self._lives[_parents(head)] = max(self._lives.get(_parents(head), 0), head.closes[-1])
        self._open = {name: OpenIndex(self._raw) for name in self._lives}

    def record(self, rows: Examples, scored: Array, entries: Array) -> None:
        """Keep an entry for each of the `scored` positions, and pass entries on."""
        shown = np.flatnonzero(rows.row_type[scored] == RowType.IMPRESSION)
        raw = entries.view(self._raw)
        self._add("impressions", rows, scored[shown], raw.take(shown))
        if "views" in self._open:
            shown = shown[is_sampled(rows.key[scored[shown]])]
            self._add("views", rows, scored[shown], raw.take(shown))

        def pass_on(source: str, target: str, opens: Array) -> None:
            if len(positions := np.flatnonzero(opens)):
                kept = self._recall(source, rows, positions).view(self._raw)
                own = np.isin(positions, scored, kind="table")
                kept[own] = raw[scored.searchsorted(positions[own])]
                self._add(target, rows, positions, kept)

        clicks = (rows.row_type == RowType.CLICK) | (rows.row_type == RowType.LONE_CLICK)
        pass_on("impressions", "clicks", clicks & rows.observable & bool(self._heads))
        for head in self._heads:
            if f"after.{head.goal}" in self._open and not head.of_views:
                tags = [head_tag(own) for own in self._heads if own.goal == head.goal]
                reaches = (rows.row_type == RowType.CONVERSION) & np.isin(rows.head, tags)
                pass_on(_parents(head), f"after.{head.goal}", reaches)

    def of_impressions(self, rows: Examples, labels: Array) -> Array:
        return self._recall("impressions", rows, labels)

    def of_parents(self, head: GoalHead, rows: Examples, buckets: Array) -> Array:
        """Of views, only the sampled have predictions."""
        entries = self._recall(_parents(head), rows, buckets)
        if head.of_views:
            entries["scored_at"] = rows.opened[buckets]
        return entries

    def expire(self, clock: int) -> None:
        for name, index in self._open.items():
            index.expire(clock - self._lives[name])

    def state(self) -> dict[str, Any]:
        return {
            name: [index.keys, index.opened, index.notes[: len(index)].view(np.uint8)]
            for name, index in self._open.items()
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, index in self._open.items():
            keys, opened, notes = state[name]
            index.add(keys, opened)
            index.notes[: len(keys)] = notes.view(self._raw)

    def _recall(self, name: str, rows: Examples, positions: Array) -> Array:
        index, opened = self._open[name], rows.opened[positions]
        found = index.find(rows.key[positions], opened, opened)
        entries: Array = index.notes.take(found).view(self.entry)
        entries[found < 0] = self._unknown  # as after an operator has accepted a loss
        return entries

    def _add(self, name: str, rows: Examples, positions: Array, entries: Array) -> None:
        index = self._open[name]
        index.add(rows.key[positions], rows.due[positions])
        index.notes[len(index) - len(positions) : len(index)] = entries


def _parents(head: GoalHead) -> str:
    return "views" if head.of_views else f"after.{head.after}" if head.after else "clicks"
