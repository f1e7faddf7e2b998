"""Whether win notices come on each route, and how long they take, over all bidders."""

import logging
import math
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial

from bidloop.bidder.budgeting.backlog import Backlog, add_to, take_until
from bidloop.bidder.budgeting.flat import flatten, unflatten
from bidloop.bidder.ledgers.base import Account, Ledger

_KEY = "@notices"
_MEMORY_WINS = 200
_KNOWN_WINS = 10  # fewer tell too little of a route's win rate
_MISSED_WINS = 15  # so long a run of bad luck has a chance of 1 in 3 million
_MISSED_BIDS = 350  # the same, while the win rate is unknown
_ODD = 30  # bids on a new route without any notice
_USUAL = 0.98
_FORGET_S = 30 * 86_400

_log = logging.getLogger("bidloop.bidder")


@dataclass
class Feed:
    """The win notices of one route. An outage is a silence that bad luck does not explain."""

    delays: dict[int, float] = field(default_factory=dict)
    """Recent wins by delay. Those under n took up to 2ⁿ seconds."""
    offered: float = 0.0
    """The bids that those wins came of, at full price, without any that were told to be lost."""
    won: float = 0.0
    """The same of the winning bids alone."""
    reached: float = 0.0
    """When the latest bid that got a notice was made. Of later bids, silence says nothing."""
    behind_s: float = 0.0
    """How long that notice took."""
    beyond: Backlog = field(default_factory=dict)
    """The later bids."""
    heard_at: float = 0.0
    missed: float = 0.0
    """The bids since then that got no notice, at full price."""
    missed_bids: float = 0.0
    missed_since: float = 0.0
    outage_start: float = 0.0
    """The latest outage touched the bids from this time on."""
    outage_end: float = 0.0
    recovered_at: float = 0.0
    down: float = 0.0
    """1 during an outage."""

    @property
    def known(self) -> bool:
        return sum(self.delays.values()) >= _KNOWN_WINS

    @property
    def silent(self) -> bool:
        """In an outage, or never heard from though bids are overdue."""
        return bool(self.down or (self.missed_bids and not self.delays))

    @property
    def usual_s(self) -> float:
        """Nearly all notices come within this time."""
        left = (1 - _USUAL) * sum(self.delays.values())
        for power in sorted(self.delays, reverse=True):
            if (left := left - self.delays[power]) < 0:
                return float(2**power)
        return 0.0

    @property
    def wait_s(self) -> float:
        """How long a notice takes on average, or of late if that is longer."""
        total = sum(0.75 * 2**n * wins for n, wins in self.delays.items())
        return max(total / (sum(self.delays.values()) or 1), self.behind_s)

    def lateness(self, hold_s: float) -> tuple[float, float]:
        """The share of notices that outlast a hold and the quickest, and by how long on average."""
        past_s = max(hold_s, self.behind_s)
        late = {0.75 * 2**n - past_s: wins for n, wins in self.delays.items() if 2**n > 2 * past_s}
        if not (count := sum(late.values())):
            return 0.0, 0.0
        return count / sum(self.delays.values()), sum(s * n for s, n in late.items()) / count

    def spoils(self, bid_at: float) -> bool:
        """Whether a bid fell into the latest outage."""
        return self.outage_start <= bid_at and bool(self.down or bid_at < self.outage_end)

    def take(self, news: "_News", now: float) -> None:
        if wins := sum(news.delays.values()):
            is_new = not self.delays
            if self.silent and not self.down:  # its notices may not have been set up until now
                self.down, self.outage_start = 1, self.missed_since - 1
            kept = math.exp(-wins / _MEMORY_WINS)
            faded = {n: kept * count for n, count in self.delays.items() if kept * count > 0.01}
            self.delays = dict(Counter(faded) + news.delays)
            self.heard_at = max(self.heard_at, news.heard_at)
            self.reached, self.behind_s = max((self.reached, self.behind_s), news.latest)
            if self.down:  # a new route's notices may simply be this slow
                self.outage_end, self.recovered_at = news.earliest - 1 if is_new else now, now
                take_until(self.beyond, self.outage_end)
            self.offered = kept * (self.offered + take_until(self.beyond, self.reached)) + news.won
            self.won = kept * self.won + news.won
            self.missed = self.missed_bids = self.missed_since = self.down = 0
        for second, (amount, bids) in news.missed.items():
            if second < self.reached:
                self.offered += 0 if self.spoils(second) else amount
            else:
                add_to(self.beyond, second, amount)
            if second >= self.heard_at:
                self.missed, self.missed_bids = self.missed + amount, self.missed_bids + bids
                self.missed_since = self.missed_since or second
        if not self.down and self._misses_too_many() and now > self.missed_since + self.usual_s:
            self.down, self.outage_start = 1, self.missed_since - self.usual_s

    def _misses_too_many(self) -> bool:
        """Judged by money and not by count, since lower bids win less often."""
        if self.known:
            return self.missed * sum(self.delays.values()) > _MISSED_WINS * self.offered
        return self.missed_bids >= _MISSED_BIDS


