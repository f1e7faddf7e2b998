"""The campaigns' ads, and for one request the campaigns in order of worth."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bidloop.bidder.choosing.embedding import PROBES, log_weights
from bidloop.bidder.choosing.retrieval import AdIndex, Scoring
from bidloop.bidder.scoring.rows import Array, Row
from bidloop.bidder.scoring.scorer import Scores
from bidloop.campaigns import Campaign

_REVENUE = {"p_click", "p_conversion", "value"}
_SAMPLE = 32
_SAMPLE_EVERY = 101


class Candidate(NamedTuple):
    position: int
    """Of the campaign."""
    worth: Array
    """Of each of its ads, at its goal."""
    scores: Scores
    first_row: int
    """Where its ads begin in the scores."""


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
        self._model, self._shortlist, self._click_floor = model, shortlist, click_floor
        self._sizes = np.array([len(own) for own in self.ads])
        self.small = bool(self._sizes.sum() <= shortlist + PROBES)
        """Then every ad is scored, and the index takes no time to build."""
        self._starts = [0, *self._sizes.cumsum().tolist()]
        self._owners = np.arange(len(campaigns)).repeat(self._sizes)
        self._worth = np.array([campaign.worth for campaign in campaigns])
        self._by_conversions = [campaigns[at].goal == "CPA" for at in self._owners.tolist()]
        self._needs_value = np.array([campaign.goal == "ROAS" for campaign in campaigns])
        self._sample, self._asked, self._grown = deque(sample, _SAMPLE), 0, False

    def reindex(self) -> None:
        """Build the index anew, if the version or the sample has moved on. It can take a minute."""
        index, sample = self.index, list(self._sample)
        if not sample or (index and index.exhaustive):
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
        filling = len(self._sample) < _SAMPLE
        if filling or self._asked % _SAMPLE_EVERY == 0:
            self._model.score(self.ads[0][:1], shared=request)  # a bad one would spoil each index
            self._sample.append(request)
            self._grown |= filling and len(self._sample) == _SAMPLE

    def candidates(
        self,
        index: AdIndex,
        request: Row,
        weights: Array,
        factor: Callable[[int], float] | None,
        extra: Callable[[Row], Row] | None,
        model: Scoring | None,
    ) -> Iterator[Candidate]:
        """Campaigns by their best ad's worth times their weight, leaving out those of weight 0."""
        logs = None if index.exhaustive else log_weights(weights * self._worth)
        listed = index.shortlist(request, logs)
        outcomes, scores = index.score(request, listed, extra, model)
        owners, worth = self._owners[listed], self._worth
        if not scores.outputs.keys() >= _REVENUE:  # `expected_value` then means something else
            worth = worth * ~self._needs_value
        if factor:
            worth, present = worth.copy(), np.unique(owners[weights[owners] > 0])
            worth[present] *= [factor(at) for at in present.tolist()]
        ranks = outcomes * (worth * weights)[owners]
        order = np.argsort(-ranks, kind="stable")[: np.count_nonzero(ranks > 0)]
        for at in dict.fromkeys(owners[order].tolist()):
            start, end = self._starts[at], self._starts[at + 1]
            if index.exhaustive:
                yield Candidate(at, outcomes[start:end] * worth[at], scores, start)
            else:  # the short list need not hold all of its creatives
                own, own_scores = index.score(request, np.arange(start, end), extra, model)
                yield Candidate(at, own * worth[at], own_scores, 0)
