"""How often each user has seen each campaign today."""

import threading
from collections import OrderedDict

_DAY_S = 86_400


class FrequencyCaps:
    """One bidder's counts for the UTC day. Thread-safe.

    A bid counts until it is known to be lost, so auctions that overlap cannot pass the cap. Beyond
    `max_users`, those who were seen longest ago are forgotten.

    >>> caps = FrequencyCaps()
    >>> [caps.take("ann", "shoes", cap=2, now=now) for now in (0, 1, 2, 86_400)]
    [True, True, False, True]
    """

    def __init__(self, max_users: int = 500_000) -> None:
        self._max_users, self._day = max_users, -1
        self._users: OrderedDict[str, dict[str, int]] = OrderedDict()
        self._lock = threading.Lock()

    def views(self, user: str, now: float) -> dict[str, int]:
        """By campaign."""
        with self._lock:
            return dict(self._users.get(user, ())) if now // _DAY_S <= self._day else {}

    def take(self, user: str, campaign: str, cap: int, now: float) -> bool:
        """Count one more view, if the cap allows it."""
        with self._lock:
            if now // _DAY_S > self._day:
                self._users, self._day = OrderedDict(), int(now // _DAY_S)
            views = self._users.setdefault(user, {})
            self._users.move_to_end(user)
            if len(self._users) > self._max_users:
                self._users.popitem(last=False)
            if views.get(campaign, 0) >= cap:
                return False
            views[campaign] = views.get(campaign, 0) + 1
            return True

    def correct(self, user: str, campaign: str, taken_at: float, views: int) -> None:
        """With −1, hand back a view that was lost. With 1, count one that was won after all."""
        with self._lock:
            if taken_at // _DAY_S == self._day and user in self._users:
                own = self._users[user]
                own[campaign] = max(own.get(campaign, 0) + views, 0)
