"""From a request to a bid: the campaign, the creative, the route and the price."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from bidloop.bidder.budgeting.budgets import Budgets
from bidloop.bidder.budgeting.lease import LEASE_S, Lease
from bidloop.bidder.budgeting.open_bids import OpenBids
from bidloop.bidder.decisions import Decision, Profiles, Request
from bidloop.bidder.ledgers.base import Ledger
from bidloop.bidder.ledgers.memory import with_bids
from bidloop.bidder.pricing.bid_price import Occasion, Pricing
from bidloop.bidder.pricing.supply_paths import Shading
from bidloop.bidder.scoring.model import NoVersionError
from bidloop.bidder.scoring.rows import Array, Row
from bidloop.bidder.selection.catalogue import Candidate, Catalogue
from bidloop.bidder.selection.exploration import Hope, draw_hope, is_learning_turn
from bidloop.bidder.selection.lineup import Lineup
from bidloop.bidder.selection.retrieval import AdIndex, MissingOutputError, Scoring
from bidloop.bidder.upkeep import attempt, repeat
from bidloop_contract.config.campaigns import Campaign, named_apart
from bidloop_contract.models.shading import Shader

_REFUSALS_TOLD = 5
_TRIES = 4  # campaigns that are priced for one request, at most


class Whole(NamedTuple):
    """What the bidders of an experiment's cells share."""

    bids: OpenBids
    lease_of: Callable[[str], Lease | None]
    """On a campaign's whole budget."""


