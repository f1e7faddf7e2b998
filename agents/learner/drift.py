"""How closed labels compare with what was predicted for them: overall, and per campaign."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.learner.feedback import Labels
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import Goals
from bidloop_contract.durations import DAY
from bidloop_contract.models.outputs import P_CLICK

_ENOUGH = 20.0
"""A campaign's labels are judged together once so many positives were expected or seen."""
_SLACK = 0.05
"""A rate that is off by about this share is not drift, however much traffic shows it."""
_THRESHOLD = 8.0
_MAX_SCORES = 64
_LARGEST = 20
_SUMS = ("labels", "predicted", "observed", "loss")


class DriftMonitor:
    """With `watching`, drift in a campaign is looked for too.

    A campaign goes by its row in the slot table. Sums are in millionths, so that they are exact.
    """

    def __init__(self, goals: Goals, watching: bool) -> None:
        self._heads, self._watching = (P_CLICK, *(head.name for head in goals.heads)), watching
        self._campaigns = np.zeros(1, np.int32)
        """Rising. The first stands for none."""
        self._recent = np.zeros((1, len(self._heads), len(_SUMS)))
        self._tallies = np.zeros((1, len(self._heads), 2))
        """Predicted and observed, since a campaign was last judged."""
        self._scores: dict[tuple[int, int], list[float]] = {}

    def add(self, labels: Labels, campaigns: Array, chances: Array) -> None:
        at = np.flatnonzero(labels.judged & ~np.isnan(chances))
        campaigns, chances, weights = campaigns[at], chances[at], labels.stands_for[at]
        places = self._campaigns.searchsorted(campaigns)
        if len(new := np.unique(campaigns[self._campaigns.take(places, mode="clip") != campaigns])):
            where = self._campaigns.searchsorted(new)
            self._campaigns = np.insert(self._campaigns, where, new)
            self._recent, self._tallies = (
                np.insert(sums, where, 0, axis=0) for sums in (self._recent, self._tallies)
            )
            places = self._campaigns.searchsorted(campaigns)
        cells, which = np.unique(places * len(self._heads) + labels.feed[at], return_inverse=True)
        amounts = weights, weights * chances, labels.came[at], labels.log_losses(at, chances)
        sums = np.array([np.bincount(which, np.rint(own * np.float64(1e6))) for own in amounts]).T
        self._recent.reshape(-1, len(_SUMS))[cells] += sums
        self._tallies.reshape(-1, 2)[cells] += sums[:, 1:3] * self._watching

    def close_period(self, elapsed: int) -> bool:
        """Whether a campaign has drifted since the last `reset`."""
        self._recent = np.rint(self._recent * 0.5 ** (elapsed / DAY))
        drifted = False
        for place, head in np.argwhere(self._tallies.max(axis=2) >= _ENOUGH * 1e6).tolist():
            expected, observed = self._tallies[place, head] / 1e6
            self._tallies[place, head] = 0
            spread = np.sqrt((expected + observed) / 2 + (_SLACK * expected) ** 2)
            scores = self._scores.setdefault((int(self._campaigns[place]), head), [])
            scores.append(float((observed - expected) / spread))
            del scores[:-_MAX_SCORES]
            drifted |= _has_drifted(scores)
        return drifted

    def reset(self) -> None:
        self._tallies[:] = 0
        self._scores.clear()

    def forget(self, table_rows: Array) -> None:
        kept = ~np.isin(self._campaigns, table_rows)
        self._campaigns, self._recent = self._campaigns[kept], self._recent[kept]
        self._tallies = self._tallies[kept]

    def summary(self) -> dict[str, Any]:
        return self._described(self._recent.sum(axis=0))

    def largest(self, names: Mapping[int, str]) -> dict[str, Any]:
        """The campaigns with the most labels. `names` are the slot table's."""
        places = np.argsort(-self._recent[:, :, 0].sum(axis=1), kind="stable")[: _LARGEST + 2]
        named = [(names.get(int(self._campaigns[place])), place) for place in places]
        found = [(name, self._described(self._recent[place])) for name, place in named if name]
        return dict(found[:_LARGEST])

    def state(self) -> dict[str, Any]:
        sums = [self._campaigns, self._recent, self._tallies]
        return {"sums": sums, "scores": list(self._scores.items())}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._campaigns, self._recent, self._tallies = state["sums"]
        self._scores = {(campaign, head): own for (campaign, head), own in state["scores"]}

    def _described(self, sums: Array) -> dict[str, Any]:
        return {
            head: {
                "predicted": predicted,
                "observed": observed,
                "ratio": predicted / observed if observed else None,
                "log_loss": loss / labels if labels else None,
            }
            for head, (labels, predicted, observed, loss) in zip(
                self._heads, (sums / 1e6).tolist(), strict=True
            )
        }


def _has_drifted(scores: list[float]) -> bool:
    """The scores are kept and not the detector, whose state could only be pickled."""
    if abs(sum(scores)) < _THRESHOLD:  # River's detectors are slow to import, and seldom needed
        return False
    from river.drift import PageHinkley

    detector = PageHinkley(min_instances=1, delta=0.5, threshold=_THRESHOLD, alpha=1.0)
    for score in [0.0] * _MAX_SCORES + scores:  # the zeros teach it that no surprise is normal
        detector.update(score)
        if detector.drift_detected:
            return True
    return False
