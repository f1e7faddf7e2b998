"""The campaigns' ads, and for one request the campaigns in order of worth."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bidloop.bidder.scoring.gaps import unwatched
from bidloop.bidder.scoring.rows import Array, Row
from bidloop.bidder.scoring.scorer import Scores
from bidloop.bidder.selection.by_goal import CampaignGoals
from bidloop.bidder.selection.embedding import PROBES, log_weights
from bidloop.bidder.selection.retrieval import AdIndex, Scoring
from bidloop_contract.config.campaigns import Campaign, Format

_REVENUE = {"p_click", "p_conversion", "value"}
_SAMPLE = 32
_SAMPLE_EVERY = 101
_SLOTS_KEPT = 256


class Candidate(NamedTuple):
    position: int
    """Of the campaign."""
    worth: Array
    """Of each of its ads, at its target."""
    scores: Scores
    first_row: int
    """Where its ads begin in the scores."""


class Fitting(NamedTuple):
    """Which ads a slot can show, and which campaigns have any."""

    ads: Array
    campaigns: Array


class Catalogue:
    """Thread-safe. The index is built on first use, from the sample or else the first request."""

    def __init__(
        self,
        model: Scoring,
        campaigns: Sequence[Campaign],
        sample: Sequence[Row],
        shortlist: int,
        click_floor: float,
    ) -> None:
        if not (shortlist > 0 and 0 <= click_floor < 1):
            raise ValueError("shortlist must be above 0, and click_floor from 0 to under 1")
        self.ads = [campaign.ads() for campaign in campaigns]
        self.index: AdIndex | None = None
        self.goals = CampaignGoals(campaigns)
        self._model = self.goals.scoring(model)
        self._shortlist, self._click_floor = shortlist, click_floor
        self._sizes = np.array([len(own) for own in self.ads], int)
        self.small = bool(self._sizes.sum() <= shortlist + PROBES)
        """Then every ad is scored, and the index takes no time to build."""
        self._starts = [0, *self._sizes.cumsum().tolist()]
        self._owners = np.arange(len(campaigns)).repeat(self._sizes)
        self._worth = np.array([campaign.worth for campaign in campaigns])
        self._by_conversions = [campaigns[at].measure == "CPA" for at in self._owners.tolist()]
        self._needs_value = np.array([campaign.measure == "ROAS" for campaign in campaigns])
        self.sample, self._asked, self._grown = deque(sample, _SAMPLE), 0, False
        formats = [
            c.formats.get(ad.get("creative", ""))
            for c, ads in zip(campaigns, self.ads, strict=True)
            for ad in ads
        ]
        numbers = {format: at for at, format in enumerate(dict.fromkeys(formats))}
        self._formats, self._format_of = list(numbers), np.array([numbers[f] for f in formats])
        self._fitting = lru_cache(_SLOTS_KEPT)(self._fitting_of)

    def inherit(self, earlier: "Catalogue") -> None:
        """Take over its index if that has the same ads, and otherwise build one."""
        if self._indexed() == earlier._indexed():
            self.index, self.goals, self._model = earlier.index, earlier.goals, earlier._model
        elif earlier.index:
            self.reindex()

    def _indexed(self) -> tuple[object, ...]:
        goals = {name: (own.goal, own.window) for name, own in self.goals.stated.items()}
        return self.ads, self._by_conversions, goals

    def fitting(self, fits: Callable[[Format], bool] | None) -> Fitting | None:
        """None if all do."""
        verdicts = tuple(fits is None or own is None or fits(own) for own in self._formats)
        return None if all(verdicts) else self._fitting(verdicts)

    def _fitting_of(self, verdicts: tuple[bool, ...]) -> Fitting:
        ads = np.array(verdicts)[self._format_of]
        return Fitting(ads, np.logical_or.reduceat(ads, self._starts[:-1]))

    @unwatched()
    def reindex(self) -> None:
        """Build the index anew, if the version or the sample has moved on. It can take a minute."""
        index, sample = self.index, list(self.sample)
        if not (sample and self.ads) or (index and index.exhaustive):
            return
        version = self._model.score(self.ads[0], shared=sample[0]).version
        if index is None or index.version != version or self._grown:
            self._grown = False
            self.index = AdIndex(
                self._model,
                [ad for own in self.ads for ad in own],
                sample,
                shortlist=self._shortlist,
                click_floor=self._click_floor,
                by_conversions=self._by_conversions,
                groups=self._sizes.tolist(),
            )

    def note(self, request: Row) -> None:
        """Keep a sample of requests for the next index."""
        self._asked += 1
        filling = len(self.sample) < _SAMPLE
        if filling or self._asked % _SAMPLE_EVERY == 0:
            with unwatched():  # a bad one would spoil each index
                self._model.score(self.ads[0][:1], shared=request)
            self.sample.append(request)
            self._grown |= filling and len(self.sample) == _SAMPLE

    def candidates(
        self,
        index: AdIndex,
        request: Row,
        weights: Array,
        fitting: Fitting | None,
        factor: Callable[[int], float] | None,
        extra: Callable[[Row], Row] | None,
        model: Scoring | None,
    ) -> Iterator[Candidate]:
        """Campaigns by their best ad's worth times their weight, leaving out those of weight 0."""
        logs = None if index.exhaustive else log_weights(weights * self._worth)
        model = model and self.goals.scoring(model)
        listed = index.shortlist(request, logs)
        outcomes, scores = index.score(request, listed, extra, model)
        owners, worth = self._owners[listed], self._worth
        if not scores.outputs.keys() >= _REVENUE:  # `expected_value` then means something else
            worth = worth * ~self._needs_value
        if factor:
            worth, present = worth.copy(), np.unique(owners[weights[owners] > 0])
            worth[present] *= [factor(at) for at in present.tolist()]
        if fitting and index.exhaustive:
            outcomes = outcomes * fitting.ads
        ranks = outcomes * (worth * weights)[owners]
        order = np.argsort(-ranks, kind="stable")[: np.count_nonzero(ranks > 0)]
        for at in dict.fromkeys(owners[order].tolist()):
            start, end = self._starts[at], self._starts[at + 1]
            if index.exhaustive:
                yield Candidate(at, outcomes[start:end] * worth[at], scores, start)
            else:  # the short list need not hold all of its creatives
                own, own_scores = index.score(request, np.arange(start, end), extra, model)
                own = own * fitting.ads[start:end] if fitting else own
                yield Candidate(at, own * worth[at], own_scores, 0)
