"""The joiner: impressions, clicks and conversions in, rows with final labels out."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from agents.joiner.activity import ActivityExtractor, inherited
from agents.joiner.conversions import ConversionJoin
from agents.joiner.counts import LATE, USED, WAITING, Counts
from agents.joiner.encoding import Events, encode, no_events
from agents.joiner.goals import count_names
from agents.joiner.plan import JoinPlan
from agents.joiner.reorder_buffer import ReorderBuffer
from agents.joiner.rows import about, closed_impressions, scored
from agents.joiner.windows import JoinWindows, prefix_of
from bidloop_contract.arrays import Array, whole
from bidloop_contract.events.kinds import Kind
from bidloop_contract.models.outputs import P_CLICK, of_goal
from bidloop_contract.profiles.acts import Act
from bidloop_contract.store import Store
from state.migrations import STATE_FORMAT
from state.migrations.joiner import upgrade_joiner
from state.open_index import ALWAYS
from streams.activity import Activity
from streams.columns import order_of
from streams.examples import NEVER, ExampleBatch, Examples, RowType, is_sampled
from streams.frames import LogSlice, Reason
from streams.kafka.partitioning import partition_of_hashes

_PROGRESS = b"joiner/progress"


class Joiner:
    """One partition's join. Its output is a pure function of each input's events and watermarks.

    It takes up whatever the store holds. `advance` stages its changes there, for the caller to
    commit together with the inputs' positions.
    """

    def __init__(
        self,
        plan: JoinPlan,
        store: Store,
        partition: int = 0,
        keep_ids: bool = False,
        upcoming: Sequence[JoinPlan] = (),
    ) -> None:
        """Events that are ahead of the clock keep what the `upcoming` plans need of them."""
        self._plan, self._store, self._partition, self._keep_ids = plan, store, partition, keep_ids
        upgrade_joiner(store, plan.record, has_persons=bool(plan.pseudonyms))
        saved = json.loads(store.get(_PROGRESS) or "{}")
        self.clock: int = saved.get("clock", NEVER)
        self.counts = Counts.from_json(saved.get("counts", {}))
        self.counts.view_through = saved.get("view_through", 0)
        self.event_names: Counter[str] = Counter(saved.get("event_names", {}))
        """The conversions that were pushed, by their `event`."""
        self._extractor = ActivityExtractor(saved.get("currency", 0))
        self.activity = Activity.none()
        """What users did during the last `advance`, where the plan follows them."""
        self._emitted: int = saved.get("emitted", 0)
        self._windows = JoinWindows(plan, store, self.clock, saved.get("since", {}))
        self._conversions = ConversionJoin(plan, self._windows, self._extractor)
        self._conversions.redo_notes(self.clock)
        for prefix in {*saved.get("prefixes", ())} - {*self._windows.prefixes}:
            store.move(prefix.encode(), None)
        self._buffers: dict[Kind, ReorderBuffer] = {}
        self._waiting: dict[Kind, Events] = {}
        for kind in plan.kinds:
            empty, ahead = no_events(plan, kind), no_events(plan.including(upcoming), kind)
            self._buffers[kind] = ReorderBuffer(
                store, f"inbox/{kind}/".encode(), plan.join.reorder, ahead
            )
            self._buffers[kind].load(saved.get(kind, NEVER), saved.get(f"{kind}s", []), self.clock)
            waiting = store.get(f"waiting/{kind}".encode())
            self._waiting[kind] = Events.from_bytes(waiting).like(empty) if waiting else empty

    @property
    def watermarks(self) -> dict[Kind, int]:
        return {kind: buffer.watermark for kind, buffer in self._buffers.items()}

    @property
    def buffered(self) -> int:
        """How many events are ahead of the clock. They are counted once it reaches them."""
        return sum(map(len, self._buffers.values()))

    def push(
        self,
        kind: Kind,
        frame: pl.DataFrame,
        watermarks: Sequence[tuple[int, int]] = (),
        plan: JoinPlan | None = None,
    ) -> None:
        """`watermarks` lie among the events: how many of these come before each, and its time.

        Around a change, `plan` is the one under which they were first read.
        """
        plan = plan or self._plan
        events = encode(plan, kind, frame, keep_ids=self._keep_ids) if frame.height else None
        if kind is Kind.CONVERSION and events:
            names = frame.get_column("event", default=pl.repeat("", frame.height, eager=True))
            count_names(self.event_names, names, plan.goals)
        start = 0
        for end, until in [*watermarks, (frame.height, NEVER)]:
            if events and start < end:
                self.counts.add(kind, LATE, self._buffers[kind].push(events[start:end]))
            self.set_watermark(kind, until)
            start = end

    def set_watermark(self, kind: Kind, until: int) -> None:
        """Promise that this input has nothing more that arrives at or before `until`."""
        self._buffers[kind].watermark = max(self._buffers[kind].watermark, int(until))

    def set_reorder(self, kind: Kind, reorder: int) -> None:
        self._buffers[kind].reorder = reorder

    def take(self, piece: LogSlice) -> ExampleBatch:
        """Push a slice of the logs, advance to its end, and commit."""
        for rejection in piece.rejections:
            self.reject(rejection.kind, rejection.reason)
        for kind in self._buffers:
            if kind in piece.frames:
                self.push(kind, piece.frames[kind])
            if piece.until is not None:
                self.set_watermark(kind, piece.until)
        batch = self.advance()
        self._store.commit()
        return batch

    def reject(self, kind: Kind, reason: Reason, count: int = 1) -> None:
        self.counts.add(kind, reason, count)

    def advance(self, until: int = ALWAYS) -> ExampleBatch:
        """Move the clock up to the slowest input, and return the rows that fell due."""
        before, self.clock = self.clock, max(self.clock, min(until, *self.watermarks.values()))
        joins = {
            Kind.IMPRESSION: self._open_impressions,
            Kind.CLICK: self._join_clicks,
            Kind.CONVERSION: self._join_conversions,
        }
        rows = [self._plan.no_examples]
        for kind in sorted(self._buffers, key=list(Kind).index):
            waiting = self._waiting[kind]
            events = Events.concat([waiting, self._buffers[kind].release(self.clock).like(waiting)])
            if len(events) and self.clock > before:
                rows += joins[kind](events)
        if Kind.CLICK in self._plan.kinds:
            rows.append(closed_impressions(self._plan, self._windows, before, self.clock))
        if Kind.CONVERSION in self._plan.kinds:
            rows += self._conversions.closed(before, self.clock)
        self._windows.expire(self.clock)
        examples = Examples.merged(rows)
        batch = ExampleBatch(self._partition, self._emitted, self.clock, examples)
        self._emitted += len(examples)
        if self._plan.pseudonyms:
            self.activity = self._extractor.take()
        self._save_progress()
        return batch

    def hand_over(self, plan: JoinPlan) -> None:
        """After a commit: stage what a joiner with this plan needs to go on from here.

        Open windows stay open, and get the new length. This joiner is of no further use.
        """
        self._windows.expire(self.clock, exactly=True)
        self._store.commit()  # which is safe alone, since nothing reads what has expired
        was, since = self._windows.since, {head.name: self.clock for head in plan.goals.heads}
        since[P_CLICK] = max(was.get(P_CLICK, NEVER), self.clock - self._plan.join.click_window)
        names = {}
        for old, head in plan.goals.kept_from(self._plan.goals):
            since[head.name] = max(was.get(old.name, NEVER), self.clock - old.closes[-1])
            if old.name != head.name:
                names[old.name], orders = (
                    head.name,
                    (of_goal("orders", h.goal) for h in (old, head)),
                )
                self._store.move(*(prefix_of(name).encode() for name in orders))
        if names and len(waiting := self._waiting[Kind.CONVERSION]):
            roles = [(names.get(name, name), "i1") for name in waiting.roles.dtype.names or ()]
            self._hold(Kind.CONVERSION, replace(waiting, roles=waiting.roles.view(roles)))
        self._windows.since = since
        self._save_progress()

    def adopt(self, stores: Sequence[Store], partitions: int) -> None:
        """Start from this partition's share of a backtest's joiners, which ended at one time."""
        others = [Joiner(self._plan, store) for store in stores]
        self.clock = others[0].clock
        self._windows.adopt(
            [other._windows for other in others], self.clock, self._partition, partitions
        )
        self._conversions.redo_notes(self.clock)
        if self._partition == 0:
            self.counts = sum((other.counts for other in others), Counts())
        for kind, buffer in self._buffers.items():
            held = Events.concat([other._buffers[kind].held() for other in others])
            waiting = Events.concat([other._waiting[kind] for other in others])
            waiting = waiting[order_of(waiting.arrival, waiting.key)]
            buffer.watermark = others[0].watermarks[kind]
            buffer.hold(held[partition_of_hashes(held.key, partitions) == self._partition])
            self.counts.add(kind, WAITING, -len(waiting) if self._partition == 0 else 0)
            self._hold(
                kind, waiting[partition_of_hashes(waiting.key, partitions) == self._partition]
            )
        self.advance()

    def _open_impressions(self, events: Events) -> list[Examples]:
        window = self._windows.impressions
        records = np.zeros(len(events), window.record)
        records["key"], records["opened"], records["time"] = events.key, events.arrival, events.time
        whole(records["features"])[:] = whole(events.features)
        records["observable"], records["person"] = events.observable, events.person
        added = window.open(records)
        used = events if added.all() else events[added]
        if self._windows.archive and self._windows.sampled:
            self._windows.archive.append(records if added.all() else records[added])
            self._windows.sampled.open(records[added & is_sampled(events.key)])
        self._extractor.note(Act.VIEW, used.person, used.arrival, used.time, used.key)
        self._count(Kind.IMPRESSION, used=len(used), duplicate=len(events) - len(used))
        return [scored(RowType.IMPRESSION, used)]

    def _join_clicks(self, events: Events) -> list[Examples]:
        impressions, clicks = self._windows.impressions, self._windows.clicks
        grace = self._plan.join.grace
        parents = impressions.find(events.key, events.arrival, grace * ~events.has_features)
        orphans = events[(parents < 0) & ~events.has_features]
        happened, outside = self._click_times(events, parents)
        parents[outside] = -1
        too_late = events[outside & ~events.has_features]

        joined = events.arrival.copy()
        found = np.flatnonzero(parents >= 0)
        joined[found] = np.maximum(joined[found], impressions.index.opened[parents[found]])
        ready = np.flatnonzero((parents >= 0) | events.has_features)
        ready = ready[order_of(joined[ready], events.key[ready])]
        events, parents = events[ready], parents[ready]
        records = np.zeros(len(ready), clicks.record)
        records["key"], records["opened"], records["shown"] = events.key, joined[ready], NEVER
        records["time"], records["clicked_at"] = events.time, happened[ready]
        features, records["observable"] = whole(records["features"]), events.observable
        alone = parents < 0
        shown = impressions.read(parents[~alone])
        records["shown"][~alone], records["time"][~alone] = shown["opened"], shown["time"]
        features[:], features[~alone] = whole(events.features), whole(shown["features"])
        records["observable"][~alone] &= shown["observable"]
        records["person"] = events.person
        records["person"][~alone] = inherited(events.person[~alone], shown["person"])
        added = clicks.open(records, events.arrival)
        used = records[added]
        self._extractor.note(
            Act.CLICK, *(used[n] for n in ("person", "opened", "clicked_at", "key"))
        )
        with_parent = records[added & ~alone]
        self._windows.note_clicks(with_parent)

        repeats, again = (
            clicks.index.find(rest.key, rest.arrival - clicks.kept, rest.arrival + patience) >= 0
            for rest, patience in ((orphans, grace), (too_late, 0))
        )
        duplicates = (~added).sum() + repeats.sum() + again.sum()
        self._count(Kind.CLICK, added.sum(), duplicate=duplicates, outside_window=(~again).sum())
        waits = ~repeats & (orphans.arrival + grace > self.clock)
        self.counts.add(Kind.CLICK, Reason.UNMATCHED, int((~repeats & ~waits).sum()))
        self._hold(Kind.CLICK, orphans[waits])
        labels = {"opened": with_parent["shown"], "observable": with_parent["observable"]}
        labels["clicked"] = np.ones(len(with_parent), np.bool_)
        return [
            scored(RowType.LONE_CLICK, events[added & alone]),
            about(self._plan, with_parent, RowType.CLICK, with_parent["opened"], **labels),
        ]

    def _click_times(self, clicks: Events, parents: Array) -> tuple[Array, Array]:
        """When each click happened, and which did so after their impression's window.

        Whatever its clock says, a click lies between its impression and its own arrival.
        """
        happened, outside = np.minimum(clicks.time, clicks.arrival), np.zeros(len(clicks), np.bool_)
        found = np.flatnonzero(parents >= 0)
        shown = self._windows.impressions.read(parents[found])
        shown_at = np.minimum(shown["time"], shown["opened"])
        happened[found] = np.maximum(happened[found], shown_at)
        delay = np.minimum(happened[found] - shown_at, clicks.arrival[found] - shown["opened"])
        outside[found] = delay > self._plan.join.click_window
        happened[outside] = np.minimum(clicks.time, clicks.arrival)[outside]
        return happened, outside

    def _join_conversions(self, events: Events) -> list[Examples]:
        rows, waiting = self._conversions.join(events, self.clock, self.counts)
        self._hold(Kind.CONVERSION, waiting)
        return rows

    def _hold(self, kind: Kind, waiting: Events) -> None:
        """These events wait for their parents."""
        self.counts.add(kind, WAITING, len(waiting) - len(self._waiting[kind]))
        if len(waiting) or len(self._waiting[kind]):
            self._store.put(f"waiting/{kind}".encode(), waiting.to_bytes())
        self._waiting[kind] = waiting

    def _count(self, kind: Kind, used: Any, **dropped: Any) -> None:
        self.counts.add(kind, USED, used)
        for reason, count in dropped.items():
            self.counts.add(kind, Reason(reason), count)

    def _save_progress(self) -> None:
        progress = {"clock": self.clock, "emitted": self._emitted, "counts": self.counts.to_json()}
        progress |= {"event_names": self.event_names, "currency": self._extractor.currency}
        progress |= {"since": self._windows.since, "prefixes": self._windows.prefixes}
        progress["view_through"] = self.counts.view_through
        for kind, buffer in self._buffers.items():
            progress |= {kind.value: buffer.watermark, f"{kind}s": buffer.latest}
        self._store.put(_PROGRESS, json.dumps(progress | {"format": STATE_FORMAT}).encode())


@contextmanager
def scratch_joiner(plan: JoinPlan, keep_ids: bool = False) -> Iterator[Joiner]:
    """For one pass over logs, after which its windows are thrown away."""
    with TemporaryDirectory(prefix="bidloop-") as folder, Store(folder, journaled=False) as store:
        yield Joiner(plan, store, keep_ids=keep_ids)
