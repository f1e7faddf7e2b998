import numpy as np
import polars as pl
import pytest

from agents.plan import Plan
from agents.settings.features import FeatureSettings
from bidloop import InputError
from bidloop.config import parse_config
from bidloop_contract.durations import DAY, MINUTE
from bidloop_contract.events.kinds import FeatureNames, Kind
from online_models.settings import ModelSettings
from tests.support.stages import drive
from tests.support.stock_models import Recorder
from tests.support.timeline import ORIGIN

HOME = "tests.support.stock_models"


def run(sites, **model):
    """Impressions a minute apart, of which those on "news" are clicked."""
    time = ORIGIN + MINUTE * np.arange(len(sites) + 1)
    time[-1] += DAY
    shown = pl.DataFrame({"id": time.astype(str), "time": time, "received": time})
    features = {"site": pl.Series([*sites, "news"]), "ip": pl.lit("10.0.0.1")}
    features |= {"floor": pl.lit(0.75, pl.Float32), "age": pl.lit(None, pl.Float32)}
    shown = shown.with_columns(
        **{f"features.{n}": v for n, v in features.items()}, campaign=pl.lit("c")
    )
    clicks = shown.filter(pl.col("features.site") == "news").select("id", "time", "received")
    plan = Plan.of(
        (Kind.IMPRESSION, Kind.CLICK),
        FeatureNames(("site", "ip"), ("floor", "age")),
        features=FeatureSettings(personal=["ip"], sizes={"ip": 1}, calendar=False),
        model=ModelSettings(kind="river", **model),
    )
    return drive(plan, {Kind.IMPRESSION: shown, Kind.CLICK: clicks}, batches=3, restarts=1)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("one-hot", dict.fromkeys(["campaign=c", "site=games", "ip=#0", "floor>=0.5", "age="], 1)),
        ("raw", {"campaign": "c", "site": "games", "ip": "#0", "floor": 0.75}),
    ],
)
def test_a_users_classifier_gets_features_by_name_and_no_personal_text(form, expected):
    Recorder.seen.clear()
    run(["games"], river=f"{HOME}.Recorder", river_input=form)
    assert Recorder.seen == [expected]


@pytest.mark.parametrize(
    "model",
    [
        {
            "river": f"{HOME}:by_site",
            "river_input": "raw",
            "river_arguments": {"LogisticRegression": {"l2": 1e-6}},
        },
        {"river": f"{HOME}:BOUNDED"},
        {"river": "online_models.KalmanFM"},
        {"river": "river.linear_model.LogisticRegression"},
    ],
    ids=lambda model: model["river"],
)
def test_any_importable_classifier_or_pipeline_learns(model):
    games, news = run(["news", "games"] * 300, **model).predictions["predictions"][-2:, 0]
    assert games < 0.4 and news > 0.6


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"river": "team.models:absent"}, "cannot be imported"),
        ({"river": "linear_model.Absent"}, "cannot be imported"),
        ({"river": "linear_model.LinearRegression"}, "predicts probabilities"),
        ({"river": f"{HOME}:SCALED"}, "one-hot feature into 0"),
        ({"river": "linear_model.LogisticRegression", "river_arguments": {"r": 1}}, "do not suit"),
        ({"river": "os.system", "river_arguments": {"command": "true"}}, "is no classifier"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_config(model, message, tmp_path):
    with pytest.raises(InputError, match=message):
        parse_config({"model": {"kind": "river", **model}}, folder=tmp_path)
