"""The best few of very many ads for a request, without scoring them all.

A model's log predictions, as a table of ads by requests, are close to low rank: for a factorisation
machine the rank is about its number of factors. So each ad gets an embedding from its predictions
for a few sample requests. A new request is placed among them by scoring a few probe ads, one
product estimates every ad, and the best estimates are scored in full. Only `Model.score` is used,
so crosses and the net's share are taken in too.
"""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bidloop.bidder.model import Model
from bidloop.bidder.rows import Array, Row
from bidloop.bidder.scorer import Scorer, Scores

_RANK = 20  # two heads of eight factors, and some for what is not linear
_PROBES = 40
_BATCH = 256
_CLICK_MARGIN = 0.1  # in log p_click: an estimate this near the floor gets a full score
_SHARE_WINDOW = 1000
_TINY = np.float32(1e-30)


@dataclass(frozen=True)
class Ranking:
    """The best ads, best first. It is empty if none may be shown."""

    ads: Array
    """Positions in the catalogue."""
    worth: Array
    """Each one's `expected_value` times its weight."""
    scores: Scores


class AdIndex:
    """A catalogue of ads, embedded by the version in service. Thread-safe.

    Building it scores every ad for each of `requests`: give some 32 that are typical. Rankings
    always come from the version in service, so an index can outlive a swap, but it shortlists by
    the version that built it. Build a new one in the background when `version` falls behind.
    """

    def __init__(
        self,
        model: Model,
        ads: Sequence[Row],
        requests: Sequence[Row],
        *,
        shortlist: int = 100,
        click_floor: float = 0.0,
        advertiser_share: float = 1.0,
    ) -> None:
        scorer = model.scorer
        if not (ads and requests and shortlist > 0):
            raise ValueError("an index needs ads, sample requests and a shortlist above 0")
        if not (0 <= click_floor < 1 and 0 < advertiser_share <= 1):
            raise ValueError("click_floor and advertiser_share are shares, from 0 to 1")
        if click_floor and "p_click" not in scorer.manifest.outputs:
            raise ValueError("click_floor needs a version that predicts clicks")
        if advertiser_share < 1 and not all("advertiser" in ad for ad in ads):
            raise ValueError('advertiser_share needs the key "advertiser" in every ad')
        self.version = scorer.manifest.version
        self._model, self._ads, self._shortlist = model, list(ads), shortlist
        self._click_floor = click_floor
        self._cap = _ShareCap(ads, advertiser_share) if advertiser_share < 1 else None
        self._embeddings: dict[str, _Embedding] = {}
        if len(ads) > shortlist + _PROBES:
            outputs = ["expected_value", "p_click"] if click_floor else ["expected_value"]
            tables = _log_tables(scorer, self._ads, requests, outputs)
            self._embeddings = {name: _Embedding(table) for name, table in tables.items()}
        probes = [at for embedding in self._embeddings.values() for at in embedding.probes]
        self._probe_ads = [self._ads[at] for at in probes]

    def rank(self, request: Row, top: int = 10, weights: Array | None = None) -> Ranking:
        """`weights` has a factor for each ad, such as its pacing multiplier. 0 rules an ad out."""
        scorer, allowed = self._model.scorer, self._allowed(weights)
        if self._embeddings:
            chosen = self._shortlisted(scorer, request, allowed, max(self._shortlist, top))
        else:
            chosen = np.arange(len(self._ads))
        scores = scorer.run(
            scorer.encoder.encode([self._ads[at] for at in chosen.tolist()], request)
        )
        worth = scores["expected_value"] * (1 if allowed is None else allowed[chosen])
        if self._click_floor:
            worth = worth * (scores["p_click"] >= self._click_floor)
        best = np.argsort(-worth, kind="stable")[: min(top, np.count_nonzero(worth))]
        if self._cap:
            self._cap.count(int(chosen[best[0]]) if len(best) else None)
        outputs = {name: values[best] for name, values in scores.outputs.items()}
        return Ranking(chosen[best], worth[best], Scores(scores.version, outputs))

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

    def _shortlisted(self, scorer: Scorer, request: Row, allowed: Array | None, size: int) -> Array:
        probed = scorer.run(scorer.encoder.encode(self._probe_ads, request))
        estimates = self._embeddings["expected_value"].estimate(probed["expected_value"][:_PROBES])
        if allowed is not None:
            estimates += np.log(np.maximum(allowed, _TINY))
        if self._click_floor:
            clicks = self._embeddings["p_click"].estimate(probed["p_click"][_PROBES:])
            estimates -= np.float32(30) * (clicks < np.log(self._click_floor) - _CLICK_MARGIN)
        return _largest(estimates, size)


