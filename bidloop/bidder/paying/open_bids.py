"""Bids that wait for their outcome, and what each outcome changes."""

import math
import threading
from collections import OrderedDict
from dataclasses import dataclass

from bidloop.bidder.choosing.creatives import Evidence
from bidloop.bidder.choosing.frequency import FrequencyCaps
from bidloop.bidder.decisions import Decision
from bidloop.bidder.paying.pacing import Pacer
from bidloop.bidder.paying.supply_paths import Shading

MAX_OPEN = 100_000
"""So many bids can wait at once, and as many lost ones are kept in case a win is told late."""


@dataclass(frozen=True)
class _Bid:
    decision: Decision
    pacer: Pacer
    capped_user: str | None


class OpenBids:
    """Thread-safe. A bid of which nothing is heard within `hold_s` counts as lost."""

    def __init__(self, shader: Shading, evidence: Evidence, hold_s: float) -> None:
        self.caps = FrequencyCaps()
        self._shader, self._evidence, self._hold_s = shader, evidence, hold_s
        self._open: OrderedDict[str, _Bid] = OrderedDict()
        self._lost: OrderedDict[str, _Bid] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, auction: str) -> bool:
        return auction in self._open

    def place(self, decision: Decision, pacer: Pacer, cap: int | None) -> bool:
        """Set the money and the view aside. False if either cannot be had."""
        user = decision.user if cap else None
        with self._lock:
            if decision.id in self._open or len(self._open) >= MAX_OPEN:
                return False
            if not pacer.reserve(decision.id, decision.cost(), decision.time):
                return False
            if user and cap and not self.caps.take(user, decision.campaign, cap, decision.time):
                pacer.settle(decision.id, 0.0)
                return False
            self._open[decision.id] = _Bid(decision, pacer, user)
            self._lost.pop(decision.id, None)
        return True

    def won(self, auction: str, price: float | None, minimum: float | None) -> Decision | None:
        _check(price, minimum)
        with self._lock:
            in_time = auction in self._open
            bid = (self._open if in_time else self._lost).pop(auction, None)
        if bid is None:
            return None
        decision, scores = bid.decision, bid.decision.scores
        bid.pacer.settle(auction, decision.cost(price), decision.value)
        if decision.creative is not None:
            conversions = scores.get("p_click", 1.0) * scores.get("p_conversion", 1.0)
            self._evidence.add(decision.campaign, decision.creative, conversions)
        if in_time:
            self._shader.learn(decision.context, decision.bid, True, minimum)
        elif bid.capped_user:
            self.caps.correct(bid.capped_user, decision.campaign, decision.time, 1)
        return decision

    def lost(self, auction: str, minimum: float | None) -> Decision | None:
        _check(minimum)
        if decision := self.withdraw(auction):
            self._shader.learn(decision.context, decision.bid, False, minimum)
        return decision

    def withdraw(self, auction: str) -> Decision | None:
        with self._lock:
            if (bid := self._open.pop(auction, None)) is None:
                return None
            self._lost[auction] = bid
            if len(self._lost) > MAX_OPEN:
                self._lost.popitem(last=False)
        decision = bid.decision
        bid.pacer.settle(auction, 0.0)
        if bid.capped_user:
            self.caps.correct(bid.capped_user, decision.campaign, decision.time, -1)
        return decision

    def expire(self, now: float) -> None:
        while True:
            with self._lock:
                oldest = next(iter(self._open.values()), None)
            if oldest is None or oldest.decision.time + self._hold_s > now:
                return
            self.lost(oldest.decision.id, None)


def _check(*prices: float | None) -> None:
    for price in prices:
        if price is not None and not 0 <= price < math.inf:
            raise ValueError(f"a price must be a finite number from 0 up, not {price!r}")
