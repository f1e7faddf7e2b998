"""Decides whether a candidate may replace the version in service."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array, Float32s, Float64s, Int32s
from online_models.distillation.losses import divergence, score_of
from online_models.distillation.training_batches import LabelledRows, ScoredRows, hazard_shares
from online_models.layout import NO_SLOT
from online_models.teacher import Link, Teacher

Predict = Callable[[Array], Array]
"""From slots [n, W] to predictions [n, H] in the teacher's order, NaN for an absent head."""

LOSS_MARGIN, LOSS_ERRORS = 0.003, 2.0
RATIO_MARGIN, RATIO_ERRORS = 0.04, 3.0
FEWEST_POSITIVES = 20
"""With fewer, expected or real, labels say nothing. It also makes a campaign large."""
ENOUGH_POSITIVES = 200
"""With fewer, labels show only gross faults, so the candidate must agree with its teacher too."""
LARGE_CAMPAIGNS = 20
AGREEMENT_ROWS = 2048
AGREEMENT_RATIO, AGREEMENT_CAMPAIGN_RATIO, AGREEMENT_DIVERGENCE = 1.15, 1.5, 0.15
_FEWEST_CAMPAIGN_ROWS = 100
_UNCOPIED_LATITUDE = 2
"""A teacher that cannot be copied is known only by past scores, which lag and jitter."""


@dataclass
class GateVerdict:
    faults: list[str] = field(default_factory=list)
    """Why the candidate is held. Empty if it passes."""
    heads: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The figures of each head."""


def judge(
    candidate: Predict,
    in_service: Predict | None,
    teacher: Teacher,
    traffic: ScoredRows,
    seen: Mapping[str, LabelledRows],
    unseen: Mapping[str, LabelledRows],
) -> GateVerdict:
    """Judge each head on labels that neither model has seen, or failing that, by its teacher.

    The labels `seen` before the snapshot only tell how far the teacher itself has been off.
    """
    verdict = GateVerdict()
    names = {slot: name for name, slot in teacher.vocabulary.get("campaign", {}).items()}
    recent = traffic.slots[-AGREEMENT_ROWS:]
    predicted = candidate(recent)
    for head in sorted(teacher.heads, key=teacher.order.index):
        figures: dict[str, Any] = {"positives": 0}
        faults: list[str] = []
        if in_service and head in unseen:
            trial = _Trial.of(head, candidate, in_service, teacher, unseen[head])
            figures["positives"] = int(trial.labels.sum())
            if not np.isfinite(trial.new).all():
                faults.append("is not finite")
            elif trial.size() >= FEWEST_POSITIVES:
                faults += trial.faults(figures, names)
        own = predicted[:, teacher.order.index(head)].astype(np.float64)
        if not np.isfinite(own).all():
            faults.append("is not finite")
        elif figures["positives"] < ENOUGH_POSITIVES and not _measurably_better(figures):
            error = _known_error(teacher.heads[head].link, seen[head]) if head in unseen else 1.0
            faults += _disagreements(head, own, error, teacher, traffic, figures, names)
        verdict.heads[head] = figures
        verdict.faults += [f"{head} {fault}" for fault in dict.fromkeys(faults)]
    return verdict


@dataclass(frozen=True)
class _Trial:
    """Two models' probabilities for the same labels."""

    new: Float64s
    old: Float64s
    labels: Float32s
    weights: Float32s
    campaigns: Int32s

    @classmethod
    def of(
        cls, head: str, new: Predict, old: Predict, teacher: Teacher, examples: LabelledRows
    ) -> "_Trial":
        shares = np.ones(len(examples.label))
        if (by_bucket := teacher.heads[head].hazard_shares) is not None:
            shares = hazard_shares(teacher, by_bucket, examples)
        ours, theirs = (
            1
            - (1 - model(examples.slots)[:, teacher.order.index(head)].astype(np.float64)) ** shares
            for model in (new, old)
        )
        trial = cls(ours, theirs, examples.label, examples.weight, examples.slots[:, 0])
        return trial.only((shares > 0) & np.isfinite(theirs))

    def only(self, rows: Array) -> "_Trial":
        return _Trial(*(array[rows] for array in vars(self).values()))

    def size(self) -> float:
        return float(max(self.weights @ column for column in (self.labels, self.new, self.old)))

    def faults(self, figures: dict[str, Any], names: Mapping[int, str]) -> list[str]:
        figures |= self._figures()
        faults = list(_measurably_worse(figures, tests=1))
        large = _large(self.campaigns, self.weights * (self.new + self.old) / 2, FEWEST_POSITIVES)
        figures["campaigns"] = len(large)
        for slot in large:
            own = self.only(self.campaigns == slot)._figures()
            where = f'in campaign "{names.get(slot, "(new)")}"'
            faults += [f"{where} {fault}" for fault in _measurably_worse(own, 4 * len(large))]
        return faults

    def _figures(self) -> dict[str, float]:
        weights, labels = self.weights.astype(np.float64), self.labels
        new, old = (np.clip(p, 1e-12, 1 - 1e-7) for p in (self.new, self.old))
        ours, theirs = (-np.log(np.where(labels > 0, p, 1 - p)) for p in (new, old))
        gaps = ours - theirs - np.average(ours - theirs, weights=weights)
        positives = max(float(weights @ labels), 0.5)
        # A negative that stands for w adds p² w², a positive (1 − p)². Were the candidate right,
        # positives would come at the rate p, which holds even when none came.
        variance = weights @ (new * (1 - new) ** 2) + np.square(weights * new) @ (1 - labels)
        return {
            "log_loss": float(np.average(ours, weights=weights)),
            "log_loss_in_service": float(np.average(theirs, weights=weights)),
            "log_loss_error": float(np.linalg.norm(weights * gaps) / weights.sum()),
            "ratio": float(weights @ new / positives),
            "ratio_in_service": float(weights @ old / positives),
            "ratio_error": float(np.sqrt(variance) / positives),
        }


