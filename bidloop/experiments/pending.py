"""How much of what the ads will bring has arrived, by the delays of attributed conversions."""

import numpy as np

from bidloop.report.figures import percent, span
from bidloop_contract.arrays import Array

_BUCKETS = 24
_FINEST = 1 / 4096
_FEWEST_CONVERSIONS = 30
_FEWEST_AT_RISK = 0.02
"""Of the ads. A delay that fewer have lived through is too noisy to scale by."""


class Pending:
    """A delay's rate is its conversions over the ads old enough to have had them, so the curve
    is not shortened by the log's end."""

    def __init__(self, window: int, last: int) -> None:
        self._edges = np.append(0, np.geomspace(_FINEST, 1, _BUCKETS) * max(window, 1))
        self._last, self._ads, self._own_ads = last, 0, 0
        self._lived, self._own_lived, self._conversions = np.zeros((3, _BUCKETS))

    def add_ads(self, times: Array, in_experiment: Array) -> None:
        self._ads, self._own_ads = self._ads + len(times), self._own_ads + int(in_experiment.sum())
        ages = self._last - times
        for at, (start, length) in enumerate(zip(self._edges, np.diff(self._edges), strict=False)):
            lived = np.clip((ages - start) / length, 0, 1)
            self._lived[at] += lived.sum()
            self._own_lived[at] += lived[in_experiment].sum()

    def add_delays(self, delays: Array) -> None:
        self._conversions += np.histogram(np.maximum(delays, 0), self._edges)[0]

    def arrived(self) -> float:
        known = self._known()
        if self._conversions[known].sum() < _FEWEST_CONVERSIONS or not self._own_ads:
            return 1.0
        rates = self._conversions[known] / self._lived[known]
        return float(rates @ self._own_lived[known] / self._own_ads / rates.sum()) or 1.0

    def warning(self) -> str | None:
        known = self._known()
        if self._own_lived[-1] == self._own_ads:
            return None
        if self._conversions[known].sum() < _FEWEST_CONVERSIONS:
            return "Too few conversions are attributed to tell how many are pending. None is added."
        if not known.all():
            return (
                f"The logs show delays up to {span(self._edges[known.sum()])}, and by those "
                f"{percent(self.arrived())} of the conversions have arrived. Later ones are not "
                "allowed for, so iRPM and ROAS are too low."
            )
        return None

    def _known(self) -> Array:
        return self._lived > _FEWEST_AT_RISK * self._ads
