"""The guardrail on one advertiser's share."""

import threading
from collections import deque
from collections.abc import Sequence

import numpy as np

from bidloop.bidder.scoring.rows import Array

_WINDOW = 1000


class ShareCap:
    """Counts each advertiser's turns among the latest 1,000. `owners` names one for each item."""

    def __init__(self, owners: Sequence[str], share: float) -> None:
        names, self._owners = np.unique(owners, return_inverse=True)
        self._counts, self._limit = np.zeros(len(names), int), max(int(share * _WINDOW), 1)
        self._latest: deque[int | None] = deque()
        self._lock = threading.Lock()

    def under_cap(self) -> Array | None:
        """For each item, 1 or 0. None if no advertiser is at the cap."""
        under = self._counts < self._limit
        return None if under.all() else under.astype(np.float32).take(self._owners)

    def count(self, item: int | None) -> None:
        """One turn, which went to this item or to none."""
        with self._lock:
            self._latest.append(item)
            if item is not None:
                self._counts[self._owners[item]] += 1
            if len(self._latest) >= _WINDOW and (old := self._latest.popleft()) is not None:
                self._counts[self._owners[old]] -= 1
