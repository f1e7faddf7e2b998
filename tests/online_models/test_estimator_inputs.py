"""What River's users hand to the estimators."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from online_models import GammaRegressor, KalmanFM, KalmanLR


def taught(model, yes=True, no=False):
    for _ in range(30):
        model.learn_one({"site": "news", "age": 2.0, "new": True}, yes)
        model.learn_one({"site": "games", "age": 1.0, "new": False}, no)
    return model


@pytest.mark.parametrize(("yes", "no"), [(1, -1), (1.0, 0.0), (np.True_, np.False_)])
def test_each_spelling_of_the_labels_teaches_the_same(yes, no):
    found, expected = taught(KalmanLR(256), yes, no), taught(KalmanLR(256))
    assert np.array_equal(found.weights.table, expected.weights.table)


@pytest.mark.parametrize("label", ["False", 2, 0.5, None, np.nan, pd.NA])
def test_what_is_no_label_is_refused(label):
    with pytest.raises(ValueError, match="a label is"):
        KalmanLR(256).learn_one({"site": "news"}, label)


def test_the_scalars_of_numpy_and_pandas_count_as_pythons():
    predict = taught(KalmanFM(256)).predict_proba_one
    plain = predict({"site": "news", "age": 2.0, "new": True})
    assert predict({np.str_("site"): np.str_("news"), "age": Decimal(2), "new": np.True_}) == plain
    missing = {"age": pd.NA, "new": pd.NaT, "size": np.float32("nan")}
    assert predict({"site": "news"} | missing) == predict({"site": "news"}) != plain


@pytest.mark.parametrize("kind", [KalmanLR, KalmanFM, GammaRegressor])
@pytest.mark.parametrize("size", [1e9, 1e10, 1e12, 1e30, np.inf])
def test_a_huge_number_is_learned_or_refused_and_never_spoils_the_model(kind, size):
    model, draw = kind(256), np.random.default_rng(0)
    for step in range(200):
        before = model.weights.table.copy()
        try:
            model.learn_one({"a": size * draw.uniform(-1, 1), "b": size}, step % 2)
        except ValueError as error:
            assert "StandardScaler" in str(error)
            assert np.array_equal(model.weights.table, before)
        model.learn_one({"a": 1, "b": 1}, 1)
    assert np.isfinite(model.weights.table).all() and np.isfinite(model.bias)


@pytest.mark.parametrize("weight", [-1, np.nan, 1e30])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(ValueError, match="w is a weight"):
        KalmanLR(256).learn_one({"site": "news"}, True, weight)
