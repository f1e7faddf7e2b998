"""Bidding under an experiment and a canary: a `Bidder` for each cell, behind one front."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from bidloop.bidder.bidder import Bidder
from bidloop.bidder.decisions import Decision, Request
from bidloop.bidder.paying.budgets import Budgets
from bidloop.bidder.paying.ledger import Ledger
from bidloop.bidder.paying.open_bids import MAX_OPEN
from bidloop.bidder.paying.pacing import Pacer
from bidloop.bidder.scoring.deployment import Assignment
from bidloop.bidder.scoring.model import Model, NoVersionError
from bidloop.campaigns import Campaign
from online_models.shading import Shader

_RETIRED_AFTER_S = 25 * 3600  # its frequency caps matter for a day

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
    """Takes what `Bidder` does. `policies` holds, by name, the options that a policy changes.

    Each cell paces its own share of a budget. The whole is capped too, so that an experiment which
    starts or changes at noon does not get the day's money again.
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
        self._model, self._campaigns, self._ledger = model, tuple(campaigns), ledger
        self._policies = policies or {}
        self._options = options | {"shader": options.get("shader") or Shader()}
        self._positions = {campaign.name: at for at, campaign in enumerate(self._campaigns)}
        leases = {key: options[key] for key in ("lease_share", "hold_s") if key in options}
        self._whole = Budgets(ledger, self._campaigns, **leases)
        self._sync_s, self._synced_at = options.get("sync_s", 2.0), -float("inf")
        self._used: dict[_Account, float] = {}
        self._placed: OrderedDict[str, tuple[Placement, Bidder, Pacer]] = OrderedDict()
        self._lock, self._syncing = threading.Lock(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        for policy in (None, *self._policies):  # bad options fail here, and not at a request
            self._new_bidder(_Account("*", 1.0, policy))

    def decide(self, request: Request) -> Placement:
        now = time.time() if request.time is None else request.time
        if self._thread is None and now >= self._synced_at + self._sync_s:
            self.sync(now)
        try:
            assigned = self._model.assign(request.id, request.user, now)
        except NoVersionError:
            return Placement(request, now, None, {})
        cell, marks = assigned.cell.name if assigned.cell else None, assigned.marks()
        bidder, factor = self._bidder(assigned, now), assigned.factor(request.features)
        decision = bidder.decide(
            request, factor=lambda _: factor, model=assigned, reserve=not assigned.holdout
        )
        if decision is None or assigned.holdout:
            return Placement(request, now, cell, marks, withheld=decision)
        pacer = self._whole.pacers[self._positions[decision.campaign]]
        if pacer is None or not pacer.reserve(request.id, decision.cost(), now):
            bidder.withdraw(request.id)
            return Placement(request, now, cell, marks)
        placement = Placement(request, now, cell, marks, decision)
        with self._lock:
            self._placed[request.id] = placement, bidder, pacer
            if len(self._placed) > 2 * MAX_OPEN:
                self._placed.popitem(last=False)
        return placement

    def won(
        self, auction: str, price: float | None = None, minimum_to_win: float | None = None
    ) -> Placement | None:
        """None for a repeat, and for an unknown auction."""
        if (placed := self._placed.get(auction)) is None:
            return None
        placement, bidder, pacer = placed
        if (decision := bidder.won(auction, price, minimum_to_win)) is None:
            return None
        pacer.settle(auction, decision.cost(price))
        with self._lock:
            self._placed.pop(auction, None)
        return placement

    def lost(self, auction: str, minimum_to_win: float | None = None) -> None:
        if placed := self._placed.get(auction):  # it stays, in case a win is told late
            placed[1].lost(auction, minimum_to_win)
            placed[2].settle(auction, 0.0)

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
        self.sync()
        self._thread = threading.Thread(target=self._keep_up, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep_up(self) -> None:
        while not self._stopping.wait(self._sync_s):
            try:
                self.sync()
            except Exception as error:  # the leases run out, which is the safe way to fail
                _log.warning("The bidder cannot sync, and will retry: %r", error)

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
        return Bidder(self._model, self._campaigns, self._ledger, **options)


def _close(bidder: Bidder, now: float, *, threaded: bool) -> None:
    if threaded:
        bidder.__exit__()
    else:
        bidder.close(now)
