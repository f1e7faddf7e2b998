"""The recorder: the learner's rows in, closed labels beside their predictions out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from agents.learner.feedback import is_scored
from agents.learner.steps import Work, prediction_columns
from agents.plan import Plan
from agents.recorder import tables
from agents.recorder.serving import Serving
from bidloop_contract.arrays import Array, whole
from bidloop_contract.config.goals import GoalHead
from bidloop_contract.store import Store
from state.prediction_log import PredictionLog
from streams.examples import Examples, RowType, head_tag
from streams.features import CAMPAIGN
from streams.interleaving import by_opening
from streams.kafka.partitioning import partition_of_hashes
from streams.named_columns import concatenate, taken

IMPRESSIONS, CLICKS = "impressions", "clicks"
_FACTS = [("key", "<u8"), *((name, "<i8") for name in ("opened", "time", "scored_at"))]
_FACTS += [("price", "<f4"), ("version", "<i4"), ("served_version", "<i4")]


class Recorder:
    """An auction's entry passes down its funnel: from the impression to the click, and from there
    to each step that another follows. It takes up whatever the store holds."""

    def __init__(self, plan: Plan, store: Store, serving: Serving | None = None) -> None:
        self._plan, self._store, self._serving = plan, store, serving or Serving()
        served = [f"served_{name}" for name in plan.goals.predicted]
        names = *prediction_columns(plan), *served, *tables.INCUMBENT
        self._numbers = np.dtype([(name, "<f4") for name in names])
        self._widths = dict.fromkeys(tables.TEXTS, 4)
        self._lives = {IMPRESSIONS: max(plan.join.memory, plan.join.click_window), CLICKS: 0}
        for head in plan.converting:
            name = self._parents(head)
            self._lives[name] = max(self._lives.get(name, 0), head.closes[-1])
        self._logs = {
            name: PredictionLog(store, f"log/{name}/".encode(), self._record())
            for name in self._lives
        }
        self.scored = np.empty(0, self._record())
        """The entries of the last work's new auctions."""

    def take(self, work: Work) -> dict[str, pl.DataFrame]:
        """The new rows of each table."""
        plan, rows, found = self._plan, work.rows, {}
        self.scored = entries = self._entries(work)
        alone = rows.row_type[is_scored(rows)] == RowType.LONE_CLICK
        self._logs[IMPRESSIONS].append(taken(entries, ~alone) if alone.any() else entries)
        closed, known = self._recall(IMPRESSIONS, rows, rows.row_type == RowType.CLICK_LABEL)
        if len(closed):
            found[IMPRESSIONS] = tables.impressions(plan, closed, known)

        joined, known = self._recall(IMPRESSIONS, rows, rows.row_type == RowType.CLICK)
        clicks = Examples.concat([joined, rows[rows.row_type == RowType.LONE_CLICK]])
        if len(clicks):
            order = np.lexsort([clicks.key, clicks.due])
            known = concatenate([known, taken(entries, alone)]) if alone.any() else known
            clicks, known = clicks[order], taken(known, order)
            found[CLICKS] = tables.clicks(clicks, known)
            self._pass_on(CLICKS, [(clicks[clicks.observable], taken(known, clicks.observable))])

        for head in plan.converting:
            if not head.of_views and (target := f"after.{head.goal}") in self._logs:
                ways = (own for own in plan.converting if own.goal == head.goal)
                self._pass_on(target, [self._of(way, rows, RowType.CONVERSION) for way in ways])
            closed, known = self._of(head, rows, RowType.BUCKET)
            if len(closed):
                since = work.first_closed.get(head.name, ())
                found[plan.table_of(head)] = tables.buckets(plan, head, closed, known, since)
        for name, log in self._logs.items() if len(rows) else ():
            log.expire(int(rows.due[-1]) - self._lives[name])
        return found

    def save(self) -> None:
        """Stage what is only in memory, for the store's next commit."""
        for log in self._logs.values():
            log.save()

    def changed(self, plan: Plan) -> "Recorder":
        """One that goes on from here with another plan. A prediction that it lacks is null."""
        self.save()
        new = Recorder(plan, self._store, self._serving)
        for name in self._logs.keys() - new._logs.keys():
            self._logs[name].expire(2**62)
            self._logs[name].save()
        return new

    def adopt(self, stores: Sequence[Store], partition: int, partitions: int) -> None:
        """Start from this partition's share of a backtest's logs."""
        others = [Recorder(self._plan, store) for store in stores]
        for name, log in self._logs.items():
            for entries in by_opening(other._logs[name].stored() for other in others):
                own = partition_of_hashes(entries["key"], partitions) == partition
                log.append(taken(entries, own))

    def _parents(self, head: GoalHead) -> str:
        return IMPRESSIONS if head.of_views else f"after.{head.after}" if head.after else CLICKS

    def _record(self) -> np.dtype[Any]:
        texts = [(name, f"S{width}") for name, width in self._widths.items()]
        return np.dtype([*_FACTS, ("numbers", self._numbers), *texts])

    def _entries(self, work: Work) -> Array:
        plan, rows = self._plan, work.rows[is_scored(work.rows)]
        sources: Mapping[str, str | None] = {CAMPAIGN: CAMPAIGN, **plan.described}
        texts = {"id": rows.id} | {part: rows.texts[name] for part, name in sources.items() if name}
        self._widths |= {name: max(self._widths[name], own.itemsize) for name, own in texts.items()}
        numbers = np.full((len(rows), self._numbers.itemsize // 4), np.nan, np.float32)
        numbers[:, : work.predictions.shape[1]] = work.predictions
        names = plan.goals.predicted
        versions, served = self._serving.predict(work.slots, plan.layout, rows.due, names)
        numbers[:, -2 - len(names) : -2] = served
        numbers[:, -2], numbers[:, -1] = rows.incumbent_p_click, rows.incumbent_p_conversion
        entries = np.zeros(len(rows), self._record())
        whole(entries["numbers"])[:] = whole(numbers.view(self._numbers))[:, 0]
        facts = {"key": rows.key, "opened": rows.due, "time": rows.time, "scored_at": rows.due}
        facts |= {"price": rows.price, "version": rows.version, "served_version": versions}
        for name, column in (facts | texts).items():
            entries[name] = column
        return entries

    def _of(self, head: GoalHead, rows: Examples, row_type: RowType) -> tuple[Examples, Array]:
        chosen = (rows.row_type == row_type) & (rows.head == head_tag(head))
        return self._recall(self._parents(head), rows, chosen)

    def _recall(self, log: str, rows: Examples, chosen: Array) -> tuple[Examples, Array]:
        """The chosen rows whose auction was recorded, and its entry."""
        at = np.flatnonzero(chosen)
        found, entries = self._logs[log].find(rows.key[at], rows.opened[at])
        return rows[at[found]], entries

    def _pass_on(self, log: str, parts: list[tuple[Examples, Array]]) -> None:
        entries = concatenate([own for _, own in parts]).copy()
        entries["opened"] = np.concatenate([rows.due for rows, _ in parts])
        self._logs[log].append(taken(entries, np.argsort(entries["opened"], kind="stable")))
