import polars as pl
import pytest

from bidloop.report import print_closing
from bidloop.report.verdict import judge
from tests.support.outcomes import auctions, metrics_of, write_outcomes

ROWS = auctions(100_000)


def summarise(out, rows, **options):
    summary = write_outcomes(out, rows, **options)
    return summary | {"metrics": metrics_of(out, summary)}


@pytest.mark.parametrize(
    ("change", "tone", "words"),
    [
        ({}, "good", "held up"),
        ({"p_click": pl.col("p_click") * 0.8}, "bad", "clicks are under-predicted by 20%"),
        ({"converted": pl.col("converted") & (pl.col("key") % 5 > 0)}, "bad", "within 3d are over"),
        (
            {"p_click": (pl.col("p_click") * 1.4 - 0.4 * 2 / 7).clip(0.03, 0.95)},
            "bad",
            "highest click predictions are too high",
        ),
        ({"converted": pl.lit(False)}, "bad", "predicted, but none came"),
        ({"paid": pl.col("paid") * 2}, "bad", "revenue is under-predicted"),
        ({"p_click": pl.col("p_click").shuffle(0)}, "bad", "no better than the average rate"),
        ({"served_p_click": pl.col("p_click").shuffle(0)}, "bad", "published versions predict"),
        (
            {"served_p_click": pl.col("p_click") * 0.9},
            "bad",
            "versions, clicks are under-predicted",
        ),
        (
            {"incumbent_p_click": pl.col("p_click"), "p_click": pl.col("p_click") / 2 + 1 / 7},
            "bad",
            "your present model predicts clicks better",
        ),
        (
            {
                "p_click": pl.col("p_click")
                * pl.col("campaign")
                .replace_strict({"a": 0.75, "b": 1.25}, default=1)
                .clip(0, 1 / pl.col("p_click"))
            },
            "bad",
            "clicks are off in 2 of 3 campaigns",
        ),
        ({"converted": pl.lit(False), "p_conversion": pl.lit(1e-5)}, "unsure", "no conversions"),
    ],
)
def test_the_headline_names_a_planted_fault(tmp_path, change, tone, words):
    rows = ROWS.with_columns(**change).with_columns(
        delay_bucket=pl.when("converted").then("delay_bucket")
    )
    verdict = judge(summarise(tmp_path, rows))
    assert (verdict.tone, words in verdict.headline) == (tone, True), verdict.headline


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (auctions(500), "may be off by up to"),
        (ROWS[:40_000], "later than 1d are untested"),
        (ROWS[:600], ""),
    ],
)
def test_thin_evidence_is_never_called_good(tmp_path, rows, words):
    verdict = judge(summarise(tmp_path, rows))
    assert verdict.tone == "unsure"
    assert words in verdict.headline


def test_a_verdict_is_not_green_when_many_conversions_went_unused(tmp_path):
    summary = summarise(tmp_path, ROWS)
    conversions = summary["events"]["conversion"]
    conversions["read"] *= 2
    conversions["dropped"]["duplicate"] = len(ROWS)
    assert judge(summary).tone == "good"
    conversions["dropped"] |= {"duplicate": 0, "unmatched": len(ROWS)}
    verdict = judge(summary)
    assert (verdict.tone, "50% of the conversions" in verdict.headline) == ("unsure", True)


def test_the_closing_table_has_the_counts_the_verdict_and_the_way_on(tmp_path, capsys):
    summary = summarise(tmp_path, ROWS)
    summary["events"]["click"]["dropped"]["outside_window"] = 1234
    print_closing(summary, tmp_path)
    printed = capsys.readouterr().out
    for expected in ("Outside", "1,234", f"{ROWS['clicked'].sum():,}", "held up"):
        assert expected in printed
    assert printed.endswith(f"{tmp_path / 'report.html'}\n")
    assert max(map(len, printed.splitlines()[:-1])) <= 80