class Bidder:
    """Decides on requests, and is told how each bid went. Thread-safe.

    Within `with`, threads keep the budgets and the index up. Otherwise `decide` does what it must.

    Parameters
    ----------
    model
        A `Model`, or anything that scores like one, such as a `FirstGuess`.
    campaigns
        Each needs a `daily_budget`, and `target_cpa` or `target_roas`. One whose `goal` or
        `window` the version does not predict gets no bid, and `problem` says so.
    ledger
        Where all bidders of these campaigns keep what they have spent.
    shader
        A `Shader` or a `SharedShader`. By default, one of its own.
    context
        The features that prices depend on. The route is added.
    profiles
        `Profiles`, for history features and audiences.
    click_floor
        No ad is shown whose `p_click` is lower.
    advertiser_share
        No advertiser gets more than this share of any 1,000 bids in a row.
    explore
        How long it goes on trying creatives. With 0 it always shows the best estimate.
    sample
        Typical requests, by which a large catalogue is indexed. By default it gathers some.
    shortlist
        How many ads of a large catalogue are scored for one request.
    cell, budget_share
        A name and a part of each budget, for an account of its own.
    lease_share
        The share of a budget that it takes from the ledger at a time.
    hold_s
        How long a bid without a notice holds its full price.
    sync_s
        The seconds between two reports to the ledger.
    whole
        For `CellBidder` alone.

    Examples
    --------
    >>> from bidloop.bidder import Campaign, MemoryLedger, Model, Request
    >>> shoes = Campaign(name="shoes", target_cpa=20, daily_budget=500)
    >>> with Bidder(Model.load("out"), [shoes], MemoryLedger()) as bidder:
    ...     decision = bidder.decide(Request("a1", {"site": "news"}))
    ...     won = bidder.won("a1", price=decision.bid)
    >>> won.campaign, won.bid > 0
    ('shoes', True)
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
        whole: Whole | None = None,
    ) -> None:
        if not (0 < advertiser_share <= 1 and sync_s > 0 and 0 <= explore < np.inf):
            raise ValueError("advertiser_share is above 0 up to 1, sync_s above 0, explore from 0")
        self.shader: Shading = shader or Shader()
        self.outcomes: Counter[str] = Counter()
        """How many requests got a "bid", and why the others got none."""
        self.bids = whole.bids if whole else OpenBids(with_bids(ledger))
        self._whole, self._profiles, self._explore = whole, profiles, explore
        self._pricing = Pricing(self.shader, context, self.bids.evidence, explore)
        self._new_catalogue = partial(
            Catalogue, model, shortlist=shortlist, click_floor=click_floor
        )
        self._advertiser_share = advertiser_share
        own, lease_s = self._checked(campaigns), max(LEASE_S, 3 * sync_s)
        terms = {"lease_share": lease_share, "hold_s": hold_s, "lease_s": lease_s}
        budgets = Budgets(self.bids.ledger, own, cell=cell, share=budget_share, **terms)
        self._lineup = Lineup(budgets, self._new_catalogue(own, sample), advertiser_share)
        self._sync_s, self._synced_at, self._syncing = sync_s, -np.inf, threading.Lock()
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()

    @property
    def campaigns(self) -> Sequence[Campaign]:
        return self._lineup.campaigns

    @property
    def budgets(self) -> Budgets:
        return self._lineup.budgets

    @property
    def index(self) -> AdIndex | None:
        """Of all campaigns' ads, in order. None until it has been built."""
        return self._lineup.catalogue.index

    @property
    def problem(self) -> str | None:
        """Why it bids less than its budgets allow, or None if all is well."""
        if outage := self.bids.outage:
            return f"The ledger is away: {outage}"
        refusals = self._lineup.catalogue.goals.refusals.values()
        return self.bids.notices.problem or " ".join(islice(refusals, _REFUSALS_TOLD)) or None

    def decide(
        self,
        request: Request,
        *,
        factor: Callable[[Campaign], float] | None = None,
        model: Scoring | None = None,
        reserve: bool = True,
        note: Any = None,
    ) -> Decision | None:
        """The bid to make, or None. Tell its outcome with `won` or `lost`, to any bidder.

        `factor` scales each campaign's value for this request, and `model` scores in place of the
        bidder's own. With `reserve=False` it is the bid that would be made, and nothing is held.
        `note` comes back in the decision, also from another bidder's `won`.
        """
        self.bids.now = now = time.time() if request.time is None else request.time
        if not self._threads and now >= self._synced_at + self._sync_s:
            attempt(partial(self.sync, now))
        lineup, reserve = self._lineup, reserve and not request.test
        profile = None if self._profiles is None else self._profiles.get(request.user)
        try:
            found = self._decide(
                lineup, Occasion(request, now, profile, note), factor, model, reserve
            )
        except (NoVersionError, MissingOutputError):
            found = "no model"
        decision = None if isinstance(found, str) else found
        if reserve:
            self.outcomes[found if isinstance(found, str) else "bid"] += 1
            lineup.budgets.count_request(now)
            lineup.count(decision.campaign if decision else None)
        return decision

    def won(
        self, auction: str, price: float | None = None, minimum_to_win: float | None = None
    ) -> Decision | None:
        """The decision, to log as an impression. None for a repeat, and for an unknown auction.

        While the ledger is away, a notice for another bidder's bid raises `OSError`. Try it again.
        """
        return self.bids.won(auction, price, minimum_to_win)

    def lost(self, auction: str, minimum_to_win: float | None = None) -> Decision | None:
        """Optional: a bid counts as lost once its notice is overdue while others' come."""
        return self.bids.lost(auction, minimum_to_win)

    def withdraw(self, auction: str) -> Decision | None:
        """Take back a bid that was never sent. The shader learns nothing from it."""
        return self.bids.lost(auction, None, teaches=False)

    def update(self, campaigns: Iterable[Campaign]) -> None:
        """Go on with these campaigns. Open bids are still charged, also those of one that is gone.

        If a large catalogue's ads change, it returns once they are indexed. Bids go on meanwhile.
        """
        own = self._checked(campaigns)
        catalogue = self._new_catalogue(own, self._lineup.catalogue.sample)
        catalogue.inherit(self._lineup.catalogue)
        with self._syncing:
            self._lineup = Lineup(self.budgets.changed(own), catalogue, self._advertiser_share)
        if self._synced_at > -np.inf:
            attempt(partial(self.sync, self.bids.now))

    def correct(
        self, campaign: str, billed: float, until: float | None = None, route: str | None = None
    ) -> None:
        """Take an exchange's word for what a campaign has spent there, with fees.

        `billed` runs from the start of the budget's day to `until`, in epoch seconds and by default
        now. Name the `route` if the campaign buys through several.
        """
        lineup, until = self._lineup, self.bids.now or time.time() if until is None else until
        if campaign not in lineup.positions:
            raise ValueError(f'there is no campaign "{campaign}"')
        lineup.budgets.correct(lineup.campaigns[lineup.positions[campaign]], billed, route, until)

    def sync(self, now: float | None = None) -> None:
        """Report to the ledger, and take new leases and multipliers. It raises if that does."""
        with self._syncing:
            self._synced_at = now = time.time() if now is None else now
            self.bids.sync(now)
            with self.bids.using_ledger():
                self.budgets.sync(self.bids.notices.feeds, now)

    def reindex(self) -> None:
        """Embed a large catalogue by the version in service, unless that has been done."""
        self._lineup.catalogue.reindex()

    def close(self, now: float | None = None) -> None:
        """Hand the unspent leases back."""
        self._stopping.set()
        with self._syncing:
            self.bids.sync(now := time.time() if now is None else now)
            self.budgets.close(self.bids.notices.feeds, now)

    def __enter__(self) -> Self:
        with suppress(OSError):  # the thread keeps trying
            self.sync()
        self._threads = [repeat(t, self._sync_s, self._stopping) for t in (self.sync, self.reindex)]
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._threads[0].join()
        with suppress(OSError):  # the leases then go back by themselves
            self.close()

    def _checked(self, campaigns: Iterable[Campaign]) -> tuple[Campaign, ...]:
        own = named_apart(tuple(campaigns))
        for campaign in own:
            if not (campaign.measure and campaign.daily_budget):
                raise ValueError(
                    f'to bid, "{campaign.name}" needs daily_budget, and target_cpa or target_roas'
                )
            if campaign.audience and self._profiles is None:
                raise ValueError(f'"{campaign.name}" has an audience, so the bidder needs profiles')
        self.bids.evidence.follow(campaign.name for campaign in own)
        return own

    def _decide(
        self,
        lineup: Lineup,
        occasion: Occasion,
        factor: Callable[[Campaign], float] | None,
        model: Scoring | None,
        reserve: bool,
    ) -> Decision | str:
        (request, now, profile, _), catalogue = occasion, lineup.catalogue
        if not lineup.campaigns:
            return "no campaign"
        if reserve and request.id in self.bids:
            return "repeat"
        shared = {**request.features, "time": int(now)}
        catalogue.note(shared)
        if catalogue.index is None and (catalogue.small or not self._threads):
            catalogue.reindex()
        if (index := catalogue.index) is None:
            return "no model"
        views = self.bids.views(request.user, now) if lineup.has_caps and request.user else None
        allowed = lineup.allowed(request, profile, views)
        if fitting := catalogue.fitting(request.terms.fits):
            allowed &= fitting.campaigns
        weights = allowed * lineup.budgets.priorities
        if not weights.any():
            return (
                self._why_no_money(request) if allowed.any() or self.bids.outage else "no campaign"
            )
        if hope := self._hope(lineup, request, weights):
            weights[hope.position] *= hope.factor
        candidates = catalogue.candidates(
            index,
            shared,
            weights,
            fitting,
            (lambda at: factor(lineup.campaigns[at])) if factor else None,
            None if profile is None else lambda ad: profile.features(ad, request.features, now),
            model,
        )
        reason = "no value"
        for candidate in islice(_unseen(candidates, lineup, occasion), _TRIES):
            own = hope.factor if hope and hope.position == candidate.position else 1.0
            found = self._bid(lineup, occasion, candidate, own, reserve)
            if not isinstance(found, str):
                return found
            reason = found if reason in ("no value", "under the floor") else reason
        if refused := catalogue.goals.refusals:
            wanted = (lineup.campaigns[at].name for at in np.flatnonzero(weights).tolist())
            reason = "no goal" if all(name in refused for name in wanted) else reason
        return self._why_no_money(request) if reason == "no budget" else reason

    def _hope(self, lineup: Lineup, request: Request, weights: Array) -> Hope | None:
        if not (self._explore and is_learning_turn(request.id)):
            return None
        learners = lineup.budgets.starving() & (weights > 0)
        return draw_hope(request.id, learners, lineup.campaigns, self.bids.evidence, self._explore)

    def _bid(
        self, lineup: Lineup, occasion: Occasion, candidate: Candidate, hope: float, reserve: bool
    ) -> Decision | str:
        """One campaign's bid, with its money held, or why it has none."""
        at, request, budgets = candidate.position, occasion.request, lineup.budgets
        campaign, ads, lease = lineup.campaigns[at], lineup.catalogue.ads[at], budgets.pacers[at]
        whole = self._whole.lease_of(campaign.name) if self._whole else lease
        if lease is None or whole is None:
            return "no budget"
        if not (routes := [route for route in request.routes if route.admits(campaign)]):
            return "no campaign"
        if not (routes := [route for route in routes if lease.allows(route.key)]):
            return "no notices"
        pace, accepts = float(budgets.multipliers[at]), request.terms.accepts
        while bid := self._pricing.bid(occasion, campaign, ads, candidate, routes, pace, hope):
            if bid.learning and bid.cost() > lease.learning_room:
                hope = 1.0
            elif accepts and not accepts(bid, campaign):
                others = [ad.get("creative") != bid.creative for ad in ads]
                candidate = candidate._replace(worth=candidate.worth * others)
            elif not reserve:
                return bid
            else:
                leases = [lease] if whole is lease else [lease, whole]
                cap = campaign.frequency_cap
                if refusal := self.bids.place(bid, leases, self.shader, cap):
                    budgets.note_refusal(at)
                return refusal or bid
        return "under the floor" if candidate.worth.any() else "refused"

    def _why_no_money(self, request: Request) -> str:
        if self.bids.outage:
            return "no ledger"
        feeds = [self.bids.notices.feed(route.key) for route in request.routes]
        return "no notices" if all(feed.silent for feed in feeds) else "no budget"


def _unseen(found: Iterator[Candidate], lineup: Lineup, occasion: Occasion) -> Iterator[Candidate]:
    """Without the campaigns that the user's profile shows to be at their cap."""
    for candidate in found:
        campaign, profile = lineup.campaigns[candidate.position], occasion.profile
        cap = campaign.frequency_cap
        if not (profile and cap and profile.views_today(campaign.name, occasion.now) >= cap):
            yield candidate
