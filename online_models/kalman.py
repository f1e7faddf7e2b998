"""The one kernel that scores and learns: a diagonal Kalman step for LR and FM.

The score is  bias + Σ w·x + ½ Σ_k ((Σ f·x)² − Σ f²·x²) + the cohort's level. A delay bucket
adds b_bucket + b_bucket,campaign, and Σ lateness then shares the hazard out among the buckets anew.

Every weight has a variance v. With the loss's gradient g and curvature h in the score, each
weight's ∂score/∂w = x, and a drift q:

    w −= v·g·x / (1 + h·Σ v·x²)
    v += h·q − c·v²·x² / (1 + c·Σ v·x²),  where c = (h + g²) / 2

The drift keeps v from reaching zero, so the model never freezes as AdaGrad does. On average c is
h. But where predictions start far too high, h alone would claim more certainty than the labels
give, and they would come down slowly. Orders have heavy tails, so for them c is h, and less for
one that is far below its prediction. Under Poisson loss the score moves by the log of 1 plus that
step, which keeps the mean prediction unbiased.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bidloop_contract.arrays import Array, Float32s, Float64s, Int32s, Int64s
from online_models.lanes import add_moments, item, load, store, total, zeros
from online_models.teacher import Link
from streams.kernels import compiled, prefetch

WEIGHT, VARIANCE, FACTORS = range(3)
"""A row holds a weight, its variance, k factors and their k variances. All zero until learned."""
SHOWN = 2
"""A later bucket has one more, which is added to its predictions: −∞ until it has a weight."""
OWED = 2
"""In that place the first bucket has the gradient of the negatives that were passed over."""
LATENESS, LATENESS_VARIANCE, SWEPT, RECENT = range(4)
"""A row's notes: how far it tilts the hazard to later buckets, and for `field_drift`, its weight at
the last sweep and its recent moves."""
LEVEL, CAME, EXPECTED = range(3)
"""A cohort's level, and for `level` its Σ (h − g) and Σ h, which count positives."""
LATE_POSITIVE = 2.0
"""The label of a positive that was learned as a negative before. It also takes that back."""
MAX_STEP = 4.0
"""The furthest that one example moves its own score."""

_FAST = {"reassoc", "contract", "nsz", "arcp"}  # all but those that deny NaN and infinity
_LOOK_AHEAD = 2
_CACHE_BYTES = 1 << 20
"""A larger table is prefetched."""
_LEAST_SLOPE = 1e-3
"""A smaller gradient would be lost to rounding in a float32 weight. Such negatives are passed
over until they add up to this, and the last one stands for them all."""
_SURE_HAZARD = 10.0
"""Beyond it a positive teaches nothing, or a goal that all reach would raise its score for ever."""
_SPAN = 3.0
"""What a lateness of 1 adds to the last bucket's score, against the first one's."""
_FACTOR_SCALE = 0.3
"""How far from zero factors start, in standard deviations of their prior."""
_SMALL_SLOPE, _ONE_IN = 0.04, 8
"""Of the examples with a smaller gradient, only one in so many adds to the evidence."""
_ODD = np.uint64(0x9E3779B97F4A7C15)
_f32 = np.float32
_index = np.uint32  # an index with no sign needs no test for counting from the end


class Weights(NamedTuple):
    table: Array
    """[R, 2 + 2k] float32. Row 0 stays zero."""
    shared: Float64s
    """[K, 3] float64: the bias, then each later bucket's offset from the first bucket."""
    offsets: Float64s
    """[S, K, 2] float64: each campaign's own offsets. Segment 0, no campaign, stays zero."""
    notes: Array
    """[R, 4] float32."""
    cohorts: Float64s
    """[T, 3] float64."""


class Priors(NamedTuple):
    variance: Float32s
    """[W, 3] float32: by column, where the variance of a weight, a factor and a lateness starts."""
    evidence: Float64s
    """[W, 3, 2] float64, for `online_models.field_priors`. The kernel adds to it."""
    drift: Float32s
    """[W] float32."""
    factor_drift: float
    bucket_variance: float
    offset_variance: float
    shared_drift: float
    offset_drift: float
    seed: int
    total_variance: float = math.inf
    """A weight starts with no more than this, over the number of its event's features."""


class Steps(NamedTuple):
    """What to do, in order: score where the label is NaN, and otherwise score and learn."""

    picks: Int64s
    """Which event's rows each step uses."""
    labels: Float32s
    importance: Float32s
    buckets: Int32s
    segments: Int32s
    shifts: Float32s
    """What is added to the score, and not learned here."""
    cohorts: Int32s


