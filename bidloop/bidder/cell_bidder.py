"""Bidding under an experiment and a canary: a `Bidder` for each cell."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from bidloop.bidder.bidder import Bidder, Whole
from bidloop.bidder.decisions import Decision, Request
from bidloop.bidder.ledgers.base import Ledger
from bidloop.bidder.scoring.deployment import Assignment
from bidloop.bidder.scoring.model import Model, NoVersionError
from bidloop.bidder.upkeep import attempt, repeat
from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.models.shading import Shader

_RETIRED_AFTER_S = 3600

_log = logging.getLogger("bidloop.bidder")


@dataclass(frozen=True)
class Placement:
    """What was decided about one request."""

    request: Request
    time: float
    cell: str | None
    marks: dict[str, int]
    """`version` and `canary`, to log with the impression."""
    decision: Decision | None = None
    """The bid to make."""
    withheld: Decision | None = None
    """In a holdout, the bid that would have been made."""

    def record(self) -> dict[str, Any]:
        """A line for the log that `bids` under [experiment] names."""
        bid = self.decision or self.withheld
        return {
            "id": self.request.id,
            "time": round(self.time, 3),
            "user": self.request.user,
            "cell": self.cell,
            "campaign": bid and bid.campaign,
            "bid": bid and bid.bid,
            "withheld": self.withheld is not None,
            "features": dict(self.request.features),
            **self.marks,
        }


class _Account(NamedTuple):
    name: str
    share: float
    policy: str | None


class CellBidder:
    """A `Bidder` for each cell of the experiment that the model topic announces, and its canary.

    Each cell paces its own share of a budget. The whole is capped too, so that an experiment which
    starts or changes at noon does not get the day's money again.

    Parameters
    ----------
    model, campaigns, ledger, options
        As for a `Bidder`.
    policies
        By the name that a cell gives as its `policy`, the options that it changes.

    Examples
    --------
    >>> from bidloop.bidder import Campaign, MemoryLedger, Model, Request
    >>> shoes = Campaign(name="shoes", target_cpa=20, daily_budget=500)
    >>> policies = {"cautious": {"explore": 0}}
    >>> with CellBidder(Model.load("out"), [shoes], MemoryLedger(), policies=policies) as bidder:
    ...     placement = bidder.decide(Request("a1", {"site": "news"}, user="u7"))
    >>> placement.cell, placement.decision.campaign  # no experiment is running
    (None, 'shoes')
    """

    def __init__(
        self,
        model: Model,
        campaigns: Iterable[Campaign],
        ledger: Ledger,
        *,
        policies: Mapping[str, Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self.bidders: dict[_Account, Bidder] = {}
        self._model, self._ledger, self._policies = model, ledger, policies or {}
        self._options: dict[str, Any] = options | {"shader": options.get("shader") or Shader()}
        self._whole = Bidder(model, campaigns, ledger, **self._options)
        """It decides nothing, and keeps the whole budgets and every cell's bids."""
        self.lost, self.correct = self._whole.lost, self._whole.correct
        self._sync_s, self._synced_at = options.get("sync_s", 2.0), -float("inf")
        self._used: dict[_Account, float] = {}
        self._syncing = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        for policy in self._policies:  # bad options fail here, and not at a request
            self._new_bidder(_Account("*", 1.0, policy))

    @property
    def problem(self) -> str | None:
        return self._whole.problem

    def decide(self, request: Request) -> Placement:
        now = time.time() if request.time is None else request.time
        if self._thread is None and now >= self._synced_at + self._sync_s:
            attempt(partial(self.sync, now))
        try:
            assigned = self._model.assign(request.id, request.user, now)
        except NoVersionError:
            return Placement(request, now, None, {})
        cell, marks = assigned.cell.name if assigned.cell else None, assigned.marks()
        factor, note = assigned.factor(request.features), [cell, marks, list(request.features)]
        decision = self._bidder(assigned, now).decide(
            request,
            factor=lambda _: factor,
            model=assigned,
            reserve=not assigned.holdout,
            note=note,
        )
        if assigned.holdout:
            return Placement(request, now, cell, marks, withheld=decision)
        return Placement(request, now, cell, marks, decision)

    def won(
        self, auction: str, price: float | None = None, minimum_to_win: float | None = None
    ) -> Placement | None:
        """None for a repeat, and for an unknown auction. Its request has only the route taken."""
        if (bid := self._whole.won(auction, price, minimum_to_win)) is None:
            return None
        cell, marks, names = bid.note or (None, {}, bid.features)  # a plain `Bidder` leaves none
        features = {name: bid.features[name] for name in names}
        request = Request(bid.id, features, bid.user, [bid.route], bid.time, consent=bid.consent)
        return Placement(request, bid.time, cell, marks, bid)

    def update(self, campaigns: Iterable[Campaign]) -> None:
        """Go on with these campaigns, in every cell."""
        with self._syncing:
            self._whole.update(campaigns)
            bidders = list(self.bidders.values())
        for bidder in bidders:
            bidder.update(self._whole.campaigns)

    def sync(self, now: float | None = None) -> None:
        with self._syncing:
            self._synced_at = now = time.time() if now is None else now
            self._whole.sync(now)
            for account, bidder in list(self.bidders.items()):
                if now > self._used[account] + _RETIRED_AFTER_S:
                    del self.bidders[account]
                    _close(bidder, now, threaded=self._thread is not None)

    def close(self, now: float | None = None) -> None:
        """Hand the unspent leases back."""
        self._stopping.set()
        with self._syncing:
            now = time.time() if now is None else now
            for bidder in self.bidders.values():
                _close(bidder, now, threaded=self._thread is not None)
            self._whole.close(now)

    def __enter__(self) -> Self:
        attempt(self.sync)
        self._thread = repeat(self.sync, self._sync_s, self._stopping)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()
        with suppress(OSError):  # the leases then go back by themselves
            self.close()

    def _bidder(self, assigned: Assignment, now: float) -> Bidder:
        """A holdout borrows the first bidding cell's, to tell what it would have bid."""
        cell, experiment, account = assigned.cell, assigned.experiment, _Account("*", 1.0, None)
        if cell and experiment:
            cell = next(c for c in experiment.cells if not c.holdout) if cell.holdout else cell
            name = f"{experiment.name}/{cell.name}"
            account = _Account(name, experiment.budgets[cell.name], cell.policy)
        self._used[account] = now
        if (bidder := self.bidders.get(account)) is None:
            with self._syncing:
                if (bidder := self.bidders.get(account)) is None:
                    bidder = self._new_bidder(account)
                    self.bidders[account] = bidder.__enter__() if self._thread else bidder
        return bidder

    def _new_bidder(self, account: _Account) -> Bidder:
        if account.policy and account.policy not in self._policies:
            _log.error(
                'Cell %s bids as usual: there is no policy "%s"', account.name, account.policy
            )
        options = {**self._options, **self._policies.get(account.policy or "", {})}
        options |= {"cell": account.name, "budget_share": account.share}
        whole = Whole(self._whole.bids, lambda name: self._whole.budgets.lease_of(name))
        return Bidder(self._model, self._whole.campaigns, self._ledger, whole=whole, **options)


def _close(bidder: Bidder, now: float, *, threaded: bool) -> None:
    if threaded:
        bidder.__exit__()
    else:
        bidder.close(now)
