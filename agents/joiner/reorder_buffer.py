"""One input's events, held until the clock passes them and then handed on in order."""

from dataclasses import replace

import numpy as np

from agents.joiner.encoding import Events
from bidloop_contract.durations import MINUTE
from bidloop_contract.store import Store
from streams.columns import order_of
from streams.examples import NEVER

_NEIGHBOURS, _LEAP = 3, 2 * MINUTE
"""No event moves the watermark further than the leap beyond any of the so many before it."""


class ReorderBuffer:
    """The watermark follows from this input alone, so what counts as late does not depend on
    how the inputs were interleaved or batched."""

    def __init__(self, store: Store, prefix: bytes, reorder: int, empty: Events) -> None:
        self._store, self._prefix, self.reorder, self._empty = store, prefix, reorder, empty
        self.watermark = NEVER
        """No later event of this input arrives at or before this time."""
        self.latest: list[int] = []
        """When the last few events were received."""
        self._held: dict[int, Events] = {}
        self._stored: set[int] = set()

    def load(self, watermark: int, latest: list[int], clock: int) -> None:
        self.watermark, self.latest = watermark, latest
        for key, value in self._store.scan(self._prefix):
            number, events = int.from_bytes(key[-8:], "big"), Events.from_bytes(value)
            self._held[number] = events[events.arrival > clock].like(self._empty)
            self._stored.add(number)

    def __len__(self) -> int:
        return sum(map(len, self._held.values()))

    def push(self, events: Events) -> int:
        """Take events in log order. Returns how many were late: those arrive at once."""
        received = np.concatenate([np.array(self.latest, np.int64), events.arrival])
        believed = received.copy()
        for back in range(1, _NEIGHBOURS + 1):
            believed[back:] = np.minimum(believed[back:], received[:-back] + _LEAP)
        reached = believed[len(self.latest) :] - self.reorder - 1
        self.latest = received[-_NEIGHBOURS:].tolist()
        marks = np.maximum.accumulate(np.concatenate([[self.watermark], reached]))
        self.watermark = int(marks[-1])
        self.hold(replace(events, arrival=np.maximum(events.arrival, marks[:-1] + 1)))
        return int(np.count_nonzero(events.arrival <= marks[:-1]))

    def hold(self, events: Events) -> None:
        if len(events):
            if (events.arrival[1:] < events.arrival[:-1]).any():
                events = events[np.argsort(events.arrival, kind="stable")]
            self._held[max(self._held, default=-1) + 1] = events.like(self._empty)

    def held(self) -> Events:
        return Events.concat([self._empty, *self._held.values()])

    def release(self, clock: int) -> Events:
        """The events that have arrived by `clock`, by arrival, then key, then log order.

        A batch that stays is stored once, and deleted when the last of it has gone.
        """
        due = [self._empty]
        for number, events in list(self._held.items()):
            if events.arrival[0] <= clock:
                count = int(events.arrival.searchsorted(clock, side="right"))
                due.append(events[:count])
                self._held[number] = events = events[count:]
            key = self._prefix + number.to_bytes(8, "big")
            if not len(events):
                del self._held[number]
                if number in self._stored:
                    self._stored.remove(number)
                    self._store.delete(key)
            elif number not in self._stored:
                self._stored.add(number)
                self._store.put(key, events.to_bytes())
        events = Events.concat(due)
        return events[order_of(events.arrival, events.key)]
