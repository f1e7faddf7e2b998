"""A pacer for each campaign and day, planned by yesterday's traffic."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from bidloop.bidder.paying.ledger import Account, Ledger
from bidloop.bidder.paying.pacing import Pacer
from bidloop.campaigns import Campaign

_HOUR_S = 3600
_IDLE_SYNC_S = 60
_EVEN_SHARE = 0.1  # of the plan, since today is never quite like yesterday
_TYPICAL_UNTIL = 0.85  # later in a day or a budget, the multiplier says little about the market


class Budgets:
    """`sync` belongs to one thread at a time. `cell` and `share` split off part of each budget."""

    def __init__(
        self,
        ledger: Ledger,
        campaigns: Sequence[Campaign],
        *,
        cell: str = "",
        share: float = 1.0,
        lease_share: float = 0.005,
        hold_s: float = 60.0,
    ) -> None:
        if not (0 < share <= 1 and 0 < lease_share <= 1 and hold_s > 0):
            raise ValueError("budget_share and lease_share lie from above 0 to 1, hold_s above 0")
        self.pacers: list[Pacer | None] = [None] * len(campaigns)
        self.multipliers = np.zeros(len(campaigns))
        """For each campaign, the factor on a value before it is shaded."""
        self.priorities = np.zeros(len(campaigns))
        """The factor on a value when campaigns are ranked. 0 while there is no money."""
        self._ledger, self._campaigns, self._share = ledger, campaigns, share
        self._suffix = f"#{cell}" if cell else ""
        self._lease_share, self._hold_s = lease_share, hold_s
        self._days = [(0.0, 0.0)] * len(campaigns)
        self._synced = [0.0] * len(campaigns)
        self._typical = [1.0] * len(campaigns)
        self._retired: list[tuple[float, Pacer]] = []
        self._requests: Counter[int] = Counter()

    def count_request(self, now: float) -> None:
        self._requests[int(now // _HOUR_S)] += 1

    def sync(self, now: float) -> None:
        requests, self._requests = self._requests, Counter()
        traffic = self._ledger.update("@traffic", partial(_with_requests, new=dict(requests)))
        for at in range(len(self._campaigns)):
            if now >= self._days[at][1]:
                self._open_day(at, now, traffic)
            if (pacer := self.pacers[at]) is None:
                continue
            if not pacer.idle or now >= self._synced[at] + _IDLE_SYNC_S:
                pacer.sync(now)
                self._synced[at] = now
            elif self.priorities[at]:
                continue
            # Not the multiplier: a campaign at its goal would be outranked by all that are behind,
            # and never win the cheap impression that lifts it off.
            self.priorities[at] = min(pacer.need, pacer.need**0.5) * pacer.funded
            self.multipliers[at] = pacer.multiplier
            start, end = self._days[at]
            budget = (self._campaigns[at].daily_budget or 0) * self._share
            if max((now - start) / (end - start), pacer.spent / budget) < _TYPICAL_UNTIL:
                self._typical[at] = pacer.multiplier
        for _, pacer in self._retired:
            if pacer.has_news:
                pacer.close(now)
        self._retired = [(until, pacer) for until, pacer in self._retired if now < until]

    def note_refusal(self, at: int) -> None:
        """Campaigns that are out of money must not crowd out the others until the next `sync`."""
        if (pacer := self.pacers[at]) is None or not pacer.funded:
            self.priorities[at] = 0

    def close(self, now: float) -> None:
        self.priorities[:] = 0
        for pacer in filter(None, [*self.pacers, *(pacer for _, pacer in self._retired)]):
            pacer.close(now)

    def _open_day(self, at: int, now: float, traffic: Account) -> None:
        campaign = self._campaigns[at]
        if yesterday := self.pacers[at]:
            self._retired.append((now + _HOUR_S, yesterday))  # notices may yet come
        start, end = self._days[at] = campaign.day_of(now)
        self.pacers[at], self.priorities[at], self._synced[at] = None, 0, -np.inf
        if not campaign.runs_at(now):
            return
        first = int(start // _HOUR_S) - 24
        hours = [traffic.get(str(first + hour), 0) for hour in range(24)]
        even = _EVEN_SHARE * sum(hours) / 24
        self.pacers[at] = Pacer(
            self._ledger,
            campaign.name + self._suffix,
            (campaign.daily_budget or 0) * self._share,
            start,
            end,
            traffic=[count + even for count in hours] if all(hours) else [1],
            lease_share=self._lease_share,
            hold_s=self._hold_s,
            multiplier=self._typical[at],
        )


def _with_requests(account: Account, new: dict[int, int]) -> Account:
    """Requests by hour since the epoch, over all bidders, for the latest 50 hours that had any."""
    counts = account | {str(hour): account.get(str(hour), 0) + n for hour, n in new.items()}
    return {hour: counts[hour] for hour in sorted(counts, key=int)[-50:]}
