import numpy as np
import pytest

from online_models.distillation.calibration import Calibrator, calibrated
from online_models.teacher import Link

GRID = np.linspace(-20, 10, 601)


def observe(calibrator, link, truth, count, seed=0, keep=1.0):
    rng = np.random.default_rng(seed)
    scores = rng.normal(-3, 1, count)
    labels = (rng.random(count) < link.predict(truth(scores))).astype(float)
    kept = (labels > 0) | (rng.random(count) < keep)
    weights = np.where(labels > 0, 1, 1 / keep)
    calibrator.observe(scores[kept], link.predict(scores[kept]), labels[kept], weights[kept])
    return calibrator


@pytest.mark.parametrize("link", [Link.LOGISTIC, Link.HAZARD])
@pytest.mark.parametrize("keep", [1, 0.1])
@pytest.mark.parametrize("truth", [lambda s: s + 0.3, lambda s: -3 + 0.75 * (s + 3)])
def test_a_lasting_gap_is_mostly_closed(link, keep, truth):
    shifts = observe(Calibrator(), link, truth, 200_000, keep=keep).shifts(link)
    scores = np.random.default_rng(1).normal(-2.5, 1, 1000)
    left = np.abs(calibrated(scores, shifts) - truth(scores)).mean()
    assert left < 0.4 * np.abs(scores - truth(scores)).mean()


@pytest.mark.parametrize("count", [30, 1000, 30_000])
def test_a_sound_model_is_left_alone_however_thin_the_labels(count):
    link = Link.LOGISTIC
    shifts = [observe(Calibrator(), link, lambda s: s, count, s).shifts(link) for s in range(40)]
    assert np.mean([not own.any() for own in shifts]) >= 0.9
    assert np.abs(shifts).mean() < 0.003


def test_a_gap_that_the_online_model_has_closed_is_not_corrected_again():
    link = Link.LOGISTIC
    calibrator = observe(Calibrator(), link, lambda s: s + 0.4, 100_000)
    assert calibrated(-3, calibrator.shifts(link)) > -2.7
    observe(calibrator, link, lambda s: s, 25_000, seed=1)
    assert calibrated(-3, calibrator.shifts(link)) == pytest.approx(-3, abs=0.06)


def test_the_order_of_scores_is_kept_even_where_labels_reverse_it():
    calibrator = observe(Calibrator(), Link.LOGISTIC, lambda s: -6 - s, 200_000)
    shifts = calibrator.shifts(Link.LOGISTIC)
    assert np.abs(shifts).max() > 0.5
    assert (np.diff(calibrated(GRID, shifts)) > 0).all()


def test_without_labels_nothing_shifts():
    assert not Calibrator().shifts(Link.HAZARD).any()
