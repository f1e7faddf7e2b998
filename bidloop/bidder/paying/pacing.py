"""Spends a budget evenly and never exceeds it, over any number of bidders.

The pace: a multiplier on every value is the inverse of the budget's dual price, and moves by mirror
descent, d log(multiplier) / dt = (1 − spending / planned spending) / τ.

The goal: the multiplier has a ceiling, exp((value bought / money spent − 1) / 0.02), which is the
goal's own dual. It lets bids rise while the period is under its target, and is 1 at the target.

The cap: a bidder bids only with money that it has leased from the ledger, and the ledger never
leases more than the budget. A crash loses a lease. It cannot spend it twice.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bidloop.bidder.paying.ledger import Account, Ledger

FORMAT = 1
MULTIPLIERS = (1e-4, 4.0)
_RESPONSE = 0.01  # the least τ, as a share of the period
_WINS_PER_RESPONSE = 15  # with fewer, each single win would jolt the multiplier
_GOAL_MARGIN = 0.02
_HURRY_FROM, _HURRY = 0.7, 4
_FINISH = 0.99  # the plan ends a little early, since a shortfall at the very end is final
_SETTLED_KEPT = 100_000


class _Bought(NamedTuple):
    wins: float = 0.0
    spent: float = 0.0
    cost: float = 0.0
    """Of the wins whose value was told."""
    value: float = 0.0

    @classmethod
    def of(cls, account: Account) -> "_Bought":
        return cls(*[account.get(name, 0.0) for name in cls._fields])

    def plus(self, other: "_Bought", sign: int = 1) -> "_Bought":
        return _Bought(*[ours + sign * theirs for ours, theirs in zip(self, other, strict=True)])


class Pacer:
    """One bidder's hold on one budget for one period. Thread-safe. Times are epoch seconds.

    Only `sync` and `close` touch the ledger. Call `sync` every few seconds, off the bidding path.
    `traffic` weighs equal parts of the period, such as its 24 hours. By default they are alike.
    `multiplier` is where the period's first bidder starts, such as where yesterday's settled.
    """

    def __init__(
        self,
        ledger: Ledger,
        campaign: str,
        budget: float,
        start: float,
        end: float,
        *,
        traffic: Sequence[float] = (1.0,),
        lease_share: float = 0.005,
        hold_s: float = 60.0,
        multiplier: float = 1.0,
    ) -> None:
        if not (0 < budget < math.inf and -math.inf < start < end < math.inf):
            raise ValueError("a budget must be above 0, and its period must end after it starts")
        if not (len(traffic) and all(0 < weight < math.inf for weight in traffic)):
            raise ValueError("each weight of traffic must be above 0")
        if not (0 < lease_share <= 1 and hold_s > 0):
            raise ValueError("lease_share must be above 0 and at most 1, and hold_s above 0")
        _check_amount(multiplier)
        self.multiplier = self._opening = _within_bounds(multiplier)
        """Multiply an impression's value by this before shading it."""
        self.need = self._opening
        """The multiplier that the budget alone asks for, before the goal's ceiling."""
        self.spent = 0.0
        """By all bidders, as of the last `sync`."""
        self._ledger, self._key = ledger, f"{campaign}@{float(start)!r}"
        self._budget, self._start, self._end, self._hold_s = budget, start, end, hold_s
        self._lease = self._wanted = lease_share * budget
        self._times = np.linspace(start, end, len(traffic) + 1)
        self._shares = np.cumsum([0, *traffic]) / sum(traffic)
        self._free = self._refused = 0.0
        self._drained = False
        self._unreported = _Bought()
        self._holds: OrderedDict[str, tuple[float, float]] = OrderedDict()  # amount and expiry
        self._settled: OrderedDict[str, None] = OrderedDict()
        self._lock, self._syncing = threading.Lock(), threading.Lock()

    @property
    def funded(self) -> bool:
        """Whether its lease is likely to cover a bid."""
        return self._free > self._refused

    @property
    def has_news(self) -> bool:
        """Whether there are wins that the ledger has not been told of."""
        return self._unreported.wins > 0

    @property
    def idle(self) -> bool:
        """Whether it has nothing to tell the ledger, and nothing to get from it."""
        ample = self._free > max(self._wanted / 2, self._refused)
        return not self.has_news and (ample or self._drained)

    def reserve(self, auction: str, bid: float, now: float) -> bool:
        """Set a bid's amount aside until it is settled or `hold_s` is over. Bid only if True."""
        _check_amount(bid)
        with self._lock:
            self._release_expired(now)
            known = auction in self._holds or auction in self._settled
            if known or not self._start <= now < self._end:
                return False
            if bid > self._free:
                self._wanted = max(self._wanted, bid)  # a small budget's lease may be under a bid
                self._refused = bid
                return False
            self._free -= bid
            self._holds[auction] = bid, now + self._hold_s
            return True

    def settle(self, auction: str, cost: float, value: float | None = None) -> None:
        """An auction's outcome: what it cost, or 0 if it was lost. A repeat is ignored.

        Give a win's `value` at the goal, before the multiplier, to have the goal held too.
        """
        _check_amount(cost)
        _check_amount(value or 0.0)
        with self._lock:
            if auction not in self._settled:
                self._free += self._holds.pop(auction, (0.0, 0.0))[0] - cost
                if cost:
                    judged = (0.0, 0.0) if value is None else (cost, value)
                    self._unreported = self._unreported.plus(_Bought(1, cost, *judged))
                    self._settled[auction] = None
                if len(self._settled) > _SETTLED_KEPT:
                    self._settled.popitem(last=False)

    def sync(self, now: float) -> None:
        """Report spending, renew the lease and take the new multiplier.

        If the ledger raises, so does this. Bidding then stops once the lease is used up.
        """
        self._exchange(now, self._wanted if now < self._end else 0.0)

    def close(self, now: float) -> None:
        """Hand back what is not spent or held, for the other bidders."""
        self._exchange(now, 0.0)

    def _exchange(self, now: float, wanted: float) -> None:
        with self._syncing:
            with self._lock:
                self._release_expired(now)
                bought, debt, asked = self._unreported, max(-self._free, 0.0), wanted - self._free
                granted = returned = min(asked, 0.0)
                self._free += returned  # at once, or it could be spent here and elsewhere
                self._wanted = self._lease

            def change(account: Account) -> Account:
                nonlocal granted
                account = self._paced(account, bought, now)
                left = self._budget - account["leased"]
                granted = returned or max(min(asked, left), debt)
                return account | {"leased": account["leased"] + granted}

            account = self._ledger.update(self._key, change)
            with self._lock:
                self._free += granted - returned
                self._drained, self._refused = granted < asked, self._refused / 2
                self._unreported = self._unreported.plus(bought, -1)
                self.need, self.spent = account["multiplier"], account["spent"]
                self.multiplier = min(self.need, _ceiling(_Bought.of(account)))

    def _paced(self, account: Account, bought: _Bought, now: float) -> Account:
        now = min(max(now, self._start), self._end)
        account = account or {"format": FORMAT, "leased": 0, "multiplier": self._opening, "at": now}
        if account["format"] != FORMAT:
            raise ValueError(f"the ledger has format {account['format']}, and this is {FORMAT}")
        before, after = np.interp([account["at"], now], self._times, self._shares).tolist()
        total, to_come = _Bought.of(account).plus(bought), max(_FINISH - before, _RESPONSE)
        # What is left, over the share of the traffic that is left to spend it on.
        pace = max(self._budget - account.get("spent", 0), 1e-9 * self._budget) / to_come
        if total.value:  # near its goal it cannot bid its way out of a quiet evening, so get ahead
            pace *= 1 + _HURRY * max(min(total.cost / total.value, 1) - _HURRY_FROM, 0)
        response = _WINS_PER_RESPONSE * total.spent / max(total.wins, 1) / self._budget
        response = max(min(response, to_come / 4), _RESPONSE)
        step = (max(after - before, 0) - bought.spent / pace) / response
        multiplier = _within_bounds(account["multiplier"] * math.exp(min(max(step, -1), 1)))
        return account | total._asdict() | {"multiplier": multiplier, "at": max(account["at"], now)}

    def _release_expired(self, now: float) -> None:
        while self._holds and next(iter(self._holds.values()))[1] <= now:
            self._free += self._holds.popitem(last=False)[1][0]


def _ceiling(bought: _Bought) -> float:
    if bought.cost <= 0:
        return math.inf
    return math.exp(min(max((bought.value / bought.cost - 1) / _GOAL_MARGIN, 0), 10))


def _within_bounds(multiplier: float) -> float:
    return min(max(multiplier, MULTIPLIERS[0]), MULTIPLIERS[1])


def _check_amount(amount: float) -> None:
    if not 0 <= amount < math.inf:
        raise ValueError(f"an amount must be a finite number from 0 up, not {amount!r}")
