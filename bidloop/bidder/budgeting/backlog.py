"""Bids that notices have not caught up with: their full price, by the second they were made."""

import math

Backlog = dict[int, float]
_MOST_ENTRIES = 16


def add_to(backlog: Backlog, bid_at: float, amount: float) -> None:
    """To stay small, it dates some bids later than they were, which only keeps them longer."""
    second = math.ceil(bid_at)
    backlog[second] = backlog.get(second, 0.0) + amount
    if len(backlog) > _MOST_ENTRIES:
        seconds = sorted(backlog)
        at = min(range(1, _MOST_ENTRIES), key=lambda n: seconds[n + 1] - seconds[n - 1])
        backlog[seconds[at + 1]] += backlog.pop(seconds[at])


def take_until(backlog: Backlog, until: float) -> float:
    return sum(backlog.pop(second) for second in list(backlog) if second <= math.ceil(until))
