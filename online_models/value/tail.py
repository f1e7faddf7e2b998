"""Whales: what the rare orders far above the prediction add to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from online_models.compiled import compiled
from online_models.layout import Array

BODY = 10.0
"""The regression counts an order as at most so many times its prediction. The rest is tail."""

_BEYOND_OTHERS, _SHARE_OF_ALL = 3.0, 0.04
"""No order counts for more than so many times the third largest, or this share of all. So one
absurd price does little, and real whales count, since they are not alone."""
_PRIOR_WHALES = 5.0
_REMEMBERED_ORDERS = 20_000.0
"""Of a campaign. All campaigns together remember ten times as many."""
_RUN = 3.0
_ORDERS, _WHALES, _LAST = range(3)
_COUNT, _EXPECTED, _PAID, _EXCESS, _LARGEST = range(5)


class Tail:
    """Each campaign has its own share of whales, and all have the same mean whale."""

    def __init__(self, segments: int) -> None:
        self._campaigns = np.zeros((segments, 3))
        self._totals = np.zeros(_LARGEST + 3)

    def add(self, segments: Array, amounts: Array, expected: Array) -> None:
        _add(self._campaigns, self._totals, segments, amounts.astype(np.float64), expected)

    def refresh(self, segments: Array) -> Array:
        """What the tail adds in each of these campaigns, as a share of the prediction."""
        own, totals = self._campaigns[segments], self._totals
        orders, whales = own[:, _ORDERS].sum(), own[:, _WHALES].sum()
        if not whales:
            return np.zeros(len(segments))
        prior_orders = _PRIOR_WHALES * orders / whales
        lifts = (own[:, _WHALES] / _PRIOR_WHALES + 1) / (own[:, _ORDERS] / prior_orders + 1)
        common = totals[_EXCESS] / totals[_EXPECTED] * whales / (whales + _PRIOR_WHALES)
        fades = _REMEMBERED_ORDERS / np.maximum(own[:, _ORDERS], _REMEMBERED_ORDERS)
        self._campaigns[segments, :_LAST] *= fades[:, None]
        totals *= min(10 * _REMEMBERED_ORDERS / totals[_COUNT], 1)
        added: Array = common * lifts / np.average(lifts, weights=own[:, _ORDERS])
        return added

    def forget(self, segments: Array) -> None:
        self._campaigns[segments] = 0

    def state(self, segments: Array) -> dict[str, Any]:
        return {"campaigns": self._campaigns[segments], "totals": self._totals}

    def restore(self, state: Mapping[str, Any], segments: Array) -> None:
        self._campaigns[segments], self._totals = state["campaigns"], state["totals"]


@compiled(cache=True)
def _add(campaigns: Array, totals: Array, segments: Array, amounts: Array, expected: Array) -> None:
    for i in range(len(segments)):
        own, ratio = campaigns[segments[i]], amounts[i] / expected[i]
        # Large orders in a row are a change of prices, which the regression follows.
        in_a_run, own[_LAST] = own[_LAST] > _RUN, ratio
        if in_a_run:
            continue
        most = min(_BEYOND_OTHERS * totals[-1], _SHARE_OF_ALL * totals[_PAID])
        counted = min(ratio, max(most, 2 * BODY))
        own[_ORDERS] += 1
        own[_WHALES] += ratio > BODY
        totals[_COUNT] += 1
        totals[_EXPECTED] += expected[i]
        totals[_PAID] += counted
        totals[_EXCESS] += max(counted - BODY, 0.0) * expected[i]
        for place in range(_LARGEST, len(totals)):
            totals[place], ratio = max(totals[place], ratio), min(totals[place], ratio)
