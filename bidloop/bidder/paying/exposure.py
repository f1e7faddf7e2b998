"""What a budget's bids on one route have cost, and what they may have cost without a notice."""

import math
from dataclasses import dataclass, field

from bidloop.bidder.paying.notices import Feed

_HOUR_S = 3600
_PRIOR_WINS = 5  # a route's own win rate weighs as much as so many of the campaign's wins
_DOUBT_MARGIN = 2  # bids creep up during an outage, and so win more than they did before it


@dataclass
class Exposure:
    """Bids count at full price here. When its hold ends without a notice, a bid is `silent`. Once
    any notice shows that the route works, it is `waiting`, and passes to `closed` as fast as
    notices come. If that notice ends an outage, the bid is in `doubt` instead.
    """

    silent: float = 0.0
    waiting: float = 0.0
    closed: float = 0.0
    doubt: float = 0.0
    blind: float = 0.0
    """The part of `silent` that came after the outage was noticed."""
    silent_cost: float = 0.0
    doubt_cost: float = 0.0
    """What is set aside for those two. It was judged when the bids were made."""
    unjudged: float = 0.0
    """1 while `doubt` is at full price, since the route's win rate is not known yet."""
    silent_at: float = 0.0
    """When `silent` last grew."""
    doubt_at: float = 0.0
    seen: float = 0.0
    """The time of the route's latest notice that has been taken into account."""
    hours: dict[int, float] = field(default_factory=dict)
    """What notices have charged, by the hour of the period in which the bid was made."""
    latest: float = 0.0
    """The latest such bid, in seconds into the period."""
    made_good: float = 0.0
    """The part of that which came for bids of an outage."""
    untold: float = 0.0
    """What the exchange's report has, beyond the notices."""
    billed: float = 0.0
    reported: float = 0.0
    """That report's amount, and where it ends, in seconds into the period."""

    def fall_silent(self, amount: float, feed: Feed, bid_at: float) -> None:
        self.silent, self.silent_at = self.silent + amount, bid_at
        self.blind += amount if feed.down else 0
        self.seen = self.seen or bid_at

    def charge(self, cost: float, into_s: float, *, of_outage: bool) -> float:
        """Returns the part of the cost that no report has held already."""
        hour = int(into_s // _HOUR_S)
        self.hours[hour] = self.hours.get(hour, 0.0) + cost
        self.latest = max(self.latest, into_s)
        known = min(cost, max(self.untold, 0)) if into_s < self.reported else 0.0
        self.untold -= known
        self.made_good += cost - known if of_outage else 0
        return cost - known

    def correct(self, billed: float, into_s: float, until: float) -> float:
        """Take the exchange's word for the bids up to a time. Returns the change in spending."""
        if (billed, into_s) == (self.billed, self.reported):
            return 0.0
        heard = surely_heard = 0.0
        for hour, cost in self.hours.items():
            start = hour * _HOUR_S
            end = min(start + _HOUR_S, self.latest)
            surely_heard += cost * (into_s >= end)
            heard += cost * (1 if into_s >= end else max(into_s - start, 0) / max(end - start, 1))
        # Part of an hour is a guess, on which no money is handed back.
        untold = max(billed - heard, min(billed - surely_heard, 0))
        if until >= self.silent_at:
            self.closed += self.silent + self.waiting
            self.silent = self.waiting = self.blind = self.silent_cost = 0
        if until >= self.doubt_at and not self.silent:
            self.closed += self.doubt
            self.doubt = self.doubt_cost = self.made_good = 0
        before, self.untold, self.billed, self.reported = self.untold, untold, billed, into_s
        return self.untold - before

    def follow(self, feed: Feed, hold_s: float) -> None:
        if feed.down or feed.heard_at <= self.seen:
            return
        late, wait_s = feed.lateness(hold_s)
        if feed.outage_end > self.seen > 0:
            self.doubt += self.silent + late * self.waiting
            self.doubt_cost += self.silent_cost
            self.unjudged = float(not feed.known)
            self.closed += (1 - late) * self.waiting
            self.waiting, self.doubt_at = 0, feed.outage_end
        else:
            self.waiting += self.silent
        if self.unjudged and feed.known:
            self.unjudged, rate = 0, feed.won / feed.offered if feed.offered else 1
            self.doubt_cost *= min(_DOUBT_MARGIN * rate, 1)
        done = self.waiting * (1 - math.exp((self.seen - feed.heard_at) / wait_s) if late else 1)
        self.closed, self.waiting = self.closed + done, self.waiting - done
        self.silent, self.blind, self.seen = 0, 0, max(feed.heard_at, feed.outage_end)

    def unheard(self, feed: Feed, hold_s: float, mean_cost: float) -> tuple[float, float]:
        """What to set aside: for bids that are overdue, and for those since the last notice."""
        rate, late = self._win_rate(feed, mean_cost), feed.lateness(hold_s)[0]
        # The chance of a win, given that none was told within the hold.
        waiting = self.waiting * rate * late / (1 - rate * (1 - late)) if late else 0.0
        self.silent_cost = self.silent * (rate if feed.known else 1)
        if feed.down:
            wary = min(_DOUBT_MARGIN * rate, 1) if feed.known else 1
            self.silent_cost = (self.silent - self.blind) * wary + self.blind + waiting
            waiting = 0.0
        to_come = max(1 - self.made_good / (rate * self.doubt), 0) if self.doubt else 0.0
        return waiting + to_come * self.doubt_cost, self.silent_cost

    def _win_rate(self, feed: Feed, mean_cost: float) -> float:
        """What is paid of the money that is bid."""
        usual = feed.won / feed.offered if feed.won and feed.known else 1.0
        paid = max(sum(self.hours.values()) + self.untold - self.made_good, 0)
        if not (prior := _PRIOR_WINS * mean_cost):
            return usual
        return min((paid + prior) / (self.closed + prior / usual), 1)
