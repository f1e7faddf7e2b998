import json
import tracemalloc

import numpy as np
import polars as pl
import pytest
from sklearn import metrics as reference

from bidloop.report import outcomes
from bidloop_contract.durations import DAY
from bidloop_contract.events.kinds import Kind
from state import outcome_files
from tests.support.outcomes import START, auctions, metrics_of, write_outcomes

ROWS = auctions().with_columns(
    served_p_click=pl.when(pl.col("key") > 9000).then(pl.col("p_click") ** 1.2),
    incumbent_p_conversion=pl.col("p_conversion").round(1).clip(0.05, 0.95),
)
CLOSED = ROWS.filter(pl.col("scored_at") <= pl.col("scored_at").max() - 3 * DAY)
FIRST_CLICK = ROWS.filter("clicked")["scored_at"].min()
SETTLED = CLOSED.filter(pl.col("scored_at") > FIRST_CLICK + 3 * DAY)


def measured(out, rows, **options):
    return json.loads(
        json.dumps(metrics_of(out, write_outcomes(out, rows, **options)), allow_nan=False)
    )


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outcomes, "_BYTES_AT_ONCE", 3001)
        return measured(tmp_path_factory.mktemp("out"), ROWS)


def assert_scores(found, rows, label, prediction):
    labels, predictions = rows[label].to_numpy(), rows[prediction].cast(pl.Float32).to_numpy()
    expected = {
        "rows": len(rows),
        "actual": labels.sum(),
        "ratio": predictions.sum() / labels.sum(),
        "log_loss": reference.log_loss(labels, predictions),
        "constant_log_loss": reference.log_loss(labels, np.full(len(rows), labels.mean())),
        "auc": reference.roc_auc_score(labels, predictions),
        "pr_auc": reference.average_precision_score(labels, predictions),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-6)


def test_each_head_agrees_with_scikit_learn_on_its_own_rows(metrics):
    assert_scores(metrics["click"], ROWS, "clicked", "p_click")
    assert_scores(metrics["conversion"], CLOSED.filter("clicked"), "converted", "p_conversion")
    assert_scores(metrics["settled"], SETTLED.filter("clicked"), "converted", "p_conversion")
    assert_scores(
        metrics["settled"]["incumbent"],
        SETTLED.filter("clicked"),
        "converted",
        "incumbent_p_conversion",
    )


def test_another_model_is_paired_with_the_online_one_where_both_predicted(metrics):
    rows, served = ROWS.drop_nulls("served_p_click"), metrics["click"]["served"]
    assert_scores(served, rows, "clicked", "served_p_click")
    online = reference.log_loss(rows["clicked"], rows["p_click"])
    paired = served["against_online"]
    assert paired["difference"] == pytest.approx(served["log_loss"] - online, rel=1e-4)
    assert 0 < paired["margin"] < paired["difference"]


def test_periods_and_campaigns_are_exact(metrics):
    head = metrics["click"]
    assert sum(period["rows"] for period in head["periods"]) == len(ROWS)
    for period in head["periods"][::7]:
        since = pl.col("scored_at") - period["start"]
        inside = ROWS.filter(since >= 0, since < head["period_length"])
        assert_scores(period, inside, "clicked", "p_click")
    clicks = ROWS.drop_nulls("campaign").group_by("campaign").agg(pl.col("clicked").sum())
    listed = {campaign["name"]: campaign["actual"] for campaign in head["campaigns"]["listed"]}
    assert listed == dict(clicks.rows())


def test_delay_curves_use_open_windows_without_bias(metrics):
    rate = ROWS["converted"].mean()
    edges = metrics["delay"]["edges"]
    assert [e["converted_by"] / rate for e in edges] == pytest.approx([0.5, 0.8, 1], abs=0.04)
    assert [e["settled"]["ratio"] for e in edges] == pytest.approx([1, 1, 1], abs=0.06)
    assert edges[0]["closed"] > edges[-1]["closed"] == CLOSED["clicked"].sum()


@pytest.mark.parametrize(
    ("name", "score"),
    [
        ("click_rate", "p_click"),
        ("expected_value", pl.col("p_click") * pl.col("p_conversion") * pl.col("value")),
    ],
)
def test_earnings_are_those_of_sorting_the_auctions(metrics, name, score):
    earned = SETTLED.sort(score, descending=True).select(
        pl.col("paid") * (pl.col("clicked") & pl.col("converted"))
    )["paid"]
    ranking = metrics["ranking"]
    expected = [
        earned[: round(share * len(earned))].sum() / earned.sum() for share in ranking["shares"]
    ]
    assert ranking["total"] == pytest.approx(earned.sum())
    assert ranking[name] == pytest.approx(expected, abs=0.005)


def test_an_order_of_unknown_value_is_not_taken_for_zero(tmp_path, metrics):
    whole = metrics["settled"]["revenue"]
    clicks = SETTLED.filter("clicked")
    assert whole["actual"] == pytest.approx(clicks.filter("converted")["paid"].sum())
    assert whole["predicted"] == pytest.approx((clicks["p_conversion"] * clicks["value"]).sum())
    rows = ROWS.with_columns(paid=pl.when(pl.col("key") % 2 == 0).then("paid"))
    half = measured(tmp_path, rows)["settled"]["revenue"]
    assert half["unknown_values"] + half["converting_clicks"] == whole["converting_clicks"]
    assert half["ratio"] == pytest.approx(1, abs=0.15)


def test_a_short_log_is_measured_at_the_longest_edge_that_closed(tmp_path):
    found = measured(tmp_path, auctions(days=1.5))
    assert (found["conversion"]["edge"], found["conversion"]["whole_window"]) == ("1d", False)
    assert found["conversion"]["ratio"] == pytest.approx(1, abs=0.1)
    assert found["settled"]["edge"] == "1h"
    assert (found["settled"]["revenue"], found["ranking"]["earned"]) == (None, "first_value")


def test_a_small_campaign_that_is_off_is_found_among_thousands(tmp_path):
    rows = auctions(60_000, campaigns=[f"c{n}" for n in range(3000)] + ["large"] * 3000)
    planted = pl.col("key") % 500 == 0
    rows = rows.with_columns(
        campaign=pl.when(planted).then(pl.lit("planted")).otherwise("campaign"),
        clicked=pl.col("clicked") & ~planted,
    )
    campaigns = measured(tmp_path, rows, kinds=(Kind.IMPRESSION, Kind.CLICK))["click"]["campaigns"]
    assert campaigns["count"] > 2990
    assert len(campaigns["listed"]) <= 60
    assert "planted" in [each["name"] for each in campaigns["listed"] if each["off"]]
    assert campaigns["off"] < 10  # by chance


def test_a_stray_time_does_not_multiply_the_periods(tmp_path):
    rows = ROWS.with_columns(scored_at=pl.when(pl.col("key") > 0).then("scored_at").otherwise(0))
    head = measured(tmp_path, rows)["click"]
    assert head["first"] == 0 < START < head["last"]
    assert len(head["periods"]) <= 3


def test_memory_does_not_grow_with_the_negatives(tmp_path, monkeypatch):
    monkeypatch.setattr(outcomes, "_BYTES_AT_ONCE", 4096)
    monkeypatch.setattr(outcome_files, "ROWS_IN_A_FILE", 4096)

    def peak(count):
        rows = auctions(count).with_columns(clicked=pl.col("key") % (count // 200) == 0)
        summary = write_outcomes(tmp_path / str(count), rows)
        tracemalloc.start()
        metrics_of(tmp_path / str(count), summary)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(400_000) - peak(40_000) < 360_000
