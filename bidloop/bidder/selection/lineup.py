"""A bidder's campaigns, arranged to answer requests. It is replaced whole when they change."""

from collections.abc import Mapping

import numpy as np

from bidloop.bidder.budgeting.budgets import Budgets
from bidloop.bidder.decisions import Profile, Request
from bidloop.bidder.scoring.rows import Array
from bidloop.bidder.selection.catalogue import Catalogue
from bidloop.bidder.selection.share_cap import ShareCap
from bidloop.bidder.selection.targeting import Targeting


class Lineup:
    def __init__(self, budgets: Budgets, catalogue: Catalogue, advertiser_share: float) -> None:
        self.budgets, self.catalogue, self.campaigns = budgets, catalogue, budgets.campaigns
        self.positions = {campaign.name: at for at, campaign in enumerate(self.campaigns)}
        owners = [campaign.advertiser or campaign.name for campaign in self.campaigns]
        self.shares = ShareCap(owners, advertiser_share) if advertiser_share < 1 else None
        self._targeting = Targeting(self.campaigns)
        self._uncapped = np.array([own.frequency_cap is None for own in self.campaigns], bool)
        self.has_caps = not self._uncapped.all()

    def allowed(
        self, request: Request, profile: Profile | None, views: Mapping[str, int] | None
    ) -> Array:
        """True or False for each campaign. Without `views`, no cap can be kept."""
        allowed = self._targeting.allowed(request, profile)
        if views is None:
            allowed &= self._uncapped
        for name, count in (views or {}).items():
            if (at := self.positions.get(name)) is not None:
                allowed[at] &= count < (self.campaigns[at].frequency_cap or np.inf)
        if self.shares and (under_cap := self.shares.under_cap()) is not None:
            allowed &= under_cap > 0
        return allowed

    def count(self, campaign: str | None) -> None:
        """One request, which got a bid by this campaign or none."""
        # Silence counts only at the cap, where a lone advertiser would else stay for ever.
        if self.shares and (campaign or self.shares.under_cap() is not None):
            self.shares.count(self.positions[campaign] if campaign else None)