def _measurably_worse(figures: Mapping[str, float], tests: int) -> Iterator[str]:
    """Among several `tests`, each gets wider limits, so that all share one chance of an alarm."""
    normal = NormalDist()
    loss_errors, ratio_errors = (
        -normal.inv_cdf(normal.cdf(-errors) / tests) for errors in (LOSS_ERRORS, RATIO_ERRORS)
    )
    ours, theirs = figures["log_loss"], figures["log_loss_in_service"]
    if ours - theirs > LOSS_MARGIN * theirs + loss_errors * figures["log_loss_error"]:
        yield f"has a log loss of {ours:.4g}, against {theirs:.4g} in service"
    ours, theirs = figures["ratio"], figures["ratio_in_service"]
    if abs(ours - 1) > max(RATIO_MARGIN + ratio_errors * figures["ratio_error"], abs(theirs - 1)):
        yield f"predicts {ours:.2f} times what happened, against {theirs:.2f} in service"


def _measurably_better(figures: Mapping[str, float]) -> bool:
    """By so much that the version in service must go, whatever the teacher says."""
    if "log_loss" not in figures:
        return False
    ours, theirs = figures["log_loss"], figures["log_loss_in_service"]
    return theirs - ours > AGREEMENT_DIVERGENCE * theirs + RATIO_ERRORS * figures["log_loss_error"]


def _known_error(link: Link, examples: LabelledRows) -> float:
    """Real over predicted positives, as near to 1 as chance allows."""
    predicted = float(examples.weight @ link.predict(examples.score))
    real = float(examples.weight @ examples.label)
    chance = RATIO_ERRORS * np.sqrt(real) + RATIO_ERRORS**2  # about the bounds of a Poisson count
    return float(np.clip(predicted, real - chance, real + chance) / predicted) if predicted else 1.0


def _disagreements(
    head: str,
    ours: Array,
    known_error: float,
    teacher: Teacher,
    traffic: ScoredRows,
    figures: dict[str, Any],
    names: Mapping[int, str],
) -> Iterator[str]:
    online, slots = teacher.heads[head], traffic.slots[-AGREEMENT_ROWS:]
    if online.copied:
        scores, latitude = online.score(teacher.rows_of(slots)), 1
    else:
        scores, latitude = (
            traffic.scores[-AGREEMENT_ROWS:, teacher.order.index(head)],
            _UNCOPIED_LATITUDE,
        )
    known = np.isfinite(scores)
    if not known.any():
        return
    ours, scores, campaigns = ours[known], scores[known].astype(np.float64), slots[known, 0]
    theirs = np.maximum(online.link.predict(scores), 1e-15)
    ours = np.maximum(ours, 1e-15)
    ratio = figures["ratio_to_online"] = float(ours.sum() / theirs.sum())
    # A candidate may correct its teacher as far as labels have shown that to be wrong.
    excused = float(np.clip(ratio, min(known_error, 1), max(known_error, 1)))
    theirs = theirs * excused
    scores = score_of(online.link, theirs)
    gap = figures["divergence"] = divergence(online.link, scores, score_of(online.link, ours))
    if max(ratio / excused, excused / ratio) > AGREEMENT_RATIO**latitude:
        yield f"predicts {ratio:.2f} times what the online model does"
    elif gap > AGREEMENT_DIVERGENCE * latitude:
        loss = "Gamma loss" if online.link is Link.LOG else "log loss"
        yield f"is {gap:.0%} away from the online model in {loss}"
    else:
        for slot in _large(campaigns, np.ones(len(campaigns)), _FEWEST_CAMPAIGN_ROWS):
            ratio = ours[campaigns == slot].sum() / theirs[campaigns == slot].sum()
            if max(ratio, 1 / ratio) > AGREEMENT_CAMPAIGN_RATIO**latitude:
                where = f'in campaign "{names.get(slot, "(new)")}"'
                yield f"{where} predicts {ratio:.2f} times what the online model does"


def _large(campaigns: Array, amounts: Array, least: float) -> list[int]:
    slots, members = np.unique(campaigns, return_inverse=True)
    totals = np.bincount(members, amounts, len(slots)) * (slots != NO_SLOT)
    largest = np.argsort(-totals, kind="stable")[:LARGE_CAMPAIGNS]
    return [int(slots[position]) for position in largest if totals[position] >= least]
