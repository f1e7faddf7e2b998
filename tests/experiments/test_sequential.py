"""The intervals' error rates. benchmarks/experiments.py runs the same trials at full size."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.experiments import ORDERS, error_rates
from bidloop.experiments.sequential import Cells, Moments, split_warning

LOG_NORMAL, PARETO = ORDERS


def cells_of(covariate=None, measures=("y", "x"), **values):
    return Cells({name: Moments.of(own) for name, own in values.items()}, measures, covariate)


@pytest.mark.slow
@pytest.mark.parametrize(("orders", "shares"), [(PARETO, (0.5, 0.5)), (LOG_NORMAL, (0.05, 0.95))])
def test_a_hundred_looks_at_nothing_fool_a_t_test_and_not_the_report(orders, shares):
    called, missed, plainly = error_rates(80, orders, shares, users=10_000)
    assert called <= missed <= 0.05
    assert plainly > 0.15


@pytest.mark.slow
def test_a_planted_effect_is_found_and_covered_at_every_look():
    called, missed, _ = error_rates(60, LOG_NORMAL, (0.5, 0.5), lift=1.5, covariate=True)
    assert called > 0.9
    assert missed <= 0.1  # of so few


def test_on_an_even_split_the_standard_error_is_welchs():
    a, b = np.random.default_rng(0).exponential([[[1]], [[2]]], (2, 500, 2))
    cells = cells_of(a=a, b=b)
    found = cells.estimate(cells.lift("b", "a", "y"), "y")
    assert found.value / found.error == pytest.approx(
        stats.ttest_ind(b[:, 0], a[:, 0], equal_var=False).statistic
    )


def test_a_small_cell_that_has_met_no_buyer_yet_is_not_called_worse():
    large = np.zeros((20_000, 2))
    large[:200, 0] = 50
    cells = cells_of(large=large, small=np.zeros((100, 2)))
    assert cells.estimate(cells.lift("small", "large", "y"), "y").verdict(0.05) == "undecided"


def test_earlier_behaviour_narrows_the_interval_by_what_it_explains():
    random = np.random.default_rng(1)
    x = random.normal(size=(2, 20_000))
    a, b = np.stack([0.8 * x + 0.6 * random.normal(size=x.shape) + [[0], [0.1]], x], axis=2)
    plain, adjusted = cells_of(a=a, b=b), cells_of("x", a=a, b=b)
    wide, narrow = (c.estimate(c.lift("b", "a", "y"), "y") for c in (plain, adjusted))
    assert narrow.error / wide.error == pytest.approx(0.6, abs=0.01)
    assert adjusted.variance_removed("y") == pytest.approx(0.64, abs=0.01)
    assert narrow.value == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("counted", [True, False])
def test_a_difference_of_ratios_varies_as_its_standard_error_says(counted):
    """Two cells share one holdout. Uncounted, only users who earned or cost something are seen."""
    random, found = np.random.default_rng(2), []
    for _ in range(400):
        cell = random.choice(3, 3000, p=[0.2, 0.4, 0.4])
        shown = random.poisson(np.array([0, 2, 1])[cell])
        values = np.column_stack([random.poisson(0.5 + 0.1 * shown), shown]).astype(float)
        moments = {
            name: Moments.of(own) if counted else Moments.among(own[own.any(axis=1)], 3000 * share)
            for at, (name, share) in enumerate({"0": 0.2, "a": 0.4, "b": 0.4}.items())
            for own in [values[cell == at]]
        }
        cells = Cells(moments, ("y", "shown"))
        a, b = (cells.lift(name, "0", "y") / cells.mean(name, "shown") for name in "ab")
        found.append(cells.estimate(a - b, "y")[:2])
    values, errors = np.transpose(found)
    assert abs(values.mean()) < 3 * values.std() / 20
    assert 0.95 < errors.mean() / values.std() < 1.25


def test_a_wrong_split_is_noticed_and_a_right_one_is_not_however_often_one_looks():
    shares, random = {"a": 0.1, "b": 0.9}, np.random.default_rng(3)
    counts = random.multinomial(1000, [0.1, 0.9], (100, 100)).cumsum(axis=1).reshape(-1, 2)
    assert not any(split_warning({"a": a, "b": b}, shares) for a, b in counts.tolist())
    assert '"a" has 9.30% instead of 10.00%' in split_warning({"a": 9300, "b": 90_700}, shares)
