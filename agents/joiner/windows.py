"""The joiner's windows of impressions and clicks, and what each remembers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agents.joiner.activity import person_record
from agents.joiner.orders import TOTALS
from agents.joiner.plan import JoinPlan
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import GoalHead
from bidloop_contract.store import Store
from state.archive import Archive
from state.window import Window
from streams.interleaving import by_opening
from streams.kafka.partitioning import partition_of_hashes

_KEYED = [("key", "<u8"), ("opened", "<i8")]
_NO_NOTE = np.dtype("?")


def prefix_of(name: str) -> str:
    return f"window/{name}/"


class JoinWindows:
    """Stored records never change. What happened to them since, the notes, follows from the
    records of the next window, and is worked out again on start."""

    def __init__(self, plan: JoinPlan, store: Store, clock: int, since: Mapping[str, int]) -> None:
        self._plan, self._store = plan, store
        self.since = since
        """For a head whose window has changed, the time after which its parents must have opened.
        Earlier ones have not been followed all along."""
        self.prefixes = ["archive/"] if plan.goals.views else []
        self._windows: list[tuple[Window, str]] = []
        shown: list[Any] = [("time", "<i8"), ("features", plan.record), ("observable", "?")]
        shown += [("person", person_record(plan))]
        impression = np.dtype([*_KEYED, *shown], align=True)
        self.parent = np.dtype(
            [*_KEYED, ("clicked_at", "<i8"), ("shown", "<i8"), *shown, ("viewed", "?")], align=True
        )
        """A goal's parent event, which happened at `clicked_at`. `time` and `shown` are when its
        impression happened and arrived."""
        memory = max(plan.join.memory, plan.join.click_window)
        views = max((head.closes[-1] for head in plan.goals.views.values()), default=0)
        self.impressions = self.add("impressions", memory, impression)
        """Its note: whether a click came within the click window."""
        self.clicks = self.add_parents("clicks", after=None)
        # Or a repeat would join that impression again, or the impression seem unclicked.
        self.clicks.kept = max(self.clicks.life, memory, views and views + plan.join.grace)
        self.sampled = self.add("sampled", views, impression) if views else None
        self.archive = Archive(store, b"archive/", views, impression) if views else None
        """Where views count: the impressions that stand for all, and all of them."""
        self._redo_notes(clock)

    def add(
        self, name: str, life: int, record: Any, note: Any = _NO_NOTE, auction: str = "key"
    ) -> Window:
        """One more window. `auction` is the field of its records that has the id's hash."""
        self.prefixes.append(prefix_of(name))
        window = Window(self._store, prefix_of(name).encode(), life, record, note)
        self._windows.append((window, auction))
        return window

    def add_parents(self, name: str, after: str | None) -> Window:
        """A window of the events that some goals come `after`, with a note for each of these."""
        heads = [head for head in self._plan.goals.steps.values() if head.after == after]
        note = np.dtype([(head.name, self.note_of(head)) for head in heads], align=True)
        return self.add(name, max(head.closes[-1] for head in heads), self.parent, note)

    def note_of(self, head: GoalHead) -> Any:
        buckets = 0 if self._plan.goals.is_plain else len(head.edges)
        return np.dtype([("totals", TOTALS), ("earned", "f4", (buckets,))], align=True)

    def note_clicks(self, clicks: Array) -> None:
        index = self.impressions.index
        clicks = clicks[clicks["opened"] - clicks["shown"] <= self._plan.join.click_window]
        parents = index.find(clicks["key"], clicks["shown"], clicks["shown"])
        index.notes[parents[parents >= 0]] = True

    def unclicked(self, keys: Array, shown: Array, until: Array) -> Array:
        """Which impressions, that arrived at `shown`, had no click by then."""
        return self.clicks.index.find(keys, shown - self._plan.join.grace, until) < 0

    def expire(self, clock: int, *, exactly: bool = False) -> None:
        for window, _ in self._windows:
            window.expire(clock, exactly=exactly)
        if self.archive:
            self.archive.expire(clock)

    def adopt(
        self, others: Sequence["JoinWindows"], clock: int, partition: int, partitions: int
    ) -> None:
        """Copy the records of one partition's ids."""

        def own(records: Array, auction: str) -> Array:
            found: Array = records[partition_of_hashes(records[auction], partitions) == partition]
            return found

        for at, (window, auction) in enumerate(self._windows):
            for records in by_opening(other._windows[at][0].stored(clock) for other in others):
                window.open(own(records, auction))
        if self.archive:
            for records in by_opening(other.archive.stored() for other in others if other.archive):
                self.archive.append(own(records, "key"))
        self._redo_notes(clock)

    def _redo_notes(self, clock: int) -> None:
        recent = self.clicks.index.opened_between(clock - self._plan.join.click_window, clock)
        self.note_clicks(self.clicks.read(recent))
