"""A ledger within one process."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from bidloop.bidder.ledgers.base import Account, Change, Fate, FleetLedger, Ledger, StoredBid, View

MAX_BIDS = 1_000_000
MAX_VIEWERS = 500_000


class _Bid(NamedTuple):
    fate: Fate
    record: bytes
    view: View | None
    until: float


class MemoryLedger(FleetLedger):
    """For simulations and tests. A restart forgets what was spent.

    It keeps the latest million bids, and the views of the latest 500,000 users.

    Examples
    --------
    >>> ledger = MemoryLedger()
    >>> ledger.update("shoes", lambda account: {"spent": account.get("spent", 0) + 2.5})
    {'spent': 2.5}
    """

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self._bids: OrderedDict[bytes, _Bid] = OrderedDict()
        self._views: OrderedDict[bytes, dict[str, int]] = OrderedDict()
        self._lock = threading.Lock()

    def update(self, key: str, change: Change) -> Account:
        with self._lock:
            account = self.accounts[key] = change(self.accounts.get(key, {}))
        return account

    def place(self, key: bytes, record: bytes, view: View | None, now: float, keep_s: int) -> bool:
        with self._lock:
            if key in self._bids and self._bids[key].fate.is_view:
                return False
            if view and self._views.get(view.viewer, {}).get(view.campaign, 0) >= view.cap:
                return False
            self._count(view, 1)
            self._bids[key] = _Bid(Fate.OPEN, record, view, now + keep_s)
            if len(self._bids) > MAX_BIDS:
                self._bids.popitem(last=False)
        return True

    def advance(self, keys: Sequence[bytes], fate: Fate) -> list[StoredBid | None]:
        with self._lock:
            return [self._advance(key, fate) for key in keys]

    def views(self, viewer: bytes) -> dict[str, int]:
        with self._lock:
            return dict(self._views.get(viewer, ()))

    def sweep(self, now: float) -> None:
        with self._lock:
            while self._bids and next(iter(self._bids.values())).until < now:
                self._bids.popitem(last=False)

    def _advance(self, key: bytes, fate: Fate) -> StoredBid | None:
        if (bid := self._bids.get(key)) is None:
            return None
        if fate > bid.fate:
            self._count(bid.view, fate.is_view - bid.fate.is_view)
            self._bids[key] = bid._replace(fate=fate)
        return StoredBid(bid.fate, bid.record if fate > Fate.LAPSED else b"")

    def _count(self, view: View | None, more: int) -> None:
        if view:
            views = self._views.setdefault(view.viewer, {})
            views[view.campaign] = max(views.get(view.campaign, 0) + more, 0)
            self._views.move_to_end(view.viewer)
            if len(self._views) > MAX_VIEWERS:
                self._views.popitem(last=False)


class _AccountsElsewhere(MemoryLedger):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def update(self, key: str, change: Change) -> Account:
        return self._ledger.update(key, change)


def with_bids(ledger: Ledger) -> FleetLedger:
    """A ledger that keeps only accounts leaves the bids and views to this process."""
    return ledger if isinstance(ledger, FleetLedger) else _AccountsElsewhere(ledger)
