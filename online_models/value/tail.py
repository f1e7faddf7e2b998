"""Whales: what the rare orders far above the prediction add to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from streams.kernels import kernel

BODY = 10.0
"""The regression counts an order as at most so many times its prediction. The rest is tail."""

_BEYOND_OTHERS, _SHARE_OF_ALL = 3.0, 0.04
"""No order counts for more than so many times the third largest, or this share of all. So one
absurd price does little, and real whales count, since they are not alone."""
_PRIOR_WHALES = 5.0
_REMEMBERED_ORDERS = 20_000.0
"""Of a campaign. All campaigns together remember ten times as many."""
_RUN = 3.0
_SCALE_ORDERS = 50
_ORDERS, _WHALES, _LAST, _SCALE = range(4)
_COUNT, _EXPECTED, _PAID, _EXCESS = range(4)
_LARGEST = 8
_RATIO, _WEIGHT = range(2)


class Tail:
    """Each campaign has its own share of whales, and all have the same mean whale."""

    def __init__(self, segments: int) -> None:
        self._campaigns = np.zeros((segments, 4))
        self._totals = np.zeros(4)
        self._largest = np.zeros((_LARGEST, 2))
        """These stay out of the totals, so that they count for more as the totals grow."""

    def add(self, segments: Array, ratios: Array, expected: Array) -> Array:
        """Take in orders, as `ratios` to what was `expected`. Returns the weight of each: its
        prediction over its campaign's usual one, so that a dear campaign outweighs no other."""
        weights = expected.copy()
        _add(self._campaigns, self._totals, self._largest, segments, ratios, weights)
        return weights

    def refresh(self, segments: Array) -> Array:
        """What the tail adds in each of these campaigns, as a share of the prediction."""
        own, totals = self._campaigns[segments], self._totals
        orders, whales = own[:, _ORDERS].sum(), own[:, _WHALES].sum()
        if not whales:
            return np.zeros(len(segments))
        prior_orders = _PRIOR_WHALES * orders / whales
        lifts = (own[:, _WHALES] / _PRIOR_WHALES + 1) / (own[:, _ORDERS] / prior_orders + 1)
        ratios, weights = self._largest.T
        most = max(min(_BEYOND_OTHERS * ratios[2], _SHARE_OF_ALL * totals[_PAID]), 2 * BODY)
        excess = totals[_EXCESS] + ((ratios.clip(BODY, most) - BODY) * weights).sum()
        common = excess / totals[_EXPECTED] * whales / (whales + _PRIOR_WHALES)
        fades = _REMEMBERED_ORDERS / np.maximum(own[:, _ORDERS], _REMEMBERED_ORDERS)
        self._campaigns[segments, :_LAST] *= fades[:, None]
        fade = min(10 * _REMEMBERED_ORDERS / totals[_COUNT], 1)
        totals *= fade
        ratios *= fade
        added: Array = common * lifts / np.average(lifts, weights=own[:, _ORDERS])
        return added

    def forget(self, segments: Array) -> None:
        self._campaigns[segments] = 0

    def state(self, segments: Array) -> dict[str, Any]:
        common = {"totals": self._totals, "largest": self._largest}
        return {"campaigns": self._campaigns[segments], **common}

    def restore(self, state: Mapping[str, Any], segments: Array) -> None:
        self._campaigns[segments] = state["campaigns"]
        self._totals, self._largest = state["totals"], state["largest"]


@kernel
def _add(
    campaigns: Array, totals: Array, largest: Array, segments: Array, ratios: Array, weights: Array
) -> None:
    for i in range(len(segments)):
        own, ratio, log = campaigns[segments[i]], ratios[i], np.log(weights[i])
        own[_SCALE] += (log - own[_SCALE]) / min(own[_ORDERS] + 1, _SCALE_ORDERS)
        # Large orders in a row are a change of prices, which the regression follows.
        in_a_run, own[_LAST] = own[_LAST] > _RUN, ratio
        weight = weights[i] = 0.0 if in_a_run else min(np.exp(log - own[_SCALE]), BODY)
        if in_a_run:
            continue
        own[_ORDERS] += 1
        own[_WHALES] += ratio > BODY
        totals[_COUNT] += 1
        totals[_EXPECTED] += weight
        for entry in largest:
            if ratio > entry[_RATIO]:
                entry[_RATIO], ratio = ratio, entry[_RATIO]
                entry[_WEIGHT], weight = weight, entry[_WEIGHT]
        totals[_PAID] += ratio
        totals[_EXCESS] += max(ratio - BODY, 0.0) * weight
