"""A challenger against the model in service: their losses on the same labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.learner.feedback import Labels
from agents.learner.trainer import Forecasts
from bidloop_contract.arrays import Array

MEASURES = ("click", "conversion", "value")
NEGLIGIBLE = 0.0005
"""A smaller share of a loss is not worth a change."""
_FEWEST_POSITIVES, _ENOUGH_POSITIVES = 30, 200
_MOST_BLOCKS = 40
_OURS, _DIFFERENCE = range(2)


class Contest:
    """Each label is predicted by both before they learn it."""

    def __init__(self) -> None:
        self._since: int | None = None
        self._losses = {measure: _PairedLosses() for measure in MEASURES}

    def add(self, due: Array, labels: Labels, ours: Forecasts, theirs: Forecasts) -> None:
        judged = np.flatnonzero(labels.judged & ~np.isnan(ours.chance + theirs.chance))
        if self._since is None and len(judged):
            self._since = int(due[judged[0]])
        of_clicks = labels.feed[judged] == 0
        for measure, own in (("click", judged[of_clicks]), ("conversion", judged[~of_clicks])):
            before, after = (labels.log_losses(own, each.chance[own]) for each in (ours, theirs))
            self._losses[measure].add(before, after - before, labels.came[own])
        found = [_gamma_losses(own, theirs.values[name]) for name, own in ours.values.items()]
        if found:
            positions, *columns = (np.concatenate(parts) for parts in zip(*found, strict=True))
            order = np.argsort(positions, kind="stable")
            self._losses["value"].add(*(column[order] for column in columns))

    def result(self) -> dict[str, Any]:
        """docs/challengers.md describes it."""
        found = {measure: losses.result() for measure, losses in self._losses.items()}
        sure = [own for own in found.values() if own and own["positives"] >= _ENOUGH_POSITIVES]
        better = any(own["high"] < -NEGLIGIBLE for own in sure)
        worse = any(own["low"] > NEGLIGIBLE for own in sure)
        verdict = ("undecided", "better", "worse", "mixed")[better + 2 * worse]
        return {"verdict": verdict, "since": self._since, **found}

    def state(self) -> dict[str, Any]:
        return {"since": self._since} | {name: vars(own) for name, own in self._losses.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._since = state["since"]
        for name, losses in self._losses.items():
            vars(losses).update(state[name])


def _gamma_losses(ours: Any, theirs: Any) -> tuple[Array, Array, Array, Array]:
    """For the amounts that both learned: position, weight, the challenger's excess, and paid."""
    positions, own, other = np.intersect1d(ours.learned, theirs.learned, True, True)
    amounts, weights = ours.labels[own].astype(np.float64), ours.weights[own]
    before, after = ours.before[own], theirs.before[other].astype(np.float64)
    excess = amounts * (np.exp(-after) - np.exp(-before.astype(np.float64))) + after - before
    return positions, weights, weights * excess, amounts > 0


class _PairedLosses:
    """Sums over equal runs of labels. Neighbours share a model, so single labels would overstate
    how sure the result is."""

    def __init__(self) -> None:
        self.sums = np.zeros((_MOST_BLOCKS, 2))
        self.labels, self.positives, self.block = 0, 0, 1

    def add(self, ours: Array, differences: Array, positives: Array) -> None:
        while self.labels + len(ours) > self.block * _MOST_BLOCKS:
            halved = self.sums.reshape(-1, 2, 2).sum(axis=1)
            self.sums, self.block = np.concatenate([halved, 0 * halved]), 2 * self.block
        blocks = (self.labels + np.arange(len(ours))) // self.block
        for column, amounts in ((_OURS, ours), (_DIFFERENCE, differences)):
            self.sums[:, column] += np.bincount(blocks, amounts, _MOST_BLOCKS)
        self.labels += len(ours)
        self.positives += int(np.count_nonzero(positives))

    def result(self) -> dict[str, Any] | None:
        """How much more the challenger loses, as a share, with a 95% interval."""
        if self.positives < _FEWEST_POSITIVES:
            return None
        from scipy.special import stdtrit  # slow to import, and most services have no challenger

        used = -(-self.labels // self.block)
        shares = self.sums[:used, _DIFFERENCE] * used / self.sums[:, _OURS].sum()
        mean = float(shares.mean())
        reach = float(stdtrit(used - 1, 0.975) * shares.std(ddof=1) / np.sqrt(used))
        counts = {"labels": self.labels, "positives": self.positives}
        return {"difference": mean, "low": mean - reach, "high": mean + reach, **counts}
