"""The best few of very many ads for a request, without scoring them all.

A model's log predictions, as a table of ads by requests, are close to low rank: for a factorisation
machine the rank is about its number of factors. So each ad gets an embedding from its predictions
for a few sample requests. A new request is placed among them by scoring a few probe ads, one
product estimates every ad, and the best estimates are scored in full. Only `Model.score` is used,
so crosses and the net's share are taken in too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bidloop.bidder.scoring.gaps import unwatched
from bidloop.bidder.scoring.rows import Array, Row
from bidloop.bidder.scoring.scorer import Scores
from bidloop.bidder.selection.embedding import PROBES, Embedding, largest, log_weights
from bidloop.bidder.selection.share_cap import ShareCap
from bidloop_contract.models.outputs import expected_conversions

_ESTIMATED = 64  # times the short list's length: so many ads of the best groups are estimated
_BATCH = 256
_CLICK_MARGIN = 0.1  # in log p_click: an estimate this near the floor gets a full score


class Scoring(Protocol):
    """A `Model`, or anything else that scores like one."""

    def score(self, rows: Sequence[Row], *, shared: Row | None = None) -> Scores: ...


class MissingOutputError(ValueError):
    """The version does not predict what an ad is to be ranked by."""


@dataclass(frozen=True)
class Ranking:
    """The best ads, best first. It is empty if none may be shown."""

    ads: Array
    """Positions in the catalogue."""
    worth: Array
    """Each one's `expected_value`, or expected conversions, times its weight."""
    scores: Scores