def steps_of(
    picks: Array,
    labels: Array,
    importance: Array | None = None,
    buckets: Array | None = None,
    segments: Array | None = None,
    shifts: Array | None = None,
    cohorts: Array | None = None,
) -> Steps:
    """Steps in the types that the kernel is compiled for."""
    count = len(picks)
    return Steps(
        np.ascontiguousarray(picks, np.int64),
        np.array(labels, np.float32),
        np.ones(count, np.float32) if importance is None else importance.astype(np.float32),
        np.zeros(count, np.int32) if buckets is None else buckets.astype(np.int32),
        np.zeros(count, np.int32) if segments is None else segments.astype(np.int32),
        np.zeros(count, np.float32) if shifts is None else shifts.astype(np.float32),
        np.zeros(count, np.int32) if cohorts is None else cohorts.astype(np.int32),
    )


class Loss(NamedTuple):
    link: int
    keep_negatives: float
    """The share of negatives that reach the kernel."""
    fake_negatives: bool
    """Weigh positives by 1 + p and negatives by (1 − p)(1 + p): Ktena et al., 2019."""
    largest_ratio: float = 30.0
    """An amount counts as at most this many times what was predicted."""
    poisson: bool = False
    """For amounts that are mostly 0. It balances their sum, where Gamma loss balances ratios."""
    lateness: bool = False
    """Whether any value can move conversions to earlier or later buckets."""


