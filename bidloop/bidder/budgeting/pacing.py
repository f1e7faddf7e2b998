"""A budget for a bidder of your own."""

import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from bidloop.bidder.budgeting.account import Win
from bidloop.bidder.budgeting.lease import Lease, check_amount, renew
from bidloop.bidder.budgeting.notices import Notices
from bidloop.bidder.ledgers.base import Fate, Ledger
from bidloop.bidder.ledgers.memory import with_bids

_KEPT = 100_000  # auctions, to know a repeat and a late notice's delay


class _Bid(NamedTuple):
    amount: float
    route: str
    at: float


class Pacer(Lease):
    """One bidder's hold on one budget for one period. Thread-safe. Times are epoch seconds.

    Only `sync` and `close` touch the ledger. Call `sync` every few seconds, off the bidding path.

    Parameters
    ----------
    ledger
        Where all bidders of this budget keep what they have spent.
    campaign
        The budget's name there.
    budget
        The most that all of them may spend.
    start, end
        The period.
    options
        `traffic` weighs equal parts of the period, such as its 24 hours. `multiplier` is where the
        period's first bidder starts. `lease_share` and `hold_s` are as for a `Bidder`.

    Examples
    --------
    >>> from bidloop.bidder import MemoryLedger
    >>> pacer = Pacer(MemoryLedger(), "shoes", budget=500.0, start=0, end=86_400)
    >>> pacer.sync(now=0)
    >>> pacer.reserve("a1", 0.002 * pacer.multiplier, now=1)
    True
    >>> pacer.settle("a1", cost=0.002)
    """

    def __init__(
        self, ledger: Ledger, campaign: str, budget: float, start: float, end: float, **options: Any
    ) -> None:
        super().__init__(campaign, budget, start, end, **options)
        self._ledger, self._notices, self._now = with_bids(ledger), Notices(ledger), start
        self._open: OrderedDict[str, _Bid] = OrderedDict()
        self._overdue: OrderedDict[str, _Bid] = OrderedDict()
        self._won: OrderedDict[str, _Bid] = OrderedDict()
        self._booking, self._syncing = threading.Lock(), threading.Lock()

    @property
    def problem(self) -> str | None:
        """Why it allows few bids or none though money is left."""
        return self._notices.problem

    def reserve(self, auction: str, bid: float, now: float, route: str = "") -> bool:
        """Set a bid's amount aside. Bid only if True. Each route's notices are judged apart."""
        check_amount(bid)
        with self._booking:
            self._now = now
            if auction in self._open or auction in self._won or not self.take(bid, route, now):
                return False
            self._open[auction] = _Bid(bid, route, now)
            return True

    def settle(self, auction: str, cost: float, value: float | None = None) -> None:
        """An auction's outcome: what it cost, or 0 if it was lost. A repeat is ignored.

        Give a win's `value` at the goal, before the multiplier, to have the goal held too.
        """
        check_amount(cost)
        check_amount(value or 0.0)
        with self._booking:
            held = self._open.pop(auction, None)
            if cost and auction not in self._won:
                bid = held or self._overdue.pop(auction, None) or _Bid(cost, "", self._now)
                _remember(self._won, auction, bid)
                of_outage = self._notices.feed(bid.route).spoils(bid.at)
                self.tell(Win(bid.route, max(bid.at - self.start, 0), cost, value, of_outage))
                self._notices.heard(bid.route, bid.amount, bid.at, self._now)
            if held:
                self.release(held.amount, held.route, Fate.WON if cost else Fate.LOST, cost)

    def sync(self, now: float) -> None:
        """Report spending, renew the lease and take the new multiplier.

        If the ledger raises, so does this. Bidding then stops once the lease is used up.
        """
        self._exchange(now, closing=False)

    def close(self, now: float) -> None:
        """Hand back what is not spent or held, for the other bidders."""
        self._exchange(now, closing=True)

    def _exchange(self, now: float, *, closing: bool) -> None:
        with self._booking:
            self._now = now
            while self._open and next(iter(self._open.values())).at + self.hold_s <= now:
                auction, bid = self._open.popitem(last=False)
                _remember(self._overdue, auction, bid)
                self.release(bid.amount, bid.route, Fate.OPEN)
                self._notices.missed(bid.route, bid.amount * self.weight(bid.route), bid.at)
        with self._syncing:
            self._ledger.sweep(now)
            self._notices.sync(now)
            renew(self._ledger, [self], self._notices.feeds, now, closing=closing)


def _remember(bids: OrderedDict[str, _Bid], auction: str, bid: _Bid) -> None:
    bids[auction] = bid
    if len(bids) > _KEPT:
        bids.popitem(last=False)
