import json

import numpy as np
import polars as pl
import pytest

from bidloop.experiments.qini import qini, top_shares, uplift_of
from bidloop_contract.models.uplift import MAX_WEIGHTS, Uplift
from online_models.uplift import UpliftLearner


def shoppers(n, seed=0):
    """Loyal users buy anyway, and ads get the credit. Only new ones are moved."""
    random = np.random.default_rng(seed)
    loyal, treated = random.random(n) < 0.3, random.random(n) < 0.8
    anyway, caused = random.poisson(0.6 * loyal), random.poisson(0.2 * ~loyal * treated)
    columns = {"kind": np.where(loyal, "loyal", "new").tolist(), "age": random.uniform(1, 90, n)}
    columns |= {"noise": random.integers(30, size=n).tolist()}
    return columns, treated, 10.0 * (anyway + caused), 10.0 * (anyway * treated + caused)


def learned(*data):
    learner = UpliftLearner(["kind", "noise"], ["age"])
    learner.learn_many(*data)
    return learner.model()


def test_it_tells_who_is_moved_from_who_buys_and_shrinks_what_says_nothing():
    model = learned(*shoppers(40_000))
    assert model.predict({"kind": "new"}) == pytest.approx((2, 2), abs=0.25)
    assert model.predict({"kind": "loyal"}) == pytest.approx((0, 6), abs=0.3)
    assert model.incrementality({"kind": "new", "age": "odd"}) == pytest.approx(0.93, abs=0.1)
    assert model.incrementality({"kind": "loyal", "noise": 3}) < 0.1
    assert 0.1 < model.incrementality({"kind": "unheard of"}) < 0.9
    assert np.std([effect for effect, _ in model.weights["noise"].values()]) < 0.35 / 2  # by chance


def test_one_at_a_time_gives_what_a_batch_does_and_json_keeps_it():
    columns, *labels = shoppers(300)
    rows = [{name: values[at] for name, values in columns.items()} for at in range(300)]
    learner = UpliftLearner(["kind", "noise"], ["age"])
    for row, *own in zip(rows, *labels, strict=True):
        learner.learn_one(row, *own)
    stored = Uplift.from_json(json.loads(json.dumps(learner.model().to_json())))
    assert stored == learner.model()
    expected = learned(columns, *labels).effects(columns)
    assert [stored.predict(row)[0] for row in rows] == pytest.approx(expected, abs=1e-6)


def test_a_field_with_endless_values_stays_bounded():
    columns, *labels = shoppers(5000)
    model = learned(columns | {"noise": list(range(5000))}, *labels)
    assert len(model.weights["noise"]) == MAX_WEIGHTS // 3
    assert model.predict({"kind": "new"})[0] == pytest.approx(2, abs=0.6)


@pytest.mark.parametrize("damage", [{"weights": {"a": {"b": [1]}}}, {"mean_credit": float("nan")}])
def test_a_damaged_model_is_refused(damage):
    with pytest.raises(ValueError, match=r"not finite|not enough"):
        Uplift.from_json(learned(*shoppers(100)).to_json() | damage)


def test_the_qini_curve_of_a_worked_example():
    """Half of the users gain 1 from the ad, and are ranked first."""
    treated, moved = np.array([1, 0, 1, 0], bool), np.array([1.0, 1, 0, 0])
    area, curve = qini(*top_shares(moved), treated, treated * moved)
    assert curve[[0, 5, 10, 20]].tolist() == pytest.approx([0, 0.25, 0.5, 0.5])
    assert area.value == pytest.approx(0.125)


@pytest.mark.slow
def test_where_the_effect_is_alike_for_all_no_ranking_is_claimed():
    scores = []
    for seed in range(12):
        columns, treated, *_ = shoppers(2000, seed)
        outcome = np.random.default_rng(99 + seed).poisson(1 + treated + columns["age"] / 30)
        found = uplift_of(pl.DataFrame(columns), ["kind", "noise"], ["age"], treated, outcome, 0.05)
        assert found["verdict"] == "undecided"
        scores.append(found["qini"]["value"])
    assert abs(np.mean(scores)) < 3 * np.std(scores) / 12**0.5