@compiled(cache=True, fastmath=_FAST)
def run(
    weights: Weights,
    priors: Priors,
    loss: Loss,
    lanes: tuple[int, ...],
    rows: Array,
    values: Array | None,
    keys: Array | None,
    steps: Steps,
    scores: Array,
) -> None:
    """Fill `scores` [m, K] with those before each step.

    `lanes` has one item per factor. `values` are the x, or None where all are 1. `keys` seed each
    row's factors, and are None where a row's number is its feature's hash.
    """
    table, shared, offsets, notes, cohorts = weights
    width, variances = rows.shape[1], FACTORS + len(lanes)
    evidence, drift, far = priors.evidence, priors.drift, 4 * table.size > _CACHE_BYTES
    for step in range(len(steps.picks)):
        i, label = _index(steps.picks[step]), steps.labels[step]
        bucket, segment = _index(steps.buckets[step]), _index(steps.segments[step])
        cohort = cohorts[_index(steps.cohorts[step])]
        later = min(step + _LOOK_AHEAD, len(steps.picks) - 1)
        upcoming = _index(steps.picks[later])
        last = variances - 1 + (0 if np.isnan(steps.labels[later]) else len(lanes))
        if far:
            for j in range(width):
                first = rows[upcoming, j] * table.shape[1]
                prefetch(table, first)
                if len(lanes):
                    prefetch(table, first + last)
        learning = not np.isnan(label)
        if learning:
            least = _f32(1)
            for j in range(width):
                variance = item(table, _index(rows[i, j]), VARIANCE)
                least = least if least < variance else variance
            if least == 0:
                _start_rows(table, notes, priors, rows[i], keys)
            _start_bucket(shared, offsets, priors, bucket, segment)
            if loss.link == Link.LOG and np.isnan(shared[0, WEIGHT]) and label > 0:
                shared[0, WEIGHT] = math.log(label)  # the first order sets the currency's scale

        linear, sums, squares = _f32(0), zeros(lanes), zeros(lanes)
        for j in range(width):
            row, x = _index(rows[i, j]), _f32(1) if values is None else values[i, j]
            linear += item(table, row, WEIGHT) * x
            factors = load(table, row, FACTORS, lanes) * x
            sums, squares = sums + factors, squares + factors * factors
        base = shared[0, WEIGHT] + linear + total(sums * sums - squares) / 2 + cohort[LEVEL]
        if steps.shifts[step]:
            base += steps.shifts[step]
        scores[step, 0] = base + offsets[segment, 0, WEIGHT]
        for b in range(1, len(shared)):
            shown = 0.0 if learning and b == bucket else shared[b, SHOWN]
            scores[step, b] = base + shared[b, WEIGHT] + offsets[segment, b, WEIGHT] + shown
        tilt = 0.0
        if loss.lateness:
            lateness = _f32(0)
            for j in range(width):
                lateness += item(notes, _index(rows[i, j]), LATENESS)
            tilt = _tilt(scores[step], lateness, bucket)
        if not learning or np.isnan(base):
            continue

        g, h, c, limit = _slopes(loss, scores[step, bucket], label, steps.importance[step])
        if 0 < g < _LEAST_SLOPE and label == 0 and values is None:
            shared[0, OWED] += g
            if shared[0, OWED] < _LEAST_SLOPE:
                continue
            shared[0, OWED] -= _LEAST_SLOPE
            g, h, c = _LEAST_SLOPE, h * _LEAST_SLOPE / g, c * _LEAST_SLOPE / g
        cohort[CAME] += h - g
        cohort[EXPECTED] += h
        # A score's last bits are as good as a coin, and the same in any batch.
        share = 1 if abs(g) > _SMALL_SLOPE else _ONE_IN
        if values is None and _f32(base).view(np.int32) & (share - 1) == 0:
            slope, curvature = share * g, share * h
            for j in range(width):
                # Each lever is ∂score / ∂log(prior), times the prior.
                row = _index(rows[i, j])
                lever = item(table, row, WEIGHT) * table[row, VARIANCE]
                add_moments(evidence, 6 * j, lever, slope, curvature)
                if len(lanes):
                    factors = load(table, row, FACTORS, lanes)
                    lever = total(load(table, row, variances, lanes) * (sums - factors) * factors)
                    add_moments(evidence, 6 * j + 2, lever, slope, curvature)

        linear, squares = _f32(0), zeros(lanes)
        for j in range(width):
            row, x = _index(rows[i, j]), _f32(1) if values is None else values[i, j]
            linear += item(table, row, VARIANCE) * x * x
            slopes = (sums - load(table, row, FACTORS, lanes) * x) * x
            squares = squares + load(table, row, variances, lanes) * slopes * slopes
        spread = linear + total(squares) + shared[0, VARIANCE] + offsets[segment, bucket, VARIANCE]
        spread += shared[bucket, VARIANCE] if bucket else 0.0
        if loss.lateness:
            for j in range(width):
                pull = notes[rows[i, j], LATENESS_VARIANCE] * tilt
                add_moments(evidence, 6 * j + 4, notes[rows[i, j], LATENESS] * pull, g, h)
                spread += pull * tilt
        wanted = g / (1 + h * spread)
        if loss.poisson:
            wanted = -math.log1p(-wanted * spread) / spread
        move = _f32(min(max(wanted, -limit / spread), limit / spread))
        shrink, factor_gain = _f32(c / (1 + c * spread)), _f32(h * priors.factor_drift)

        for j in range(width):
            row, x = _index(rows[i, j]), _f32(1) if values is None else values[i, j]
            weight, variance = table[row, WEIGHT], table[row, VARIANCE]
            factors, unsure = load(table, row, FACTORS, lanes), load(table, row, variances, lanes)
            pull, gain = variance * x, _f32(h) * drift[j] * x * x
            table[row, WEIGHT] = weight - pull * move
            table[row, VARIANCE] = variance + gain - shrink * pull * pull
            pulls = unsure * (sums - factors * x) * x
            store(table, row, FACTORS, factors - pulls * move)
            store(table, row, variances, unsure + factor_gain - pulls * pulls * shrink)
        table[0, WEIGHT] = table[0, VARIANCE] = 0  # cheaper than a test for it in each turn
        store(table, 0, FACTORS, zeros(lanes))
        store(table, 0, variances, zeros(lanes))
        if loss.lateness:
            for j in range(width):
                if rows[i, j]:
                    _update(notes[rows[i, j]], move, shrink, h * priors.factor_drift, tilt)
        _update(shared[0], move, shrink, h * priors.shared_drift)
        if bucket:
            _update(shared[bucket], move, shrink, h * priors.shared_drift)
            shared[bucket, SHOWN] = 0.0
        own = offsets[segment, bucket]
        if own[VARIANCE] > 0:
            before = own[VARIANCE]
            _update(own, move, shrink, h * priors.offset_drift)
            if loss.link == Link.HAZARD:
                # It is the log of the mean, or a campaign would look worse the less is known of it.
                own[WEIGHT] += (own[VARIANCE] - before) / 2


@compiled(cache=True, fastmath=_FAST)
def start_rows(weights: Weights, priors: Priors, rows: Array, keys: Array, steps: Steps) -> None:
    """Those that these steps would start."""
    for step, i in enumerate(steps.picks):
        if not np.isnan(steps.labels[step]):
            _start_rows(weights.table, weights.notes, priors, rows[i], keys)


