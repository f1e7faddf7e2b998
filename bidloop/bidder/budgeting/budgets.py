"""A lease for each campaign and day, planned by yesterday's traffic."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from bidloop.bidder.budgeting.account import BudgetAccount
from bidloop.bidder.budgeting.lease import Lease, account_key, renew
from bidloop.bidder.budgeting.notices import Feed
from bidloop.bidder.ledgers.base import Account, FleetLedger
from bidloop.bidder.scoring.rows import Array
from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.durations import HOUR_S

_IDLE_SYNC_S = 60
_STARVING_AFTER = 20  # requests
_EVEN_SHARE = 0.1  # of the plan, since today is never quite like yesterday
_TYPICAL_UNTIL = 0.85  # later in a day or a budget, the multiplier says little about the market


class Budgets:
    """`sync` belongs to one thread at a time. `cell` and `share` split off part of each budget.

    `terms` are options of each `Lease`.
    """

    def __init__(
        self,
        ledger: FleetLedger,
        campaigns: Sequence[Campaign],
        *,
        cell: str = "",
        share: float = 1.0,
        **terms: Any,
    ) -> None:
        if not 0 < share <= 1:
            raise ValueError("budget_share lies from above 0 to 1")
        Lease("", 1, 0, 1, **terms)  # bad terms fail here, and not on a campaign's first day
        self._ledger, self._share, self._terms = ledger, share, terms
        self._suffix = f"#{cell}" if cell else ""
        self._leases: dict[str, Lease] = {}
        self._retired: dict[str, Lease] = {}
        self._synced: dict[str, float] = {}
        self._typical: dict[str, float] = {}
        self._requests: Counter[int] = Counter()
        self._asked = 0
        self._line_up(campaigns)

    def changed(self, campaigns: Sequence[Campaign]) -> Self:
        """Its successor, in which those campaigns that stay keep their leases."""
        successor, names = copy.copy(self), {campaign.name for campaign in campaigns}
        for name in self._leases.keys() - names:
            self._retire(name)
        successor._typical = {name: m for name, m in self._typical.items() if name in names}
        successor._synced = {}
        successor._line_up(campaigns)
        return successor

    def lease_of(self, campaign: str) -> Lease | None:
        return self._leases.get(campaign)

    def count_request(self, now: float) -> None:
        self._requests[int(now // HOUR_S)] += 1
        self._asked += 1

    def starving(self) -> Array:
        """For each campaign, whether it has learning budget left and has not won of late."""
        starving: Array = self._can_learn & (self._won_at <= self._asked - _STARVING_AFTER)
        return starving

    def sync(self, feeds: Mapping[str, Feed], now: float) -> None:
        requests, self._requests = self._requests, Counter()
        traffic = self._ledger.update("@traffic", partial(_with_requests, new=dict(requests)))
        due = {}
        for at, campaign in enumerate(self.campaigns):
            if now >= self._day_ends[at]:
                self._open_day(at, now, traffic)
            if (lease := self.pacers[at]) is None:
                continue
            if not lease.idle or now >= self._synced.get(campaign.name, -np.inf) + _IDLE_SYNC_S:
                due[at] = lease
            elif not self.priorities[at]:
                self._note(at)
        spent = {at: lease.spent for at, lease in due.items()}
        renew(self._ledger, list(due.values()), feeds, now)
        for at, lease in due.items():
            if lease.spent > spent[at]:
                self._won_at[at] = self._asked
            self._note(at)
            self._synced[name := self.campaigns[at].name] = now
            elapsed = (now - lease.start) / (lease.end - lease.start)
            if max(elapsed, lease.spent / lease.budget) < _TYPICAL_UNTIL:
                self._typical[name] = lease.multiplier
        renew(self._ledger, list(self._retired.values()), feeds, now, closing=True)
        self._retired = {key: lease for key, lease in self._retired.items() if lease.has_open_bids}

    def note_refusal(self, at: int) -> None:
        """Campaigns that are out of money must not crowd out the others until the next `sync`."""
        if (lease := self.pacers[at]) is None or not lease.funded:
            self.priorities[at] = 0

    def correct(self, campaign: Campaign, billed: float, route: str | None, until: float) -> None:
        start = campaign.day_of(until - 1e-3)[0]  # a report up to midnight is of the day before

        def corrected(stored: Account) -> Account:
            account = BudgetAccount.of(stored)
            account.correct(billed, route, start, until)
            return account.stored()

        self._ledger.update(account_key(campaign.name + self._suffix, start), corrected)
        self._synced.pop(campaign.name, None)

    def close(self, feeds: Mapping[str, Feed], now: float) -> None:
        self.priorities[:] = 0
        leases = [*self._leases.values(), *self._retired.values()]
        renew(self._ledger, leases, feeds, now, closing=True)

    def _line_up(self, campaigns: Sequence[Campaign]) -> None:
        self.campaigns = campaigns
        self.pacers = [self._leases.get(campaign.name) for campaign in campaigns]
        self.multipliers = np.zeros(len(campaigns))
        """For each campaign, the factor on a value before it is shaded."""
        self.priorities = np.zeros(len(campaigns))
        """The factor on a value when campaigns are ranked. 0 while there is no money."""
        self._can_learn = np.zeros(len(campaigns), bool)
        self._won_at = np.zeros(len(campaigns), int)  # counted in requests
        self._day_ends = [-np.inf] * len(campaigns)
        for at, (campaign, lease) in enumerate(zip(campaigns, self.pacers, strict=True)):
            if lease and campaign.runs_at((lease.start + lease.end) / 2):
                self._day_ends[at] = lease.end  # even if the time zone has changed
                self._fund(lease, campaign)
                self._note(at)

    def _note(self, at: int) -> None:
        if lease := self.pacers[at]:
            # Not the multiplier: a campaign at its goal would be outranked by all that are behind,
            # and never win the cheap impression that lifts it off.
            self.priorities[at] = min(lease.need, lease.need**0.5) * lease.funded
            self.multipliers[at], self._can_learn[at] = lease.multiplier, lease.learning_room > 0

    def _retire(self, campaign: str) -> None:
        self._synced.pop(campaign, None)
        if lease := self._leases.pop(campaign, None):
            self._retired[lease.key] = lease

    def _fund(self, lease: Lease, campaign: Campaign) -> None:
        lease.budget = (campaign.daily_budget or 0) * self._share
        lease.learning_budget = campaign.daily_learning_budget * self._share

    def _open_day(self, at: int, now: float, traffic: Account) -> None:
        campaign = self.campaigns[at]
        self._retire(campaign.name)
        start, self._day_ends[at] = campaign.day_of(now)
        self.pacers[at], self.priorities[at] = None, 0
        if not campaign.runs_at(now):
            return
        name, first = campaign.name + self._suffix, int(start // HOUR_S) - 24
        hours = [traffic.get(str(first + hour), 0) for hour in range(24)]
        even = _EVEN_SHARE * sum(hours) / 24
        lease = self._retired.pop(account_key(name, start), None) or Lease(
            name,
            (campaign.daily_budget or 0) * self._share,
            start,
            self._day_ends[at],
            traffic=[count + even for count in hours] if all(hours) else [1],
            multiplier=self._typical.get(campaign.name, 1.0),
            **self._terms,
        )
        self._fund(lease, campaign)
        self.pacers[at] = self._leases[campaign.name] = lease


def _with_requests(account: Account, new: dict[int, int]) -> Account:
    """Requests by hour since the epoch, over all bidders, for the latest 50 hours that had any."""
    counts = account | {str(hour): account.get(str(hour), 0) + n for hour, n in new.items()}
    return {hour: counts[hour] for hour in sorted(counts, key=int)[-50:]}
