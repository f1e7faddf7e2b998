import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as reference

from online_models import metrics

rows_with_ties = st.lists(
    st.tuples(st.booleans(), st.sampled_from([0.001, 0.01, 0.2, 0.5, 0.50001, 0.9])), min_size=2
).filter(lambda rows: len({label for label, _ in rows}) == 2)


def rare_positives(count=50_000, seed=0):
    rng = np.random.default_rng(seed)
    predictions = (1 / (1 + np.exp(-rng.normal(-6, 1.5, count)))).astype(np.float32)
    return rng.random(count) < predictions, predictions


@pytest.mark.slow
@given(rows_with_ties)
def test_measures_agree_with_scikit_learn(rows):
    labels, scores = map(np.array, zip(*rows, strict=True))
    assert metrics.auc(labels, scores) == pytest.approx(reference.roc_auc_score(labels, scores))
    assert metrics.pr_auc(labels, scores) == pytest.approx(
        reference.average_precision_score(labels, scores)
    )
    assert metrics.log_loss(labels, scores) == pytest.approx(reference.log_loss(labels, scores))


@pytest.mark.parametrize("batch", [17, 1000, 50_000])
def test_ranks_are_exact_at_a_low_base_rate_in_any_batches(batch):
    labels, scores = rare_positives()
    counts, negatives = metrics.RankCounts(scores[labels]), scores[~labels]
    for start in range(0, len(negatives), batch):
        counts.add_negatives(negatives[start : start + batch])
    assert counts.auc() == pytest.approx(reference.roc_auc_score(labels, scores), abs=1e-12)
    assert counts.pr_auc() == pytest.approx(
        reference.average_precision_score(labels, scores), abs=1e-12
    )


def test_a_rank_needs_both_kinds_of_label():
    assert metrics.auc([0, 0], [0.1, 0.2]) is None
    assert metrics.auc([1, 1], [0.1, 0.2]) is None
    assert metrics.pr_auc([0, 0], [0.1, 0.2]) is None


def test_a_certain_mistake_costs_a_finite_amount():
    assert metrics.log_losses([1, 0, 1], [0, 1, 1]) == pytest.approx([34.54, 34.54, 0], abs=0.01)


@pytest.mark.parametrize("actual", [0, 1, 40, 1000])
def test_the_calibration_interval_is_wilsons(actual):
    wilson = stats.binomtest(actual, 1000).proportion_ci(method="wilson")
    interval = metrics.Calibration(1000, 30.0, actual).actual_interval()
    assert interval == pytest.approx((1000 * wilson.low, 1000 * wilson.high), rel=1e-3)


def test_a_running_mean_has_the_standard_error_of_all_its_batches():
    values, mean = np.random.default_rng(0).normal(0.01, 1, 1000), metrics.Mean()
    for batch in np.array_split(values, 7):
        mean.add(batch)
    assert (mean.value, mean.standard_error) == pytest.approx((values.mean(), stats.sem(values)))


def test_binned_deciles_are_close_to_sorted_ones():
    labels, scores = rare_positives()
    bins = metrics.ScoreBins(2)
    bins.add(scores, scores, labels)
    rows, (predicted, actual) = bins.quantiles(10)
    assert (rows.sum(), actual.sum()) == (len(scores), labels.sum())
    assert predicted / rows == pytest.approx(np.sort(scores).reshape(10, -1).mean(1), rel=0.01)


def test_equal_scores_are_never_split_between_quantiles():
    bins = metrics.ScoreBins(1)
    bins.add(np.full(100, 0.25), np.ones(100))
    assert bins.quantiles(10)[0].tolist() == [100]
