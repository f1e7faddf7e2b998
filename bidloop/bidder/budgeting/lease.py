"""One bidder's part of a budget that is spent evenly and not exceeded, over any number of bidders.

The pace: a multiplier on every value is the inverse of the budget's dual price, and moves by mirror
descent, d log(multiplier) / dt = (1 − spending / planned spending) / τ.

The goal: the multiplier has a ceiling, exp((value bought / money spent − 1) / 0.02), which is the
goal's own dual. It lets bids rise while the period is under its target, and is 1 at the target.

The cap: a bidder bids only with money that it has leased from the ledger. The ledger leases only
what is neither spent, nor leased, nor set aside for bids without a notice.
"""

import math
import secrets
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bidloop.bidder.budgeting.account import BudgetAccount, Leased, Win
from bidloop.bidder.budgeting.exposure import Exposure, strength_of
from bidloop.bidder.budgeting.notices import Feed
from bidloop.bidder.ledgers.base import Account, Fate, FleetLedger

MULTIPLIERS = (1e-4, 4.0)
LEASE_S = 300.0
"""A lease that is not renewed ends, so that a crashed bidder's goes back to the others."""
_RESPONSE = 0.01  # the least τ, as a share of the period
_WINS_PER_RESPONSE = 15  # with fewer, each single win would jolt the multiplier
_WAITS_PER_RESPONSE = 2
_GOAL_MARGIN = 0.02
_HURRY_FROM, _HURRY = 0.7, 4
_FINISH = 0.99  # the plan ends a little early, since a shortfall at the very end is final
_CREEP = 0.1  # of its pace, while no route is heard: the bids may have become too low to win
_BLIND_AT_ONCE, _BLIND_IN_ALL = 0.02, 0.25  # of the budget, for a route without notices
_BLIND_AT_FIRST = 0.05  # more, for one that is new
_LEARNING_AT_ONCE = 0.1
_LONGEST_PAUSE = 16  # a refused bid halves at each renewal, so this is four of them
_ROUNDING = 1e-9


@dataclass
class _News:
    """What the ledger has yet to be told. Bids are by route, at full price."""

    silent: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    won: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    wins: list[Win] = field(default_factory=list)


@dataclass
class _Renewal:
    now: float
    wanted: float
    lease: Leased
    """As it was when the renewal began."""
    news: _News
    committed: float = 0.0


