"""The kernel beside its plain numpy twin, and what the update is meant to do."""

import pickle

import numpy as np
import pytest
from river import checks, datasets, evaluate, metrics, preprocessing
from sklearn.utils import murmurhash3_32

from online_models import GammaRegressor, KalmanFM, KalmanLR
from online_models.kalman import MAX_STEP, Loss, steps_of
from online_models.teacher import Link
from streams.hashing import murmur3


def slopes(loss, score, label):
    """g, h and the longest step, from the likelihood itself by finite differences."""
    if loss.poisson:
        mean = np.exp(score)
        return mean - label, mean, MAX_STEP
    if loss.link == Link.LOG:
        ratio = min(label / np.exp(score), loss.largest_ratio)
        return 1 - ratio, 1.0, np.log(ratio) if ratio > 1 else MAX_STEP

    def sampled(score):
        p = Link(loss.link).predict(score)
        return p / (p + loss.keep_negatives * (1 - p))

    q, slope = sampled(score), (sampled(score + 1e-5) - sampled(score - 1e-5)) / 2e-5
    return slope * (q - label) / (q * (1 - q)), slope**2 / (q * (1 - q)), MAX_STEP


def twin(weights, priors, loss, rows, values, steps):
    table, shared, offsets, notes, cohorts = (array.astype(np.float64) for array in weights)
    k, scores = (table.shape[1] - 2) // 2, []
    for i, label, importance, bucket, segment, shift, cohort in zip(*steps, strict=True):
        x, mine, late = values[i], table[rows[i]], notes[rows[i]]
        fx = mine[:, 2 : 2 + k] * x[:, None]
        pairs = sum(fx[a] @ fx[b] for a in range(len(x)) for b in range(a))
        by_bucket = np.append(0, shared[1:, 0]) + offsets[segment, :, 0]
        by_bucket += cohorts[cohort, 0]
        shown = np.append(0, shared[1:, 2])
        shown[bucket] = shown[bucket] if np.isnan(label) else 0
        scores.append(shared[0, 0] + mine[:, 0] @ x + pairs + by_bucket + shown + shift)
        places = np.linspace(0, 3, len(shared))
        tilted = np.exp(scores[-1] + places * late[:, 0].sum() * loss.lateness)
        scores[-1] = np.log(tilted / tilted.sum() * np.exp(scores[-1]).sum())
        tilts = places - places @ tilted / tilted.sum()
        if np.isnan(label):
            continue
        g, h, limit = slopes(loss, scores[-1][bucket], label)
        c = min(4 * (1 - g), 1) if loss.link == Link.LOG else (h + g * g) / 2
        c = h if loss.poisson else c
        if loss.fake_negatives:
            p = Link.LOGISTIC.predict(scores[-1][bucket])
            importance = (1 + p) * (1 if label else 1 - p)
        g, h, c = importance * g, importance * h, importance * c
        cohorts[cohort, 1:] += h - g, h
        unsure = offsets[segment, bucket, 1]
        extras = [shared[0], offsets[segment, bucket], *([shared[bucket]] if bucket else [])]
        groups = [
            (mine[:, 0], mine[:, 1], x, priors.drift),
            *[(late[:, 0], late[:, 1], tilts[bucket], priors.factor_drift)] * loss.lateness,
            (
                mine[:, 2 : 2 + k],
                mine[:, 2 + k :],
                (fx.sum(0) - fx) * x[:, None],
                priors.factor_drift,
            ),
            *(
                (
                    pair[:1],
                    pair[1:2],
                    1.0,
                    (priors.shared_drift if len(pair) == 3 else priors.offset_drift),
                )
                for pair in extras
            ),
        ]
        spread = sum((v * slope**2).sum() for _, v, slope, _ in groups)
        move = g / (1 + h * spread)
        if loss.poisson:  # the mean of a Gamma prior's posterior
            move = -np.log((1 + spread * importance * label) / (1 + spread * h)) / spread
        move = np.clip(move, -limit / spread, limit / spread)
        for w, v, slope, drift in groups:
            w -= v * slope * move
            v += h * drift - c * (v * slope) ** 2 / (1 + c * spread)
        table[rows[i]], notes[rows[i]] = mine, late
        if loss.link == Link.HAZARD:
            offsets[segment, bucket, 0] += (offsets[segment, bucket, 1] - unsure) / 2
        if bucket:
            shared[bucket, 2] = 0
    return np.array(scores), (table, shared, offsets, notes, cohorts)


