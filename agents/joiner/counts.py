"""What became of every event: read = used + dropped + waiting."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from bidloop_contract.events.kinds import Kind
from streams.frames import Reason

USED, WAITING, LATE = "used", "waiting", "late"


class Counts:
    """Events by kind and fate. `late` is no fate of its own: such an event has another too.

    >>> counts = Counts()
    >>> counts.add(Kind.CLICK, USED, 5), counts.add(Kind.CLICK, Reason.DUPLICATE, 2)
    (None, None)
    >>> counts.to_json()["click"]["read"]
    7
    """

    def __init__(self) -> None:
        self._tally: Counter[tuple[Kind, str]] = Counter()
        self.view_through = 0
        """Unmatched conversions whose impression had no click, where views do not count."""

    def add(self, kind: Kind, fate: str, count: int) -> None:
        self._tally[kind, str(fate)] += int(count)

    def to_json(self) -> dict[str, dict[str, Any]]:
        report = {}
        for kind in Kind:
            dropped = {reason.value: self._tally[kind, reason.value] for reason in Reason}
            fates = {fate: self._tally[kind, fate] for fate in (USED, WAITING)}
            read = sum(fates.values()) + sum(dropped.values())
            late = self._tally[kind, LATE]
            report[kind.value] = {"read": read, **fates, "dropped": dropped, LATE: late}
        return report

    @classmethod
    def from_json(cls, report: Mapping[str, Mapping[str, Any]]) -> Self:
        counts = cls()
        for kind, entry in report.items():
            fates = {fate: entry[fate] for fate in (USED, WAITING, LATE)} | entry["dropped"]
            for fate, count in fates.items():
                counts.add(Kind(kind), fate, count)
        return counts

    def __add__(self, other: "Counts") -> "Counts":
        total = Counts()
        total._tally.update(self._tally)
        total._tally.update(other._tally)
        total.view_through = self.view_through + other.view_through
        return total

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Counts) and self.to_json() == other.to_json()
