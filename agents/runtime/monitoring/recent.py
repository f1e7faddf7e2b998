"""What became of a feed's latest events: about a thousand, and none older than an hour."""

from collections import Counter
from collections.abc import Mapping

from pydantic import BaseModel

from bidloop_contract.durations import HOUR

SEEN = "seen"
"""The key that counts every event whose fate is known."""

_EVENTS, _STRETCHES = 1000, 10


class Recent(BaseModel):
    """Counts by fate, in stretches that are forgotten whole.

    >>> recent = Recent()
    >>> recent.add({SEEN: 5000, "invalid": 5000}, at=0)
    >>> recent.add({SEEN: 1000, "late": 3}, at=1)
    >>> recent.tally(at=2), recent.tally(at=2 * HOUR)
    ({'seen': 1000, 'late': 3}, {})
    """

    stretches: list[tuple[int, Counter[str]]] = []
    """When each began, and its counts."""

    def add(self, counts: Mapping[str, int], at: int) -> None:
        if not any(counts.values()):
            return
        stretches = self.stretches
        began, last = stretches[-1] if stretches else (at - HOUR, Counter[str]())
        if last[SEEN] >= _EVENTS // _STRETCHES or at - began >= HOUR // _STRETCHES:
            stretches.append((at, Counter()))
        stretches[-1][1].update(counts)
        while at - stretches[0][0] > HOUR or sum(c[SEEN] for _, c in stretches[1:]) >= _EVENTS:
            del stretches[0]

    def tally(self, at: int) -> dict[str, int]:
        return dict(sum((c for began, c in self.stretches if at - began <= HOUR), Counter[str]()))
