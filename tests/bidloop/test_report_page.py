import polars as pl
import pytest

from bidloop.report import write_report
from bidloop_contract.durations import DAY, HOUR, format_time
from bidloop_contract.events.kinds import Kind
from tests.support.outcomes import START, auctions, metrics_of, write_outcomes
from tests.support.pages import MARKUP, assert_readable

pytestmark = pytest.mark.slow

GATE = {"log_loss": 0.2, "log_loss_in_service": 0.21, "log_loss_error": 0.001, "ratio": 1.01}


def record(number, held_for=None):
    return {
        "version": None if held_for else number,
        "time": format_time(START + number * HOUR),
        "cause": "schedule",
        "reason": held_for or "no worse",
        "heads": {} if held_for else {"p_click": GATE, "p_conversion": {"positives": 3}},
    }


@pytest.fixture
def show(browser, tmp_path):
    page, troubles = browser.new_page(), []
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or troubles.append(request))

    def show(rows, **options):
        summary = write_outcomes(tmp_path, rows, **options)
        summary["metrics"] = metrics_of(tmp_path, summary)
        page.goto(write_report(tmp_path, summary).as_uri())
        return page

    yield show
    page.close()
    assert troubles == []


def sections(page):
    found = page.eval_on_selector_all("section", "all => all.map(section => section.id)")
    assert found == page.eval_on_selector_all("nav a", "all => all.map(a => a.hash.slice(1))")
    return set(found) - {"events", "versions"}


ROWS = auctions(8000)
NEVER = {"converted": pl.lit(False), "delay_bucket": pl.lit(None, pl.Int8)}
FUNNEL = {"delays", "conversions", "clicks", "earnings"}
SHAPES = {
    "a whole funnel": (ROWS, {}, FUNNEL),
    "clicks only": (ROWS, {"kinds": [Kind.CLICK, Kind.CONVERSION]}, FUNNEL - {"clicks"}),
    "no conversion log": (ROWS, {"kinds": [Kind.IMPRESSION, Kind.CLICK]}, {"clicks"}),
    "untimed": (ROWS, {"timed": False}, FUNNEL - {"delays"}),
    "nothing closed": (ROWS[:10], {"kinds": [Kind.CLICK, Kind.CONVERSION]}, set()),
    "one row": (ROWS[:1], {}, {"clicks"}),
    "shorter than the window": (auctions(3000, days=0.06), {}, FUNNEL),
    "years long": (auctions(3000, days=900), {}, FUNNEL),
    "no click": (ROWS.with_columns(clicked=False), {}, {"clicks"}),
    "no conversion": (ROWS.with_columns(**NEVER), {}, {"clicks", "conversions"}),
    "certain and always right": (ROWS.with_columns(clicked=True, p_click=1.0), {}, FUNNEL),
    "certain and wrong": (ROWS.with_columns(p_click=0.0, p_conversion=0.0), {}, FUNNEL),
    "no values": (ROWS.with_columns(pl.col("value", "paid") + None), {}, FUNNEL),
    "all refunded": (ROWS.with_columns(paid=0.0), {}, FUNNEL - {"earnings"}),
    "thousands of campaigns": (auctions(20_000, campaigns=[*map(str, range(5000))]), {}, FUNNEL),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_log_gets_a_readable_page(show, shape, tmp_path):
    rows, options, expected = SHAPES[shape]
    page = show(rows, **options)
    assert sections(page) == expected
    assert page.locator("h1").bounding_box()["y"] < 150
    assert_readable(page)
    assert (tmp_path / "report.html").stat().st_size < 200_000


def test_text_from_logs_stays_text(show):
    page = show(
        auctions(8000, campaigns=MARKUP),
        warnings=[*MARKUP, "bell\x07"],
        versions=[record(n, held_for=text) for n, text in enumerate(MARKUP)],
        outages=[{"start": START, "end": None, "segment": text} for text in MARKUP],
        fields=[{"name": text, "size": 8, "in_use": 4, "collision_rate": 0} for text in MARKUP],
        contributions=[{"field": text, "head": "p_click", "mean_abs": 0.1} for text in MARKUP],
    )
    for section in ("verdict", "delays", "conversions", "clicks", "versions", "outages", "fields"):
        assert all(text in page.text_content(f"#{section}") for text in MARKUP), section
    assert "bell\ufffd" in page.inner_text("#verdict")
    assert page.locator("img, script").count() == 0
    assert page.title() == "bidloop backtest"
    assert_readable(page)


def test_the_page_shows_the_figures_that_were_measured(show):
    page = show(
        ROWS.with_columns(incumbent_p_click=pl.col("p_click").shuffle(0)),
        versions=[record(n, "p_click is not finite" if n == 3 else None) for n in range(1, 31)],
        outages=[{"start": START + DAY, "end": START + 30 * HOUR, "segment": None}],
        fields=[{"name": "site", "size": 1024, "in_use": 1000, "collision_rate": 0.4}],
    )
    online = page.locator("#clicks tr", has_text="Online").last.inner_text().split("\t")
    assert online[1:3] == [f"{len(ROWS):,}", f"{ROWS['clicked'].sum():,}"]
    assert "bidloop predicts clicks better than your present model" in page.inner_text("#verdict")
    assert page.locator("#clicks figure").first.locator("circle").count() == 2 * 10
    assert "6h" in page.inner_text("#outages")
    assert "crowded 40%" in page.inner_text("#fields")
    assert "29 versions published and 1 held back" in page.inner_text("#versions")
    assert "p_click is not finite" in page.inner_text("#versions")
    assert page.locator("#versions tr:visible").count() == 8
    page.click("#versions summary")
    assert page.locator("#versions tr:visible").count() == 8 + 32