class AdIndex:
    """A catalogue of ads, embedded by the version in service. Thread-safe.

    Rankings always come from the version in service, so an index can outlive a swap. But it
    shortlists by the version that built it: build a new one when `version` falls behind.

    Parameters
    ----------
    model
        A `Model`, or anything that scores like one.
    ads
        Each ad's features.
    requests
        Some 32 typical requests. Building it scores every ad for each.
    shortlist
        How many ads are scored for one request.
    click_floor
        No ad is ranked whose `p_click` is lower.
    advertiser_share
        The most that one advertiser may get. Each ad then needs the key `advertiser`.
    by_conversions
        Marks the ads to rank by expected conversions in place of expected value.
    groups
        Cuts the ads into runs of these lengths, such as each campaign's. Ads of a run must be
        alike, since whole runs are ruled out first, which is several times as fast.

    Examples
    --------
    >>> from bidloop.bidder import Model
    >>> ads = [{"campaign": f"campaign-{n}"} for n in range(500)]
    >>> index = AdIndex(Model.load("out"), ads, [{"site": "news"}, {"site": "games"}])
    >>> len(index.rank({"site": "news"}, top=3).ads)
    3
    """

    @unwatched()
    def __init__(
        self,
        model: Scoring,
        ads: Sequence[Row],
        requests: Sequence[Row],
        *,
        shortlist: int = 100,
        click_floor: float = 0.0,
        advertiser_share: float = 1.0,
        by_conversions: Sequence[bool] | None = None,
        groups: Sequence[int] | None = None,
    ) -> None:
        if not (ads and requests and shortlist > 0):
            raise ValueError("an index needs ads, sample requests and a shortlist above 0")
        if not (0 <= click_floor < 1 and 0 < advertiser_share <= 1):
            raise ValueError("click_floor and advertiser_share are shares, from 0 to 1")
        if advertiser_share < 1 and not all("advertiser" in ad for ad in ads):
            raise ValueError('advertiser_share needs the key "advertiser" in every ad')
        if by_conversions is not None and len(by_conversions) != len(ads):
            raise ValueError("by_conversions needs a mark for each ad")
        self._sizes = np.array([1] * len(ads) if groups is None else groups)
        if self._sizes.sum() != len(ads) or self._sizes.min() < 1:
            raise ValueError("groups needs lengths from 1 up that add up to the number of ads")
        self._starts = self._sizes.cumsum() - self._sizes
        trial = model.score(ads[:1], shared=requests[0])
        if click_floor and trial.p_click is None:
            raise MissingOutputError("click_floor needs a version that predicts clicks")
        self.version = trial.version
        self._model, self._ads, self._shortlist = model, list(ads), shortlist
        self._click_floor, self._everyone = click_floor, np.arange(len(ads))
        self._by_conversions = np.array(by_conversions or [False] * len(ads), bool)
        self._cap = None
        if advertiser_share < 1:
            self._cap = ShareCap([str(ad["advertiser"]) for ad in ads], advertiser_share)
        self._embeddings: list[Embedding] = []
        if len(ads) > shortlist + PROBES:
            self._embeddings = [
                Embedding(table, self._starts) for table in self._log_tables(requests)
            ]
        self._probes = np.array([at for each in self._embeddings for at in each.probes], int)

    @property
    def exhaustive(self) -> bool:
        """Whether the catalogue is so small that every ad is scored."""
        return not self._embeddings

    def rank(self, request: Row, top: int = 10, weights: Array | None = None) -> Ranking:
        """`weights` has a factor for each ad, such as its pacing multiplier. 0 rules an ad out."""
        allowed = self._allowed(weights)
        logs = None if allowed is None or self.exhaustive else log_weights(allowed)
        of_groups = None if logs is None else np.maximum.reduceat(logs, self._starts)
        chosen = self.shortlist(request, of_groups, top, logs)
        worth, scores = self.score(request, chosen)
        worth = worth if allowed is None else worth * allowed[chosen]
        best = np.argsort(-worth, kind="stable")[: min(top, np.count_nonzero(worth))]
        if self._cap:
            self._cap.count(int(chosen[best[0]]) if len(best) else None)
        outputs = {name: values[best] for name, values in scores.outputs.items()}
        return Ranking(chosen[best], worth[best], Scores(scores.version, outputs, scores.manifest))

    def shortlist(
        self, request: Row, logs: Array | None, fewest: int = 0, of_ads: Array | None = None
    ) -> Array:
        """The first half of `rank`: the ads worth scoring, given the groups' `log_weights`."""
        if self.exhaustive:
            return self._everyone
        probes = [self._ads[at] for at in self._probes.tolist()]
        with unwatched():
            scores = self._model.score(probes, shared=request)
        worth, size = self._embeddings[0], max(self._shortlist, fewest)
        place = worth.place(self._outcomes(scores, self._probes)[:PROBES])
        rough = worth.of_groups(place) if logs is None else worth.of_groups(place) + logs
        if self._click_floor:
            clicks, floor = self._embeddings[1], np.log(self._click_floor) - _CLICK_MARGIN
            click_place = clicks.place(scores["p_click"][PROBES:])
            rough -= np.float32(30) * (clicks.of_groups(click_place) < floor)
        groups = largest(rough, max(_ESTIMATED * size * len(rough) // len(self._ads), size))
        sizes = self._sizes[groups]
        ads = (self._starts[groups] - sizes.cumsum() + sizes).repeat(sizes) + np.arange(sizes.sum())
        estimates = worth.of_ads(place, ads)
        if logs is not None:
            estimates += logs[groups].repeat(sizes) if of_ads is None else of_ads[ads]
        if self._click_floor:
            estimates -= np.float32(30) * (clicks.of_ads(click_place, ads) < floor)
        chosen: Array = ads[largest(estimates, size)]
        return chosen

    def score(
        self,
        request: Row,
        chosen: Array,
        extra: Callable[[Row], Row] | None = None,
        model: Scoring | None = None,
    ) -> tuple[Array, Scores]:
        """The second half: what these ads are ranked by, 0 under the click floor, and all scores.

        `extra` gives an ad more fields, and `model` scores in place of the index's own.
        """
        whole = chosen is self._everyone
        rows: Sequence[Row] = self._ads if whole else [self._ads[at] for at in chosen.tolist()]
        if extra:
            rows = [{**row, **extra(row)} for row in rows]
        scores = (model or self._model).score(rows, shared=request)
        outcomes = self._outcomes(scores, chosen)
        if self._click_floor:
            outcomes = outcomes * (scores["p_click"] >= self._click_floor)
        return outcomes, scores

    def _outcomes(self, scores: Scores, ads: Array) -> Array:
        counted = self._by_conversions[ads]
        if not counted.any():
            return scores["expected_value"]
        if scores.p_click is None or scores.p_conversion is None:
            raise MissingOutputError(f"version {scores.version} lacks p_click or p_conversion")
        return np.where(counted, expected_conversions(scores.outputs), scores["expected_value"])

    def _allowed(self, weights: Array | None) -> Array | None:
        if weights is not None:
            weights = np.asarray(weights, np.float32)
            if (
                weights.shape != (len(self._ads),)
                or not 0 <= weights.min() <= weights.max() < np.inf
            ):
                raise ValueError("weights needs a finite number from 0 up for each ad")
        under_cap = self._cap.under_cap() if self._cap else None
        if weights is None or under_cap is None:
            return under_cap if weights is None else weights
        both: Array = weights * under_cap
        return both

    def _log_tables(self, requests: Sequence[Row]) -> Array:
        """Of ads by requests: what they are ranked by and, under a floor, their click rate."""
        shape = 1 + bool(self._click_floor), len(self._ads), len(requests)
        tables = np.empty(shape, np.float32)
        for start in range(0, len(self._ads), _BATCH):
            part = slice(start, start + _BATCH)
            for column, request in enumerate(requests):
                scores = self._model.score(self._ads[part], shared=request)
                tables[0, part, column] = self._outcomes(scores, self._everyone[part])
                if self._click_floor:
                    tables[1, part, column] = scores["p_click"]
        return log_weights(tables)
