"""Which creative to show: each as often as it is likely to be the best (probability matching).

A creative's true worth is taken to lie around the model's estimate, with an error in its logarithm
of 1 / √(4 + the conversions that its impressions so far should bring). So a new creative is tried
often, and a poor one less and less.
"""

import hashlib
import math
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate

from bidloop.bidder.decisions import Decision
from bidloop.bidder.ledgers.base import Account, FleetLedger
from bidloop_contract.models.outputs import P_CLICK, expected_conversions

EVEN_SHARE = 0.02
"""Of the draws, so many are spread evenly, which keeps every propensity away from 0."""
_PRIOR_EVIDENCE = 4.0
_HALF_LIFE_S = 7 * 86_400  # creatives wear out, so old evidence fades
_LOGISTIC = 1.702  # sigmoid(1.702 z) is within 0.01 of the normal distribution function
_QUANTILES = [math.log((step + 0.5) / (7.5 - step)) for step in range(8)]
_CONTENDERS = 6  # those with most promise. As they gain evidence, others take their place
_KEY = "@creatives"
_AT = ""  # in an account, the key that no creative can have


def propensities(worth: Sequence[float], evidence: Sequence[float]) -> list[float]:
    """The chance of showing each creative. One whose worth is 0 is never shown.

    >>> [round(chance, 2) for chance in propensities([1.0, 0.8], evidence=[0, 0])]
    [0.62, 0.38]
    >>> [round(chance, 2) for chance in propensities([1.0, 0.8], evidence=[2000, 2000])]
    [0.99, 0.01]
    """
    beliefs = [
        (at, math.log(own), _LOGISTIC * math.sqrt(_PRIOR_EVIDENCE + evidence[at]))
        for at, own in enumerate(worth)
        if own > 0
    ]
    contenders = sorted(beliefs, key=lambda belief: -belief[1] - 3 / belief[2])[:_CONTENDERS]
    best = [0.0] * len(worth)
    for at, mean, sharpness in contenders:
        rivals = [belief for belief in contenders if belief[0] != at]
        for quantile in _QUANTILES:
            level, against = mean + quantile / sharpness, 1.0
            for _, theirs, how_sharp in rivals:
                gap = (theirs - level) * how_sharp
                against *= 1 + math.exp(gap if gap < 50 else 50)
            best[at] += 1 / against
    scale, even = (1 - EVEN_SHARE) / sum(best), EVEN_SHARE / len(beliefs)
    return [scale * best[at] + even * (own > 0) for at, own in enumerate(worth)]


def draw(chances: Sequence[float], auction: str) -> int:
    """A position, by these chances. The auction's id decides, so a decision can be repeated."""
    sums = list(accumulate(chances))
    return bisect_right(sums, uniform(auction, b"creative") * sums[-1])


def uniform(auction: str, purpose: bytes) -> float:
    """From 0 to under 1, and independent between purposes."""
    digest = hashlib.blake2b(auction.encode(errors="replace"), digest_size=6, person=purpose)
    return int.from_bytes(digest.digest()) / 2**48


class Evidence:
    """Expected conversions by campaign and creative, which bidders share through the ledger."""

    def __init__(self, ledger: FleetLedger) -> None:
        self._ledger = ledger
        self._known: dict[str, Account] = {}
        self._unreported: dict[str, Account] = defaultdict(dict)
        self._lock = threading.Lock()

    def of(self, campaign: str, creatives: tuple[str, ...]) -> list[float]:
        known = self._known.get(campaign, {})
        return [known.get(creative, 0.0) for creative in creatives]

    def total(self, campaign: str) -> float:
        return sum(own for name, own in self._known.get(campaign, {}).items() if name != _AT)

    def add(self, won: Decision) -> None:
        conversions = expected_conversions({P_CLICK: 1.0, **won.scores})
        with self._lock:
            news, creative = self._unreported[won.campaign], won.creative or won.campaign
            news[creative] = news.get(creative, 0.0) + conversions * won.quantity

    def follow(self, campaigns: Iterable[str]) -> None:
        """Have the next `sync` read these, though they have no news."""
        with self._lock:
            self._unreported |= {name: {} for name in campaigns if name not in self._unreported}

    def sync(self, now: float) -> None:
        """If the ledger raises, the news is lost, which costs only a little more exploration."""
        with self._lock:
            unreported, self._unreported = self._unreported, defaultdict(dict)
        changes = {
            name + _KEY: partial(_faded_and_added, news=news, now=now)
            for name, news in unreported.items()
        }
        for key, account in self._ledger.update_many(changes).items():
            self._known[key.removesuffix(_KEY)] = account


def _faded_and_added(account: Account, news: Account, now: float) -> Account:
    then = account.get(_AT, now)
    kept = 0.5 ** (max(now - then, 0) / _HALF_LIFE_S)
    sums = {name: account.get(name, 0.0) * kept + news.get(name, 0) for name in {*account, *news}}
    return {name: s for name, s in sums.items() if s > 1e-3 or name in news} | {_AT: max(now, then)}
