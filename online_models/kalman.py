"""The one kernel that scores and learns: a diagonal Kalman step for LR and FM.

The score is  bias + Σ w·x + ½ Σ_k ((Σ f·x)² − Σ f²·x²) + b_bucket + b_bucket,campaign.

Every weight has a variance v. With the loss's gradient g and curvature h in the score, each
weight's ∂score/∂w = x, and a drift q:

    d = 1 / (1 + h·Σ v·x²)        w −= v·g·x·d        v += h·(q − v²·x²·d)

The drift keeps v from reaching zero, so the model never freezes as AdaGrad does.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from online_models.layout import Array
from online_models.snapshot import Link

WEIGHT, VARIANCE, FACTORS = range(3)
"""A row holds a weight, its variance, k factors and their k variances. All zero until learned."""
MAX_STEP = 4.0
"""The furthest that one example moves its own score."""
MAX_VALUE_RATIO = 30.0
"""An order counts as at most this many times what was predicted."""

_FAST = {"reassoc", "contract", "nsz", "arcp"}  # all but those that deny NaN and infinity
_f32 = np.float32


class Weights(NamedTuple):
    table: Array
    """[R, 2 + 2k] float32. Row 0 stays zero."""
    shared: Array
    """[K, 2] float64: the bias, then each later bucket's offset from the first bucket."""
    offsets: Array
    """[S, K, 2] float64: each campaign's own offsets. Segment 0, no campaign, stays zero."""


class Priors(NamedTuple):
    variance: Array
    """[W] float32: where a weight's variance starts, by column."""
    drift: Array
    """[W] float32."""
    factor_scale: float
    factor_variance: float
    factor_drift: float
    bucket_variance: float
    offset_variance: float
    shared_drift: float
    offset_drift: float
    seed: int


class Steps(NamedTuple):
    """What to do, in order: score where the label is NaN, and otherwise score and learn."""

    picks: Array
    """Which event's rows each step uses."""
    labels: Array
    importance: Array
    buckets: Array
    segments: Array


class Loss(NamedTuple):
    link: int
    keep_negatives: float
    """The share of negatives that reach the kernel."""
    fake_negatives: bool
    """Weigh positives by 1 + p and negatives by (1 − p)(1 + p): Ktena et al., 2019."""


@njit(cache=True, nogil=True, fastmath=_FAST, error_model="numpy")
def run(
    weights: Weights,
    priors: Priors,
    loss: Loss,
    lanes: tuple[int, ...],
    rows: Array,
    values: Array | None,
    steps: Steps,
) -> Array:
    """The scores [m, K] before each step. A bucket that was never learned scores −∞.

    `lanes` has one item per factor. A tuple's length is part of its type, which lets the loops
    over factors be unrolled and vectorised. `values` are the x, or None where all are 1.
    """
    table, shared, offsets = weights
    k, width = len(lanes), rows.shape[1]
    scores = np.empty((len(steps.picks), len(shared)), np.float32)
    sums = np.empty(k, np.float32)
    for step in range(len(steps.picks)):
        i, label = steps.picks[step], steps.labels[step]
        bucket, segment = steps.buckets[step], steps.segments[step]
        learning = not np.isnan(label)
        if learning:
            _start_weights(weights, priors, k, rows[i], bucket, segment)
            if loss.link == Link.LOG and np.isnan(shared[0, WEIGHT]) and label > 0:
                shared[0, WEIGHT] = math.log(label)  # the first order sets the currency's scale

        linear, squares = _f32(0), _f32(0)
        sums[:] = 0
        for j in range(width):
            row, x = np.uint32(rows[i, j]), _f32(1) if values is None else values[i, j]
            linear += table[row, WEIGHT] * x
            for f in range(k):
                factor = table[row, FACTORS + f] * x
                sums[f] += factor
                squares -= factor * factor
        for f in range(k):
            squares += sums[f] * sums[f]
        base = shared[0, WEIGHT] + linear + squares / 2
        scores[step, 0] = base + offsets[segment, 0, WEIGHT]
        for b in range(1, len(shared)):
            score = base + shared[b, WEIGHT] + offsets[segment, b, WEIGHT]
            scores[step, b] = score if shared[b, VARIANCE] > 0 else -np.inf
        if not learning or np.isnan(base):
            continue

        g, h, limit = _slopes(loss, scores[step, bucket], label, steps.importance[step])
        spread = _f32(0)
        for j in range(width):
            row, x = np.uint32(rows[i, j]), _f32(1) if values is None else values[i, j]
            spread += table[row, VARIANCE] * x * x
            for f in range(k):
                slope = (sums[f] - table[row, FACTORS + f] * x) * x
                spread += table[row, FACTORS + k + f] * slope * slope
        total = spread + shared[0, VARIANCE] + offsets[segment, bucket, VARIANCE]
        total += shared[bucket, VARIANCE] if bucket else 0.0
        d = 1 / (1 + h * total)
        move = _f32(min(max(g * d, -limit / total), limit / total))
        shrink, h32 = _f32(h * d), _f32(h)
        factor_gain = _f32(h * priors.factor_drift)

        for j in range(width):
            row, x = np.uint32(rows[i, j]), _f32(1) if values is None else values[i, j]
            if row == 0:
                continue
            pull = table[row, VARIANCE] * x
            table[row, WEIGHT] -= pull * move
            table[row, VARIANCE] += h32 * priors.drift[j] * x * x - shrink * pull * pull
            for f in range(k):
                pull = table[row, FACTORS + k + f] * (sums[f] - table[row, FACTORS + f] * x) * x
                table[row, FACTORS + f] -= pull * move
                table[row, FACTORS + k + f] += factor_gain - shrink * pull * pull
        _update(shared[0], move, shrink, h * priors.shared_drift)
        if bucket:
            _update(shared[bucket], move, shrink, h * priors.shared_drift)
        if offsets[segment, bucket, VARIANCE] > 0:
            _update(offsets[segment, bucket], move, shrink, h * priors.offset_drift)
    return scores


