"""From a request to a bid: the campaign, the creative, the route and the price."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Self

import numpy as np

from bidloop.bidder.choosing.catalogue import Catalogue
from bidloop.bidder.choosing.creatives import Evidence
from bidloop.bidder.choosing.retrieval import AdIndex, MissingOutputError, Scoring
from bidloop.bidder.choosing.share_cap import ShareCap
from bidloop.bidder.choosing.targeting import Targeting
from bidloop.bidder.decisions import Decision, Profile, Profiles, Request
from bidloop.bidder.paying.budgets import Budgets
from bidloop.bidder.paying.ledger import Ledger
from bidloop.bidder.paying.open_bids import OpenBids
from bidloop.bidder.paying.pricing import Pricing
from bidloop.bidder.paying.supply_paths import Shading
from bidloop.bidder.scoring.model import NoVersionError
from bidloop.bidder.scoring.rows import Array, Row
from bidloop.campaigns import Campaign, named_apart
from online_models.shading import Shader

_TRIES = 4  # campaigns that are priced for one request, at most

_log = logging.getLogger("bidloop.bidder")


class Bidder:
    """Decides on requests, and is told how each bid went. Thread-safe.

    Within `with`, threads keep the budgets and the index up. Otherwise `decide` does what it must.
    docs/bidding.md describes each option.
    """

    def __init__(
        self,
        model: Scoring,
        campaigns: Iterable[Campaign],
        ledger: Ledger,
        *,
        shader: Shading | None = None,
        context: Sequence[str] = ("publisher", "placement", "slot", "size"),
        profiles: Profiles | None = None,
        click_floor: float = 0.0,
        advertiser_share: float = 1.0,
        explore: float = 1.0,
        sample: Sequence[Row] = (),
        shortlist: int = 40,
        cell: str = "",
        budget_share: float = 1.0,
        lease_share: float = 0.005,
        hold_s: float = 60.0,
        sync_s: float = 2.0,
    ) -> None:
        self.campaigns = own = named_apart(tuple(campaigns))
        _check_campaigns(own, profiles)
        if not (0 < advertiser_share <= 1 and sync_s > 0 and 0 <= explore < np.inf):
            raise ValueError("advertiser_share is above 0 up to 1, sync_s above 0, explore from 0")
        self.shader: Shading = shader or Shader()
        self.outcomes: Counter[str] = Counter()
        """How many requests got a "bid", and why the others got none."""
        self.budgets = Budgets(
            ledger, own, cell=cell, share=budget_share, lease_share=lease_share, hold_s=hold_s
        )
        self._profiles = profiles
        self._catalogue = Catalogue(model, own, sample, shortlist, click_floor)
        self._targeting, self._evidence = Targeting(own), Evidence(ledger, 1 / (explore or 1))
        evidence = self._evidence if explore else None
        self._pricing = Pricing(own, self._catalogue.ads, self.shader, context, evidence)
        self._bids = OpenBids(self.shader, self._evidence, hold_s)
        self._positions = {campaign.name: at for at, campaign in enumerate(own)}
        self._uncapped = np.array([campaign.frequency_cap is None for campaign in own])
        owners = [campaign.advertiser or campaign.name for campaign in own]
        self._shares = ShareCap(owners, advertiser_share) if advertiser_share < 1 else None
        self._sync_s, self._synced_at, self._syncing = sync_s, -np.inf, threading.Lock()
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()

    @property
    def index(self) -> AdIndex | None:
        """Of all campaigns' ads, in order. None until it has been built."""
        return self._catalogue.index

    def decide(
        self,
        request: Request,
        *,
        factor: Callable[[Campaign], float] | None = None,
        model: Scoring | None = None,
        reserve: bool = True,
    ) -> Decision | None:
        """The bid to make, or None. Tell its outcome with `won` or `lost`.

        `factor` scales each campaign's value for this request, and `model` scores in place of the
        bidder's own. With `reserve=False` it is the bid that would be made, and nothing is held.
        """
        now = time.time() if request.time is None else request.time
        if not self._threads and now >= self._synced_at + self._sync_s:
            self.sync(now)
        try:
            found = self._decide(request, now, factor, model, reserve)
        except (NoVersionError, MissingOutputError):
            found = "no model"
        decision = None if isinstance(found, str) else found
        if reserve:
            self.outcomes[found if isinstance(found, str) else "bid"] += 1
            self.budgets.count_request(now)
            # Silence counts only at the cap, where a lone advertiser would else stay for ever.
            if self._shares and (decision or self._shares.under_cap() is not None):
                self._shares.count(self._positions[decision.campaign] if decision else None)
        return decision

    def won(
        self, auction: str, price: float | None = None, minimum_to_win: float | None = None
    ) -> Decision | None:
        """The decision, to log as an impression. None for a repeat, and for an unknown auction."""
        return self._bids.won(auction, price, minimum_to_win)

    def lost(self, auction: str, minimum_to_win: float | None = None) -> Decision | None:
        """Optional: a bid of which nothing is heard within `hold_s` counts as lost."""
        return self._bids.lost(auction, minimum_to_win)

    def withdraw(self, auction: str) -> Decision | None:
        """Take back a bid that was never sent. The shader learns nothing from it."""
        return self._bids.withdraw(auction)

    def sync(self, now: float | None = None) -> None:
        """Report to the ledger, and take new leases and multipliers. It raises if that does."""
        with self._syncing:
            self._synced_at = now = time.time() if now is None else now
            self._bids.expire(now)
            self.budgets.sync(now)
            self._evidence.sync(now)

    def reindex(self) -> None:
        """Embed a large catalogue by the version in service, unless that has been done."""
        self._catalogue.reindex()

    def close(self, now: float | None = None) -> None:
        """Hand the unspent leases back."""
        self._stopping.set()
        with self._syncing:
            self.budgets.close(time.time() if now is None else now)

    def __enter__(self) -> Self:
        self.sync()
        for task in (self.sync, self.reindex):
            self._threads.append(threading.Thread(target=self._repeat, args=[task], daemon=True))
            self._threads[-1].start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._threads[0].join()
        self.close()

    def _repeat(self, task: Callable[[], None]) -> None:
        while not self._stopping.is_set():
            try:
                task()
            except (NoVersionError, MissingOutputError):
                pass  # `outcomes` counts each request that this costs
            except Exception as error:  # the leases run out, which is the safe way to fail
                _log.warning("The bidder cannot %s, and will retry: %r", task.__name__, error)
            self._stopping.wait(self._sync_s)

    def _decide(
        self,
        request: Request,
        now: float,
        factor: Callable[[Campaign], float] | None,
        model: Scoring | None,
        reserve: bool,
    ) -> Decision | str:
        if reserve and request.id in self._bids:
            return "repeat"
        shared = {**request.features, "time": int(now)}
        profile = None if self._profiles is None else self._profiles.get(request.user)
        self._catalogue.note(shared)
        if self._catalogue.index is None and (self._catalogue.small or not self._threads):
            self.reindex()
        if (index := self._catalogue.index) is None:
            return "no model"
        allowed = self._allowed(request, profile, now)
        weights = allowed * self.budgets.priorities
        if not weights.any():
            return "no budget" if allowed.any() else "no campaign"
        candidates = self._catalogue.candidates(
            index,
            shared,
            weights,
            (lambda at: factor(self.campaigns[at])) if factor else None,
            None if profile is None else lambda ad: profile.features(ad, request.features, now),
            model,
        )
        unseen = (c for c in candidates if not self._seen_enough(c.position, profile, now))
        reason = "no value"
        for candidate in islice(unseen, _TRIES):
            at = candidate.position
            pacer, pace = self.budgets.pacers[at], float(self.budgets.multipliers[at])
            if decision := self._pricing.bid(request, now, candidate, pace, profile):
                cap, reason = self.campaigns[at].frequency_cap, "no budget"
                if not reserve or (pacer and self._bids.place(decision, pacer, cap)):
                    return decision
                self.budgets.note_refusal(at)
            elif reason == "no value":
                reason = "under the floor"
        return reason

    def _allowed(self, request: Request, profile: Profile | None, now: float) -> Array:
        allowed = self._targeting.allowed(request, profile)
        if not request.user:
            allowed &= self._uncapped
        else:
            for name, views in self._bids.caps.views(request.user, now).items():
                at = self._positions[name]
                allowed[at] &= views < (self.campaigns[at].frequency_cap or 0)
        if self._shares and (under_cap := self._shares.under_cap()) is not None:
            allowed &= under_cap > 0
        return allowed

    def _seen_enough(self, at: int, profile: Profile | None, now: float) -> bool:
        name, cap = self.campaigns[at].name, self.campaigns[at].frequency_cap
        return profile is not None and cap is not None and profile.views_today(name, now) >= cap


def _check_campaigns(campaigns: Sequence[Campaign], profiles: Profiles | None) -> None:
    if not campaigns:
        raise ValueError("a bidder needs at least one campaign")
    for campaign in campaigns:
        if not (campaign.goal and campaign.daily_budget):
            raise ValueError(
                f'to bid, "{campaign.name}" needs daily_budget, and target_cpa or target_roas'
            )
        if campaign.audience and profiles is None:
            raise ValueError(f'"{campaign.name}" has an audience, so the bidder needs profiles')
