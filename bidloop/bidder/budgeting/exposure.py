"""What a budget's bids on one route have cost, and what they may have cost without a notice."""

import math
from dataclasses import dataclass, field

from bidloop.bidder.budgeting.backlog import Backlog, add_to, take_until
from bidloop.bidder.budgeting.notices import Feed
from bidloop_contract.durations import HOUR_S

_PRIOR_WINS = 5  # a route's own win rate weighs as much as so many of the campaign's wins
_MARGIN = 2  # bids creep up while their wins are untold, and so win more than earlier ones


def strength_of(multiplier: float) -> float:
    """Where few bids win, twice the bid wins about four times as often."""
    return multiplier**2


@dataclass
class Exposure:
    """Bids count at full price here. When its hold ends without a notice, a bid is `silent`. Once
    a notice has come for a later bid, it is `waiting`, and passes to `closed` as fast as stragglers
    come. If that notice ends an outage, the bid is in `doubt` instead.
    """

    silent: Backlog = field(default_factory=dict)
    strength: Backlog = field(default_factory=dict)
    """The same bids, each times its `strength_of`."""
    passed: float = 0.0
    passed_strength: float = 0.0
    """The sums of those two over the bids that notices have passed."""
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

    def odds(self, strength: float) -> float:
        """How much more often bids of this strength win than those that gave the win rate."""
        return strength * self.passed / self.passed_strength if self.passed_strength else 1.0

    def fall_silent(self, amount: float, strength: float, feed: Feed, bid_at: float) -> None:
        add_to(self.silent, bid_at, amount)
        add_to(self.strength, bid_at, amount * strength)
        self.blind += amount if feed.down else 0
        self.seen = self.seen or bid_at

    def charge(self, cost: float, into_s: float, *, of_outage: bool) -> float:
        """Returns the part of the cost that no report has held already."""
        hour = int(into_s // HOUR_S)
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
            start = hour * HOUR_S
            end = min(start + HOUR_S, self.latest)
            surely_heard += cost * (into_s >= end)
            heard += cost * (1 if into_s >= end else max(into_s - start, 0) / max(end - start, 1))
        # Part of an hour is a guess, on which no money is handed back.
        untold = max(billed - heard, min(billed - surely_heard, 0))
        self.closed += self._pass(until)
        self.blind = min(self.blind, sum(self.silent.values()))
        if not self.silent:
            self.closed += self.waiting
            self.waiting = self.silent_cost = 0
        if until >= self.doubt_at and not self.silent:
            self.closed += self.doubt
            self.doubt = self.doubt_cost = self.made_good = 0
        before, self.untold, self.billed, self.reported = self.untold, untold, billed, into_s
        return self.untold - before

    def follow(self, feed: Feed, hold_s: float) -> None:
        if feed.down or feed.heard_at <= self.seen:
            return
        late, wait_s = feed.lateness(hold_s)
        if feed.recovered_at > self.seen > 0:
            silent, spoiled = sum(self.silent.values()), take_until(self.silent, feed.outage_end)
            take_until(self.strength, feed.outage_end)
            self.doubt += spoiled + late * self.waiting
            self.doubt_cost += self.silent_cost * (spoiled / silent if silent else 1)
            self.unjudged = float(not feed.known)
            self.closed += (1 - late) * self.waiting
            self.waiting, self.doubt_at = 0, feed.outage_end
        if self.unjudged and feed.known:
            self.unjudged, rate = 0, feed.won / feed.offered if feed.offered else 1
            self.doubt_cost *= min(_MARGIN * rate, 1)
        self.waiting += self._pass(feed.reached)
        done = self.waiting * (1 - math.exp((self.seen - feed.heard_at) / wait_s) if late else 1)
        self.closed, self.waiting = self.closed + done, self.waiting - done
        self.blind, self.seen = 0, max(feed.heard_at, feed.recovered_at)

    def unheard(
        self, feed: Feed, hold_s: float, mean_cost: float, now: float
    ) -> tuple[float, float]:
        """What to set aside: the cost that is still to be told, and more to be safe."""
        rate, late = self._win_rate(feed, mean_cost), feed.lateness(hold_s)[0]
        silent, due = sum(self.silent.values()), now - feed.wait_s
        margin = _MARGIN + feed.wait_s / HOUR_S
        wary = min(margin * rate, 1) if feed.known else 1
        # The chance of a win, given that none was told within the hold.
        waiting = self.waiting * rate * late / (1 - rate * (1 - late)) if late else 0.0
        to_come = max(1 - self.made_good / (wary * self.doubt), 0) if self.doubt else 0.0
        odds = self.odds(sum(self.strength.values()) / silent) if silent else 1
        at_most = min(wary * max(odds / _MARGIN, 1), 1)
        self.silent_cost = (silent - self.blind) * at_most + self.blind
        if feed.down:
            self.silent_cost += waiting
            return to_come * self.doubt_cost, self.silent_cost
        expected = waiting + sum(
            amount * min(rate * self.odds(self.strength[at] / amount), 1)
            for at, amount in self.silent.items()
            if at > due and amount
        )
        aside = self.silent_cost + waiting * wary / rate
        return expected + to_come * self.doubt_cost, max(aside - expected, 0)

    def _pass(self, until: float) -> float:
        amount = take_until(self.silent, until)
        self.passed += amount
        self.passed_strength += take_until(self.strength, until)
        return amount

    def _win_rate(self, feed: Feed, mean_cost: float) -> float:
        """What is paid of the money that is bid."""
        usual = feed.won / feed.offered if feed.won and feed.known else 1.0
        paid = max(sum(self.hours.values()) + self.untold - min(self.made_good, self.doubt), 0)
        if not (prior := _PRIOR_WINS * mean_cost):
            return usual
        return min((paid + prior) / (self.closed + prior / usual), 1)