class _Embedding:
    """One output's table of ads by requests, as a mean for each ad and its main directions."""

    def __init__(self, table: Array) -> None:
        self._mean = table.mean(axis=1)
        spread = table - self._mean[:, None]
        spread -= spread.mean(axis=0)
        sizes, directions = np.linalg.eigh(spread.T.astype(np.float64) @ spread)
        kept = directions[:, sizes > 1e-8 * max(sizes[-1], 1)][:, -_RANK:]
        vectors = np.column_stack([spread @ kept, np.ones(len(table))])  # last, the request's level
        self.probes = _most_telling(vectors)
        self._place = np.linalg.pinv(vectors[self.probes]).astype(np.float32)
        self._vectors = np.ascontiguousarray(vectors.T, np.float32)

    def estimate(self, probed: Array) -> Array:
        """Every ad's log prediction for the request on which the probes gave these."""
        request = self._place @ (np.log(np.maximum(probed, _TINY)) - self._mean[self.probes])
        estimates: Array = request @ self._vectors + self._mean
        return estimates


class _ShareCap:
    """Counts each advertiser's first places among the latest rankings."""

    def __init__(self, ads: Sequence[Row], share: float) -> None:
        names, self._owners = np.unique([str(ad["advertiser"]) for ad in ads], return_inverse=True)
        self._counts, self._limit = np.zeros(len(names), int), max(int(share * _SHARE_WINDOW), 1)
        self._latest: deque[int | None] = deque()
        self._lock = threading.Lock()

    def under_cap(self) -> Array | None:
        """For each ad, 1 or 0. None if no advertiser is at the cap."""
        under = self._counts < self._limit
        return None if under.all() else under.astype(np.float32).take(self._owners)

    def count(self, ad: int | None) -> None:
        with self._lock:
            self._latest.append(ad)
            if ad is not None:
                self._counts[self._owners[ad]] += 1
            if len(self._latest) >= _SHARE_WINDOW and (old := self._latest.popleft()) is not None:
                self._counts[self._owners[old]] -= 1


def _log_tables(
    scorer: Scorer, ads: list[Row], requests: Sequence[Row], outputs: list[str]
) -> dict[str, Array]:
    tables = {name: np.empty((len(ads), len(requests)), np.float32) for name in outputs}
    for start in range(0, len(ads), _BATCH):
        for column, request in enumerate(requests):
            scores = scorer.run(scorer.encoder.encode(ads[start : start + _BATCH], request))
            for name, table in tables.items():
                table[start : start + _BATCH, column] = np.log(np.maximum(scores[name], _TINY))
    return tables


def _most_telling(vectors: Array) -> Array:
    """Ads that pin a request down best: each time, the one that those before explain least."""
    basis = np.linalg.qr(vectors)[0]
    unexplained, probes = basis.copy(), list[int]()
    for count in range(_PROBES):
        if count % basis.shape[1] == 0:  # the directions are used up, so go round again
            unexplained = basis.copy()
            unexplained[probes] = 0
        lengths = np.einsum("ij,ij->i", unexplained, unexplained)
        probes.append(int(lengths.argmax()))
        direction = unexplained[probes[-1]] / np.sqrt(max(lengths.max(), 1e-30))
        unexplained -= np.outer(unexplained @ direction, direction)
    return np.array(probes)


def _largest(values: Array, count: int) -> Array:
    """The positions of the largest values. A sample's threshold spares sorting most of them."""
    sample = values[::16]
    threshold = np.partition(sample, -count)[-count] if len(sample) > count else -np.inf
    above = np.flatnonzero(values >= threshold)
    return above[np.argpartition(values[above], -min(count, len(above)))[-count:]]
