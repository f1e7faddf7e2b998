"""What River's users hand to the estimators."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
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


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("kind", [KalmanLR, KalmanFM, GammaRegressor])
def test_a_frame_teaches_what_its_rows_do_one_by_one(kind, library):
    rng = np.random.default_rng(0)
    choices = {"site": ["a", "b", "é", None], "os": list("xyz"), "floor": [0.5, 2.0, None]}
    rows = [{n: own[rng.integers(len(own))] for n, own in choices.items()} for _ in range(300)]
    labels, weights = (rng.random(300) < 0.3).tolist(), rng.uniform(0.5, 2, 300)
    one, many = kind(size=8), kind(size=8)  # so small that names share rows
    for row, label, weight in zip(rows, labels, weights, strict=True):
        one.learn_one(row, label, weight)
    many.learn_many(frame := library.DataFrame(rows), library.Series(labels), weights)
    np.testing.assert_allclose(many.weights.table, one.weights.table, atol=1e-5)
    assert list(many.predict_many(frame)) == pytest.approx([*map(one.predict_one, rows)], rel=1e-4)


def test_a_frame_with_one_bad_label_or_number_teaches_nothing():
    model = taught(KalmanFM(256))
    before, frame = model.weights.table.copy(), pd.DataFrame({"age": [1.0, 2.0]}, index=[7, 9])
    for X, y in ((frame, [1, 2]), (frame, [1]), (frame.replace(2.0, np.inf), [1, 0])):
        with pytest.raises(ValueError):
            model.learn_many(X, pd.Series(y))
    assert np.array_equal(model.weights.table, before)
    assert model.predict_proba_many(frame)[True].to_dict() == {
        at: model.predict_proba_one({"age": age})[True] for at, age in frame["age"].items()
    }
