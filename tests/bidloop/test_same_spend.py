"""What each model would have bought for the same money."""

import polars as pl
import pytest

from bidloop_contract.durations import DAY
from tests.support.outcomes import START, auctions, metrics_of, write_outcomes

ROWS = auctions(60_000).with_columns(price=0.5 + pl.col("key").hash(1) % 100 / 100)


def replayed(folder, rows):
    return metrics_of(folder, write_outcomes(folder, rows))["same_spend"]


def test_the_figures_are_those_of_sorting_the_auctions_by_worth_for_their_price(tmp_path):
    rows = ROWS.with_columns(incumbent_p_click="p_click", incumbent_p_conversion=0.2)
    half = replayed(tmp_path, rows)["budgets"][1]
    judged = rows.filter(pl.col("scored_at").is_between(START + 3 * DAY, START + 9 * DAY))
    assert half["spend"] == pytest.approx(judged["price"].sum() / 2, rel=0.002)
    for model, worth in (("online", pl.col("p_conversion")), ("incumbent", 0.2)):
        ranked = judged.sort(pl.col("p_click") * worth / pl.col("price"), descending=True)
        bought = ranked.filter(pl.col("price").cum_sum() <= half["spend"], "clicked", "converted")
        found = half["models"][model]
        assert found["conversions"]["total"] == pytest.approx(len(bought), rel=0.005)
        assert found["revenue"]["total"] == pytest.approx(bought["paid"].sum(), rel=0.005)
    ours = half["models"]["online"]["conversions"]
    assert 0 < ours["margin"] < ours["gain"]


def test_an_equal_model_gains_nothing_and_without_prices_there_is_no_replay(tmp_path):
    rows = ROWS.with_columns(incumbent_p_click="p_click", incumbent_p_conversion="p_conversion")
    for budget in replayed(tmp_path, rows)["budgets"]:
        assert budget["models"]["online"]["conversions"]["gain"] == 0
    assert replayed(tmp_path / "free", rows.with_columns(price=pl.lit(None, pl.Float32))) is None
    assert replayed(tmp_path / "alone", ROWS) is None
