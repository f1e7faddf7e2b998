"""How long after a click its first order comes. Times here are seconds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidloop.simulator.world import DelayShape

Array = NDArray[Any]

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0

# The share of orders placed by each time. "retail" follows Criteo's attribution log from an hour
# to 14 days, and "installs" has the median of TalkingData's sample. The rest is made up.
_SHARES: dict[DelayShape, dict[float, float]] = {
    "retail": {
        30: 0,
        10 * MINUTE: 0.22,
        HOUR: 0.43,
        6 * HOUR: 0.49,
        DAY: 0.57,
        3 * DAY: 0.68,
        7 * DAY: 0.80,
        14 * DAY: 0.90,
        30 * DAY: 1,
    },
    "installs": {2: 0, 30: 0.1, 198: 0.5, HOUR: 0.76, 12 * HOUR: 0.95, 3 * DAY: 0.99, 14 * DAY: 1},
    "slow": {60: 0, HOUR: 0.06, 6 * HOUR: 0.1, DAY: 0.22, 3 * DAY: 0.45, 7 * DAY: 0.7, 30 * DAY: 1},
    "overnight": {60: 0, HOUR: 0.12, 8 * HOUR: 0.2, 30 * HOUR: 0.8, 7 * DAY: 0.95, 21 * DAY: 1},
}


class DelayDistribution:
    """A delay distribution F. For a click of a given haste, the odds F / (1 − F) of having
    ordered by any time are multiplied by exp(haste)."""

    def __init__(self, shape: DelayShape, stretch: float = 1.0) -> None:
        self._log_times = np.log(np.array(list(_SHARES[shape])) * stretch)
        self._shares = np.array(list(_SHARES[shape].values()))

    def share_by(self, seconds: float | Array, haste: Array) -> Array:
        typical = np.interp(np.log(seconds), self._log_times, self._shares)
        return _tilt(np.asarray(typical), haste)

    def quantile(self, share: Array, haste: Array) -> Array:
        return np.asarray(np.exp(np.interp(_tilt(share, -haste), self._shares, self._log_times)))


def _tilt(share: Array, haste: Array) -> Array:
    tilted = share * np.exp(haste)
    return np.asarray(tilted / (tilted + 1 - share))