class Lease:
    """Thread-safe, but `renew` belongs to one thread at a time. Times are epoch seconds."""

    def __init__(
        self,
        key: str,
        budget: float,
        start: float,
        end: float,
        *,
        traffic: Sequence[float] = (1.0,),
        lease_share: float = 0.005,
        hold_s: float = 60.0,
        lease_s: float = LEASE_S,
        multiplier: float = 1.0,
    ) -> None:
        if not (0 < budget < math.inf and -math.inf < start < end < math.inf):
            raise ValueError("a budget must be above 0, and its period must end after it starts")
        if not (len(traffic) and all(0 < weight < math.inf for weight in traffic)):
            raise ValueError("each weight of traffic must be above 0")
        if not (0 < lease_share <= 1 and hold_s > 0):
            raise ValueError("lease_share must be above 0 and at most 1, and hold_s above 0")
        check_amount(multiplier)
        self.multiplier = self._opening = _within_bounds(multiplier)
        """Multiply an impression's value by this before shading it."""
        self.need = self._opening
        """The multiplier that the budget alone asks for, before the goal's ceiling."""
        self.spent = self.unheard = 0.0
        """By all bidders, as of the last renewal: what was charged, and what is set aside."""
        self.key, self.start, self.end = account_key(key, start), start, end
        self.budget, self.learning_budget, self.hold_s = budget, 0.0, hold_s
        self.learning_room = 0.0
        """What this bidder may still bid on uncertainty."""
        self._name, self._lease_share, self._lease_s = secrets.token_hex(4), lease_share, lease_s
        self._times = np.linspace(start, end, len(traffic) + 1)
        self._shares = np.cumsum([0, *traffic]) / sum(traffic)
        self._free = self._refused = self._largest_bid = self._until = 0.0
        self._held: defaultdict[str, float] = defaultdict(float)
        self._rooms: dict[str, float] = {}  # for each route that is silent
        self._odds: dict[str, float] = {}
        self._drained, self._news, self._known = False, _News(), Account()
        self._lock = threading.Lock()

    @property
    def funded(self) -> bool:
        """Whether it is likely to cover a bid."""
        return self._free > self._refused

    @property
    def has_news(self) -> bool:
        return bool(self._news.silent or self._news.won or self._news.wins)

    @property
    def has_open_bids(self) -> bool:
        return self.has_news or sum(self._held.values()) > _ROUNDING * self.budget

    @property
    def idle(self) -> bool:
        """Whether it has nothing to tell the ledger, and nothing to get from it."""
        ample = self._free > max(self._wanted() / 2, self._refused)
        return not self.has_news and (ample or self._drained)

    def allows(self, route: str) -> bool:
        return self._rooms.get(route, 1) > 0

    def weight(self, route: str) -> float:
        """Of a bid without a notice, as a sign of an outage. Lowered bids are expected to lose."""
        return math.sqrt(min(self._odds.get(route, 1), 1))

    def take(self, amount: float, route: str, now: float, *, learning: bool = False) -> bool:
        """Hold a bid's full price. Bid only if True."""
        with self._lock:
            if not (self.start <= now < min(self.end, self._until) and self.allows(route)):
                return False
            if amount > self._free:
                if amount <= self.budget - self.spent - self.unheard:
                    self._largest_bid = max(self._largest_bid, amount)
                self._refused = min(amount, _LONGEST_PAUSE * max(self._free, 0))
                return False
            self._hold(amount, route, learning)
        return True

    def release(
        self, amount: float, route: str, fate: Fate, cost: float = 0.0, *, learning: bool = False
    ) -> None:
        """End a hold. What a win costs must have been charged, or be given to `tell`."""
        with self._lock:
            if fate is Fate.LOST:
                self._hold(-amount, route, learning)
            else:
                self._held[route] -= amount
                self._free += amount - cost if fate is Fate.WON else 0
                (self._news.won if fate is Fate.WON else self._news.silent)[route] += amount

    def tell(self, win: Win) -> None:
        """Charge a win at the next renewal."""
        with self._lock:
            self._news.wins.append(win)

    def _hold(self, amount: float, route: str, learning: bool) -> None:
        self._free -= amount
        self._held[route] += amount
        self.learning_room -= amount if learning else 0
        if route in self._rooms:
            self._rooms[route] -= amount

    def _wanted(self) -> float:
        """A small budget's share may be less than one bid."""
        return max(self._lease_share * self.budget, self._largest_bid)

    def _begin(self, now: float, *, closing: bool) -> _Renewal:
        with self._lock:
            wanted = 0.0 if closing or now >= self.end else self._wanted()
            self._free = min(self._free, wanted)  # at once, or it could be spent here and elsewhere
            held = sum(self._held.values())
            lease = Leased(self._free, held if held > _ROUNDING * self.budget else 0, now)
            news, self._news = self._news, _News()
        return _Renewal(now, wanted, lease, news)

    def _renewed(self, renewal: _Renewal, feeds: Mapping[str, Feed], stored: Account) -> Account:
        account, now, held = BudgetAccount.of(stored), renewal.now, renewal.lease.held
        known = self._known
        if account.spent < known.get("spent", 0) and account.corrections <= known["corrections"]:
            account = BudgetAccount.of(known)  # the ledger has lost its latest data
        for win in renewal.news.wins:
            account.charge(win)
        for route, amount in renewal.news.won.items():
            account.routes[route].closed += amount
        for route, amount in renewal.news.silent.items():
            feed, strength = feeds.get(route) or Feed(), strength_of(self.multiplier)
            account.routes[route].fall_silent(amount, strength, feed, now - self.hold_s)
        untold, margin = account.unheard(feeds, self.hold_s, now)
        own = [feeds[route] for route in account.routes if route in feeds]
        self._pace(account, account.spent + untold, own, now)
        account.leases = {
            name: lease
            for name, lease in account.leases.items()
            if name != self._name and not lease.is_abandoned(feeds, now)
        }
        renewal.committed = account.spent + untold + margin
        left = self.budget - renewal.committed - held
        left -= sum(lease.free + lease.held for lease in account.leases.values())
        if (free := max(min(renewal.wanted, left), 0)) or held:
            account.leases[self._name] = Leased(free, held, now, now + self._lease_s + self.hold_s)
        return account.stored()

    def _finish(self, renewal: _Renewal, feeds: Mapping[str, Feed], stored: Account) -> None:
        account, now, period = BudgetAccount.of(stored), renewal.now, self.end - self.start
        free, bidders = account.leases.get(self._name, Leased()).free, len(account.leases) or 1
        learning = self.learning_budget * min((now - self.start) / period + _LEARNING_AT_ONCE, 1)
        learning -= renewal.committed + sum(lease.held for lease in account.leases.values())
        rooms = {
            route: self._room(account.routes[route], feed, len(feeds), now)
            - self._held.get(route, 0)
            for route, feed in feeds.items()
            if feed.silent
        }
        with self._lock:
            self._free += free - renewal.lease.free
            self._drained, self._refused = free < renewal.wanted, self._refused / 2
            self._largest_bid, self._until = 0, now + self._lease_s
            self._rooms, self.learning_room, self._known = rooms, learning / bidders, stored
        self.need, self.spent = account.multiplier, account.spent
        self.unheard = renewal.committed - account.spent
        self.multiplier = min(self.need, _ceiling(account))
        strength = strength_of(self.multiplier)
        self._odds = {name: route.odds(strength) for name, route in account.routes.items()}

    def _room(self, exposure: Exposure, feed: Feed, routes: int, now: float) -> float:
        """Ever fewer bids go to a silent route, but some, or its return would go unseen."""
        lasted = max(now - max(feed.missed_since, self.start), 0) / (self.end - self.start)
        room = self.budget * (_BLIND_AT_ONCE + _BLIND_IN_ALL * math.sqrt(lasted) / routes)
        if feed.down:
            return room - exposure.blind
        return room + self.budget * _BLIND_AT_FIRST - sum(exposure.silent.values())

    def _abort(self, news: _News) -> None:
        with self._lock:
            self._news.wins += news.wins
            for own, earlier in ((self._news.silent, news.silent), (self._news.won, news.won)):
                for route, amount in earlier.items():
                    own[route] += amount

    def _pace(self, account: BudgetAccount, spending: float, feeds: list[Feed], now: float) -> None:
        now = min(max(now, self.start), self.end)
        if not account.multiplier:
            account.multiplier, account.at = self._opening, now
        before, after = np.interp([account.at, now], self._times, self._shares).tolist()
        to_come = max(_FINISH - before, _RESPONSE)
        # What is left, over the share of the traffic that is left to spend it on.
        pace = max(self.budget - account.paced, _ROUNDING * self.budget) / to_come
        if account.value:  # near its goal it cannot bid its way out of a quiet evening, so hurry
            pace *= 1 + _HURRY * max(min(account.cost / account.value, 1) - _HURRY_FROM, 0)
        response = _WINS_PER_RESPONSE * account.spent / max(account.wins, 1) / self.budget
        # What other bids win is known only when their notices come.
        wait = max((feed.wait_s for feed in feeds), default=0) / (self.end - self.start)
        response = max(min(response, to_come / 4), _RESPONSE, _WAITS_PER_RESPONSE * wait)
        deaf = feeds and all(f.silent and (account.wins or not f.down) for f in feeds)
        planned = max(after - before, 0) * (_CREEP if deaf else 1)
        step = (planned - (spending - account.paced) / pace) / response
        account.multiplier = _within_bounds(account.multiplier * math.exp(min(max(step, -1), 1)))
        account.at, account.paced = max(account.at, now), spending