@dataclass
class _News:
    delays: Counter[int] = field(default_factory=Counter)
    won: float = 0.0
    heard_at: float = 0.0
    earliest: float = math.inf
    latest: tuple[float, float] = 0.0, 0.0
    """When the latest winning bid was made, and how long its notice took."""
    missed: dict[int, tuple[float, int]] = field(default_factory=dict)
    """By the second of the bid, their amount and number."""


class Notices:
    """Thread-safe. `feeds` is as of the last `sync`."""

    def __init__(self, ledger: Ledger) -> None:
        self.feeds: dict[str, Feed] = {}
        self._ledger, self._lock = ledger, threading.Lock()
        self._news: defaultdict[str, _News] = defaultdict(_News)

    def feed(self, route: str) -> Feed:
        return self.feeds.get(route) or Feed()

    @property
    def problem(self) -> str | None:
        silent = {name: feed for name, feed in self.feeds.items() if feed.silent}
        routes = [f'"{n}"' for n, feed in silent.items() if feed.down or feed.missed_bids >= _ODD]
        if not routes:
            return None
        return (
            f"Win notices do not come from the route {', '.join(routes)}, so bids there count as "
            "spent and are few. Check that the exchange reaches the notice URL."
        )

    def heard(self, route: str, amount: float, bid_at: float, now: float) -> None:
        with self._lock:
            news = self._news[route]
            news.delays[math.ceil(math.log2(max(now - bid_at, 1)))] += 1
            news.won, news.heard_at = news.won + amount, max(news.heard_at, now, bid_at)
            news.earliest = min(news.earliest, bid_at)
            news.latest = max(news.latest, (bid_at, max(now - bid_at, 0)))

    def missed(self, route: str, amount: float, bid_at: float) -> None:
        """A bid has come to the end of its hold without a notice."""
        with self._lock:
            missed, second = self._news[route].missed, math.ceil(bid_at)
            total, bids = missed.get(second, (0.0, 0))
            missed[second] = total + amount, bids + 1

    def sync(self, now: float) -> None:
        """If the ledger raises, the news is lost. The accounts still hold those bids' money."""
        with self._lock:
            news, self._news = self._news, defaultdict(_News)
        before = self.problem
        self.feeds = unflatten(self._ledger.update(_KEY, partial(_taken, news, now)), Feed)
        if self.problem != before:
            _log.warning("%s", self.problem or "Win notices come again.")


def _taken(news: dict[str, _News], now: float, account: Account) -> Account:
    feeds = unflatten(account, Feed)
    for route in {*feeds, *news}:
        feed = feeds.setdefault(route, Feed())
        feed.take(news.get(route) or _News(), now)
        if route not in news and now > max(feed.heard_at, feed.missed_since) + _FORGET_S:
            del feeds[route]
    return flatten(feeds)