@pytest.mark.parametrize(
    ("factors", "loss", "scaled"),
    [
        (0, Loss(int(Link.LOGISTIC), 1.0, False), False),
        (8, Loss(int(Link.LOGISTIC), 0.1, False), False),
        (8, Loss(int(Link.LOGISTIC), 1.0, True), False),
        (8, Loss(int(Link.HAZARD), 1.0, False), False),
        (8, Loss(int(Link.HAZARD), 1.0, False, lateness=True), False),
        (8, Loss(int(Link.HAZARD), 0.3, False), True),
        (0, Loss(int(Link.LOG), 1.0, False), False),
        (0, Loss(int(Link.LOG), 1.0, False, poisson=True), False),
    ],
)
def test_the_kernel_agrees_with_plain_numpy(factors, loss, scaled):
    rng, count = np.random.default_rng(factors), 400
    model = KalmanFM(factors=factors, drift=1e-4)
    model.lay_out(buckets=3, segments=4, cohorts=np.zeros((2, 3)))
    model.reserve(26)
    for array in model.weights:
        array[:] = rng.uniform(0.01, 0.1, array.shape)
    model.weights.table[0] = 0
    rows = (1 + rng.integers(0, 5, (count, 5)) + 5 * np.arange(5)).astype(np.int32)
    values = rng.normal(0, 0.7, rows.shape).astype(np.float32) if scaled else None
    labels = rng.lognormal(0, 1.5, count) if loss.link == Link.LOG else rng.random(count) < 0.2
    labels = np.where(rng.random(count) < 0.3, np.nan, labels)
    importance = None if loss.fake_negatives else rng.uniform(0.5, 2, count)
    places = rng.integers(0, 3, count), rng.integers(1, 4, count), rng.normal(0, 0.2, count)
    steps, priors = (
        steps_of(rng.permutation(count), labels, importance, *places, rng.integers(0, 2, count)),
        model.priors(5, 5),
    )

    ones = np.ones(rows.shape)
    scores, weights = twin(model.weights, priors, loss, rows, values if scaled else ones, steps)
    np.testing.assert_allclose(
        model.test_then_train(rows, steps, priors, loss, values=values), scores, atol=5e-3
    )
    for actual, expected in zip(model.weights, weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-3, rtol=1e-3)


def learn(model, rows, labels):
    steps, loss = steps_of(np.arange(len(rows)), labels), Loss(int(Link.LOGISTIC), 1.0, False)
    width = rows.shape[1]
    model.reserve(model.size + 1)
    return Link.LOGISTIC.predict(
        model.test_then_train(rows, steps, model.priors(width, width), loss)[:, 0]
    )


def traffic(rng, count):
    return (1 + rng.integers(0, 10, (count, 4)) + 10 * np.arange(4)).astype(np.int32)


@pytest.mark.parametrize("base_rate", [0.001, 0.02, 0.25])
def test_one_setting_suits_every_base_rate(base_rate):
    rng = np.random.default_rng(1)
    rows, effects = traffic(rng, int(2000 / base_rate)), rng.normal(0, 0.5, 41)
    truth = Link.LOGISTIC.predict(np.log(base_rate / (1 - base_rate)) + effects[rows].sum(axis=1))
    labels = rng.random(len(rows)) < truth
    predicted = learn(KalmanLR(40), rows, labels)
    half = slice(len(rows) // 2, None)
    assert np.std(np.log(predicted[half] / truth[half])) < 0.2
    assert predicted[half].sum() / labels[half].sum() == pytest.approx(1, abs=0.03)


def test_a_click_rate_of_one_in_100_000_follows_a_fall():
    rng, model = np.random.default_rng(4), KalmanLR(40)
    rows = traffic(rng, 2_000_000)
    # As after years: the bias is sure of 2 in 100,000, and the weights are large and settled.
    model.weights.shared[0, :2] = np.log(2e-5) - 8, 1e-12
    model.weights.table[1:] = 2, 3e-4
    for _ in range(20):
        predicted = learn(model, rows, np.arange(len(rows)) % 200_000 == 0)
    assert predicted[-1000:].mean() < 1.9e-5  # positives alone would raise it


def test_the_variances_settle_so_that_an_old_model_follows_drift_as_a_younger_one_does():
    rng, model = np.random.default_rng(2), KalmanLR(40)
    rows = traffic(rng, 1_000_000)

    def variance_after_more_rows():
        for _ in range(2):
            learn(model, rows, rng.random(len(rows)) < 0.2)
        return model.weights.table[1:, 1].mean()

    settled = variance_after_more_rows()
    assert variance_after_more_rows() == pytest.approx(settled, rel=0.02)
    doubled = rows[:, 0] == 1
    predicted = learn(model, rows, rng.random(len(rows)) < np.where(doubled, 0.4, 0.2))
    assert predicted[doubled][-1000:].mean() == pytest.approx(0.4, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("model", [KalmanLR(4096), KalmanFM(4096), GammaRegressor(4096)], ids=str)
def test_rivers_own_checks(model):
    checks.check_estimator(model)
    assert pickle.loads(pickle.dumps(model)).size == 4096


def test_it_works_in_a_river_pipeline():
    pipeline = preprocessing.StandardScaler() | KalmanFM()
    assert (
        evaluate.progressive_val_score(datasets.Phishing(), pipeline, metrics.Accuracy()).get()
        > 0.87
    )


def test_a_value_does_not_depend_on_its_currency_unit():
    orders = np.random.default_rng(3).lognormal(0, 1, 300)
    euros, cents = GammaRegressor(64), GammaRegressor(64)
    for order in orders:
        euros.learn_one({"shop": "a"}, order)
        cents.learn_one({"shop": "a"}, 100 * order)
    assert cents.predict_one({"shop": "a"}) == pytest.approx(
        100 * euros.predict_one({"shop": "a"}), 1e-4
    )


def test_the_hash_is_scikit_learns():
    texts = ["", "a", "ab", "abc", "abcd", "abcde", "naïve", "漢字🙂", "x" * 1001]
    assert murmur3(texts).tolist() == [murmurhash3_32(text, positive=True) for text in texts]
