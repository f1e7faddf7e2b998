"""A feature can come or go without moving any other."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from agents.joiner.encoding import encode
from agents.joiner.stage import Joiner
from agents.learner.stage import Learner
from agents.plan import Plan
from agents.settings.features import FeatureSettings
from bidloop_contract.durations import DAY, SECOND
from bidloop_contract.events.kinds import FeatureNames, Kind
from bidloop_contract.store import Store
from online_models import KalmanLR
from online_models.settings import ModelSettings
from streams.examples import RowType
from streams.hashing import murmur3
from tests.support.stages import drive
from tests.support.timeline import ORIGIN, set_watermark

BEFORE = FeatureNames(("os", "site"), ("floor",), ("tags",))
AFTER = FeatureNames(("city", "site"), ("age", "floor"), ("tags",))


def plan_of(names, **model):
    features = FeatureSettings(exact=["site"], calendar=False)
    return Plan.of(tuple(Kind), names, features=features, model=ModelSettings(**model))


def traffic(count=3000):
    rng, time = np.random.default_rng(0), ORIGIN + SECOND * np.arange(count)
    shown = pl.DataFrame(
        {
            "id": np.arange(count).astype(str),
            "time": time,
            "received": time,
            "campaign": rng.choice(["a", "b"], count),
            "features.os": rng.choice(["ios", "android"], count),
            "features.site": rng.choice(["news", "games", "shop"], count),
            "features.floor": rng.random(count, np.float32),
            "features.tags": [["x", "y"]] * count,
        }
    )
    clicked = shown.select("id", "time", "received").filter(rng.random(count) < 0.2)
    return {Kind.IMPRESSION: shown, Kind.CLICK: clicked, Kind.CONVERSION: clicked[::3]}


def weights_of(learner, field):
    """By slot within the field: each head's row of weights, variances and factors."""
    table, heads = learner.funnel.table, learner.funnel._own_heads()
    own = next(each for each in table.layout.fields if each.name == field)
    return {
        int(table.slot_of[row]) - own.offset: [
            head.model.weights.table[row].tolist() for head in heads
        ]
        for row in table.rows_of(own)
    }


def test_open_windows_are_read_under_other_features(tmp_path):
    frames = traffic(100)
    with Store(tmp_path) as store:
        joiner = Joiner(plan_of(BEFORE).joining, store)
        for kind, frame in frames.items():
            joiner.push(kind, frame)
        set_watermark(joiner, ORIGIN + 50 * SECOND)  # half are in the windows, and half still wait
        joiner.advance()
        store.commit()
        joiner = Joiner(plan_of(AFTER).joining, store)
        set_watermark(joiner, ORIGIN + DAY)
        rows = joiner.advance().examples
    features, shown = rows[rows.row_type == RowType.CLICK_LABEL].features, frames[Kind.IMPRESSION]
    assert features["hash"]["site"].tolist() == murmur3(shown["features.site"].to_list()).tolist()
    assert features["number"]["floor"].tolist() == shown["features.floor"].to_list()
    assert (features["hash"]["tags"][:, :2] == murmur3(["x", "y"])).all()
    assert not features["hash"]["city"].any() and np.isnan(features["number"]["age"]).all()


def test_the_other_weights_stay_when_fields_come_and_go():
    before = drive(plan_of(BEFORE), traffic()).learner
    after = Learner(plan_of(AFTER), 1)
    after.funnel.restore(before.funnel.state())
    for field in ("campaign", "site", "floor", "tags"):
        assert weights_of(after, field) == weights_of(before, field) != {}
    assert weights_of(after, "city") == {}

    def run(learner):
        shown = traffic()[Kind.IMPRESSION]
        events = encode(learner._plan.joining, Kind.IMPRESSION, shown, keep_ids=False)
        table, unsighted = learner.funnel.table, np.zeros(len(events), np.bool_)
        rows = table.look_up(events.features, events.time, unsighted, events.texts)
        return [
            rows[:, table.layout.column_of(name)].tolist() for name in ("site", "floor", "tags")
        ]

    assert run(after) == run(before)
    in_use = after.funnel.table.rows_in_use()
    freed = np.delete(after.funnel._own_heads()[0].model.weights.table, in_use, axis=0)
    assert not freed.any()


def test_a_values_factors_start_alike_whatever_else_there_is():
    shown = traffic(1)[Kind.IMPRESSION]
    late = shown.with_columns(pl.col("time", "received") + DAY, id=pl.lit("late"))
    frames = {Kind.IMPRESSION: pl.concat([shown, late]), Kind.CLICK: late, Kind.CONVERSION: late}
    starts = []
    for names in (BEFORE, AFTER):
        (rows,) = weights_of(drive(plan_of(names), frames).learner, "site").values()
        starts.append(rows[0][2:10])
    # They have taken one small step, and factors of other keys would differ by 0.03.
    np.testing.assert_allclose(*starts, atol=3e-4)


def test_the_loops_click_model_is_the_estimator_that_users_import(monkeypatch):
    monkeypatch.setattr(KalmanLR, "total_variance", 1.5)  # the loop also counts the empty campaign
    frames = traffic(400)
    shown = frames[Kind.IMPRESSION].drop("campaign")
    later = shown[:20].with_columns(pl.col("time", "received") + DAY, id=pl.col("id") + "-later")
    frames[Kind.IMPRESSION] = pl.concat([shown, later])

    def without_upkeep(learner):  # where the loop tunes each field's prior and drift
        learner.funnel.upkeep = learner.funnel.follow_time = lambda *_: None

    run = drive(plan_of(FeatureNames(("os", "site")), kind="lr"), frames, prepare=without_upkeep)
    rows = pd.DataFrame({name: shown[f"features.{name}"].to_list() for name in ("os", "site")})
    model = KalmanLR()
    model.learn_many(rows, pd.Series(np.isin(shown["id"], frames[Kind.CLICK]["id"])))
    in_the_loop = np.sort(run.predictions["predictions"][-20:, 0])
    assert np.sort(model.predict_proba_many(rows[:20])[True]) == pytest.approx(
        in_the_loop, rel=1e-5
    )