@compiled()
def _tilt(scores: Array, lateness: np.float32, bucket: Any) -> float:
    """Move hazard to later buckets, and keep its sum. Returns ∂ the bucket's score / ∂ lateness."""
    gap = _SPAN / (len(scores) - 1)
    growth, lift, before, after, moment = math.exp(lateness * gap), 1.0, 0.0, 0.0, 0.0
    for b in range(len(scores)):
        hazard = math.exp(scores[b] - scores[0])
        before, after, moment = before + hazard, after + hazard * lift, moment + hazard * lift * b
        lift *= growth
    excess = math.log(after / before)
    for b in range(len(scores)):
        scores[b] += lateness * gap * b - excess
    return float(gap * (bucket - moment / after))


@compiled()
def _update(pair: Array, move: np.float32, shrink: np.float32, gain: float, x: float = 1.0) -> None:
    pair[WEIGHT] -= pair[VARIANCE] * x * move
    pair[VARIANCE] += gain - shrink * (pair[VARIANCE] * x) ** 2


@compiled()
def _start_rows(
    table: Array, notes: Array, priors: Priors, rows: Array, keys: Array | None
) -> None:
    """Give what is learned for the first time its variances, and factors that break symmetry."""
    k, features = (table.shape[1] - FACTORS) // 2, 0
    for row in rows:
        features += row > 0
    for j in range(len(rows)):
        row = _index(rows[j])
        if table[row, VARIANCE] == 0 and row:
            table[row, VARIANCE] = min(priors.variance[j, 0], priors.total_variance / features)
            notes[row, LATENESS_VARIANCE] = priors.variance[j, 2]
            key = np.uint64(row) if keys is None else keys[row]
            scale = _FACTOR_SCALE * math.sqrt(priors.variance[j, 1])
            for f in range(k):
                table[row, FACTORS + f] = scale * _noise(priors.seed, key, f)
                table[row, FACTORS + k + f] = priors.variance[j, 1]


@compiled(forceinline=True)
def _start_bucket(shared: Array, offsets: Array, priors: Priors, bucket: Any, segment: Any) -> None:
    if shared[bucket, VARIANCE] == 0:
        shared[bucket, VARIANCE] = priors.bucket_variance
        shared[bucket, WEIGHT] = shared[bucket - 1, WEIGHT] if bucket > 1 else 0.0
    if segment and offsets[segment, bucket, VARIANCE] == 0:
        offsets[segment, bucket, VARIANCE] = priors.offset_variance


@compiled()
def _noise(seed: int, key: np.uint64, factor: int) -> float:
    """Uniform with variance 1, from SplitMix64's finaliser."""
    z = (key * _ODD + np.uint64(seed << 6 | factor)) * _ODD
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (float(z >> np.uint64(40)) / 2**23 - 1) * math.sqrt(3)


@compiled()
def _slopes(loss: Loss, score: float, label: float, importance: float) -> tuple[float, ...]:
    """g, h, c and the longest step."""
    if loss.poisson:
        mean = math.exp(min(float(score), 80.0))
        return importance * (mean - label), importance * mean, importance * mean, MAX_STEP
    if loss.link == Link.LOG:
        ratio = min(label * math.exp(-float(score)), loss.largest_ratio)
        # A step past the label would let one large order throw a new campaign far off.
        limit = math.log(ratio) if ratio > 1 else MAX_STEP
        return importance * (1 - ratio), 1.0 * importance, importance * min(4 * ratio, 1.0), limit
    odds, stretch = math.exp(min(max(float(score), -30.0), 30.0)), 1.0
    if label == LATE_POSITIVE:
        importance, label = importance * min(1 + odds, 10.0), 1.0
    if loss.link == Link.HAZARD:
        importance *= odds < _SURE_HAZARD or label == 0
        hazard = min(odds, _SURE_HAZARD)
        odds = math.expm1(hazard)
        stretch = hazard * (1 + odds) / odds  # ∂ log(odds) / ∂ score
    if loss.fake_negatives:
        p = odds / (1 + odds)
        importance *= (1 + p) * (1.0 if label else 1 - p)
    sampled = odds / (odds + loss.keep_negatives)
    g, h = stretch * (sampled - label), stretch * stretch * sampled * (1 - sampled)
    return importance * g, importance * h, importance * (h + g * g) / 2, MAX_STEP