def renew(
    ledger: FleetLedger,
    leases: Sequence[Lease],
    feeds: Mapping[str, Feed],
    now: float,
    *,
    closing: bool = False,
) -> None:
    """Report to the ledger and take new leases, or hand them back. It raises if the ledger does."""
    begun = {lease.key: (lease, lease._begin(now, closing=closing)) for lease in leases}
    changes = {key: partial(lease._renewed, own, feeds) for key, (lease, own) in begun.items()}
    try:
        accounts = ledger.update_many(changes)
    except BaseException:
        for lease, renewal in begun.values():
            lease._abort(renewal.news)
        raise
    for key, (lease, renewal) in begun.items():
        lease._finish(renewal, feeds, accounts[key])


def account_key(name: str, start: float) -> str:
    return f"{name}@{float(start)!r}"


def check_amount(amount: float) -> None:
    if not 0 <= amount < math.inf:
        raise ValueError(f"an amount must be a finite number from 0 up, not {amount!r}")


def _ceiling(account: BudgetAccount) -> float:
    if account.cost <= 0:
        return math.inf
    return math.exp(min(max((account.value / account.cost - 1) / _GOAL_MARGIN, 0), 10))


def _within_bounds(multiplier: float) -> float:
    return min(max(multiplier, MULTIPLIERS[0]), MULTIPLIERS[1])
