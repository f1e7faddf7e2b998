"""Which creative to show: each as often as it is likely to be the best (probability matching).

A creative's true worth is taken to lie around the model's estimate, with an error in its logarithm
of 1 / √(4 + the conversions that its impressions so far should bring). So a new creative is tried
often, and a poor one less and less.
"""

import hashlib
import threading
from collections import Counter, defaultdict
from functools import partial

import numpy as np

from bidloop.bidder.ledger import Account, Ledger
from bidloop.bidder.rows import Array

EVEN_SHARE = 0.02
"""Of the draws, so many are spread evenly, which keeps every propensity away from 0."""
_PRIOR_EVIDENCE = 4.0
_HALF_LIFE_S = 7 * 86_400  # creatives wear out, so old evidence fades
_LOGISTIC = 1.702  # sigmoid(1.702 z) is within 0.01 of the normal distribution function
_SHARES = (np.arange(16) + 0.5) / 16
_QUANTILES = np.log(_SHARES / (1 - _SHARES))
_AT = ""  # in an account, the key that no creative can have


def propensities(worth: Array, evidence: Array) -> Array:
    """The chance of showing each creative. One whose worth is 0 is never shown.

    >>> propensities(np.array([1.0, 0.8]), np.array([0, 0])).round(2).tolist()
    [0.62, 0.38]
    >>> propensities(np.array([1.0, 0.8]), np.array([2000, 2000])).round(2).tolist()
    [0.99, 0.01]
    """
    shown = worth > 0
    means = np.log(np.maximum(worth, 1e-30, dtype=np.float64))
    sharpness = _LOGISTIC * np.sqrt(_PRIOR_EVIDENCE + evidence)
    draws = means[:, None] + _QUANTILES / sharpness[:, None]
    gaps = np.minimum((means - draws[:, :, None]) * sharpness, 50)
    # [i, q, j] is the chance that j lies under i's quantile q. That of i itself is divided out.
    best = (1 / _SHARES / (1 + np.exp(gaps)).prod(axis=2)).sum(axis=1) * shown
    chances: Array = (1 - EVEN_SHARE) / best.sum() * best + EVEN_SHARE / shown.sum() * shown
    return chances


def draw(chances: Array, auction: str) -> int:
    """A position, by these chances. The auction's id decides, so a decision can be repeated."""
    sums = chances.cumsum()
    return int(sums.searchsorted(uniform(auction, b"creative") * sums[-1], "right"))


def uniform(auction: str, purpose: bytes) -> float:
    """From 0 to under 1, and independent between purposes."""
    digest = hashlib.blake2b(auction.encode(errors="replace"), digest_size=6, person=purpose)
    return int.from_bytes(digest.digest()) / 2**48


class Evidence:
    """Expected conversions by campaign and creative, which bidders share through the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[str, Account] = {}
        self._unreported: dict[str, Counter[str]] = defaultdict(Counter)
        self._lock = threading.Lock()

    def of(self, campaign: str, creatives: tuple[str, ...]) -> Array:
        known = self._known.get(campaign, {})
        return np.array([known.get(creative, 0.0) for creative in creatives])

    def add(self, campaign: str, creative: str, conversions: float) -> None:
        with self._lock:
            self._unreported[campaign][creative] += conversions  # type: ignore[assignment]

    def sync(self, now: float) -> None:
        """If the ledger raises, the news is lost, which costs only a little more exploration."""
        with self._lock:
            unreported, self._unreported = self._unreported, defaultdict(Counter)
        for campaign, news in unreported.items():
            change = partial(_faded_and_added, news=news, now=now)
            self._known[campaign] = self._ledger.update(f"{campaign}@creatives", change)


def _faded_and_added(account: Account, news: Counter[str], now: float) -> Account:
    then = account.get(_AT, now)
    kept = 0.5 ** (max(now - then, 0) / _HALF_LIFE_S)
    sums = {name: account.get(name, 0.0) * kept + news[name] for name in {*account, *news}}
    return {name: s for name, s in sums.items() if s > 1e-3 or name in news} | {_AT: max(now, then)}