@njit(inline="always")
def _update(pair: Array, move: float, shrink: float, gain: float) -> None:
    pair[WEIGHT] -= pair[VARIANCE] * move
    pair[VARIANCE] += gain - shrink * pair[VARIANCE] ** 2


@njit(inline="always")
def _start_weights(
    weights: Weights, priors: Priors, k: int, rows: Array, bucket: int, segment: int
) -> None:
    """Give what is learned for the first time its variances, and factors that break symmetry."""
    table, shared, offsets = weights
    for j in range(len(rows)):
        row = np.uint32(rows[j])
        if table[row, VARIANCE] == 0 and row:
            table[row, VARIANCE] = priors.variance[j]
            for f in range(k):
                table[row, FACTORS + f] = priors.factor_scale * _noise(priors.seed, row, f)
                table[row, FACTORS + k + f] = priors.factor_variance
    if shared[bucket, VARIANCE] == 0:
        shared[bucket, VARIANCE] = priors.bucket_variance
    if segment and offsets[segment, bucket, VARIANCE] == 0:
        offsets[segment, bucket, VARIANCE] = priors.offset_variance


@njit
def _noise(seed: int, row: int, factor: int) -> float:
    """Uniform with variance 1, from SplitMix64's finaliser."""
    z = np.uint64((seed << 38) ^ (row << 6) ^ factor) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (float(z >> np.uint64(40)) / 2**23 - 1) * math.sqrt(3)


@njit(error_model="numpy")
def _slopes(
    loss: Loss, score: float, label: float, importance: float
) -> tuple[float, float, float]:
    """The gradient, the expected curvature and the longest step, all in the score."""
    if loss.link == Link.LOG:
        ratio = min(label * math.exp(-float(score)), MAX_VALUE_RATIO)
        # A step past the label would let one large order throw a new campaign far off.
        return importance * (1 - ratio), importance, math.log(ratio) if ratio > 1 else MAX_STEP
    odds, stretch = math.exp(min(max(float(score), -30.0), 30.0)), 1.0
    if loss.link == Link.HAZARD:
        hazard = min(odds, 10.0)
        odds = math.expm1(hazard)
        stretch = hazard * (1 + odds) / odds  # ∂ log(odds) / ∂ score
    if loss.fake_negatives:
        p = odds / (1 + odds)
        importance *= (1 + p) * (1.0 if label else 1 - p)
    sampled = odds / (odds + loss.keep_negatives)
    slope = importance * stretch
    return slope * (sampled - label), slope * stretch * sampled * (1 - sampled), MAX_STEP
