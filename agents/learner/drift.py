"""How closed labels compare with what was predicted for them: overall, and per campaign."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.learner.prediction_log import expected_by_bucket
from agents.learner.steps import Work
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
_EXPECTED, _OBSERVED = range(2)


class DriftMonitor:
    """With `watching`, drift in a campaign is looked for too."""

    def __init__(self, goals: Goals, watching: bool) -> None:
        names = P_CLICK, *(head.name for head in goals.heads)
        self._heads = {name: _HeadDrift(watching) for name in names}

    def add(self, work: Work, allowed: Array) -> None:
        rows, shown = work.rows, work.impressions.positions
        predicted = np.where(allowed[shown], work.impressions.entries["predictions"][:, 0], np.nan)
        self._heads[P_CLICK].add(work.campaigns[shown], predicted, rows.clicked[shown])
        for head, closed in work.buckets.items():
            closing, each = closed.positions, np.arange(len(closed.positions))
            bucket, converted_in = rows.bucket[closing], rows.converted_in[closing]
            # A hazard of zero was predicted before that bucket had ever closed.
            judged = allowed[closing] & (converted_in >= bucket)
            judged &= closed.entries[head.name][each, bucket] != 0
            predicted = expected_by_bucket(head, closed.entries, rows.key[closing])[each, bucket]
            self._heads[head.name].add(
                work.campaigns[closing], np.where(judged, predicted, np.nan), converted_in == bucket
            )

    def close_cell(self, elapsed: int) -> bool:
        """Whether a campaign has drifted since the last `reset`."""
        fade = 0.5 ** (elapsed / DAY)
        return sum(head.close_cell(fade) for head in self._heads.values()) > 0

    def reset(self) -> None:
        for head in self._heads.values():
            head.reset()

    def summary(self) -> dict[str, Any]:
        return {name: head.summary() for name, head in self._heads.items()}

    def state(self) -> dict[str, Any]:
        return {name: head.state() for name, head in self._heads.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, head in self._heads.items():
            head.restore(state[name])


class _HeadDrift:
    """One head's tallies. Counts are in millionths, so that their sums are exact."""

    def __init__(self, watching: bool) -> None:
        self._watching = watching
        self._recent = np.zeros(2)
        self._tallies: dict[int, list[int]] = {}
        self._scores: dict[int, list[float]] = {}

    def add(self, campaigns: Array, predicted: Array, labels: Array) -> None:
        known = ~np.isnan(predicted)
        self._recent += predicted[known].sum(dtype=np.float64), labels[known].sum()
        if not self._watching:
            return
        found, which = np.unique(campaigns[known], return_inverse=True)
        expected = np.bincount(which, np.rint(predicted[known].astype(np.float64) * 1e6))
        observed = np.bincount(which, labels[known]) * 1e6
        for campaign, *more in zip(found.tolist(), expected, observed, strict=True):
            tally = self._tallies.setdefault(campaign, [0, 0])
            tally[_EXPECTED] += int(more[_EXPECTED])
            tally[_OBSERVED] += int(more[_OBSERVED])

    def close_cell(self, fade: float) -> bool:
        self._recent *= fade
        drifted = False
        for campaign, tally in list(self._tallies.items()):
            expected, observed = (count / 1e6 for count in tally)
            if max(expected, observed) >= _ENOUGH:
                del self._tallies[campaign]
                spread = np.sqrt((expected + observed) / 2 + (_SLACK * expected) ** 2)
                scores = self._scores.setdefault(campaign, [])
                scores.append(float((observed - expected) / spread))
                del scores[:-_MAX_SCORES]
                drifted |= _has_drifted(scores)
        return drifted

    def reset(self) -> None:
        self._tallies.clear()
        self._scores.clear()

    def summary(self) -> dict[str, float | None]:
        predicted, observed = self._recent.tolist()
        ratio = predicted / observed if observed else None
        return {"predicted": predicted, "observed": observed, "ratio": ratio}

    def state(self) -> dict[str, Any]:
        tallies, scores = list(self._tallies.items()), list(self._scores.items())
        return {"recent": self._recent, "tallies": tallies, "scores": scores}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._recent = state["recent"]
        self._tallies, self._scores = dict(state["tallies"]), dict(state["scores"])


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
