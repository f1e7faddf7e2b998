"""`bidloop report` on a running service, and its page in a browser."""

import json
import os
import subprocess
from contextlib import contextmanager

import polars as pl
import pytest

from bidloop.simulator import START, World, simulate
from bidloop_contract.durations import DAY
from tests.support.kafka import group_lags, wait_for
from tests.support.live import BIDLOOP, Loop
from tests.support.outcomes import read_table
from tests.support.pages import MARKUP, assert_readable
from tests.support.server import Client

pytestmark = [pytest.mark.kafka, pytest.mark.slow]

WORLD = World(click_rate=0.2, conversion_rate=0.2, campaigns=6, incumbent_noise=0.5)
TABLES = {
    "join": {"conversion_window": "1d"},
    "kafka": {"partitions": 2},
    "publish": {"every": "1d"},
    "outcomes": {"path": "outcomes"},
    "findings": {},
    "challengers": {"linear": {"kind": "lr"}},
}
TOKEN = "a-long-and-random-token"


@contextmanager
def served(loop, *options, **variables):
    command = [*BIDLOOP, "report", loop.path, "--serve", "--port", "0", *options]
    environment = os.environ | variables
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield Client(int(server.stderr.readline().rpartition(":")[2].strip("/\n")))
        finally:
            server.terminate()


@pytest.fixture
def page(browser):
    page, troubles = browser.new_page(), []
    page.on("console", lambda message: troubles.append(message.text))
    yield page
    page.close()
    assert troubles == []


@pytest.fixture(scope="module")
def service(broker, tmp_path_factory):
    """It has read logs with 10,000 campaigns, and was killed on the way."""
    folder = tmp_path_factory.mktemp("report")
    config = simulate(WORLD, folder / "logs", impressions=30_000, days=4, fields=8)
    shown, row = pl.read_csv(path := config.with_name("impressions.csv")), pl.int_range(pl.len())
    large = pl.col("campaign").replace({f"campaign-{n}": text for n, text in enumerate(MARKUP)})
    small = pl.format("small-{}", row // 3)
    shown.with_columns(campaign=pl.when(row % 3 == 0).then(small).otherwise(large)).write_csv(path)
    with Loop(broker, folder, config, **TABLES) as loop:
        worker = loop.start()
        loop.replay(until=START + 2 * DAY)
        loop.wait_until()
        loop.replay(until=START + 3 * DAY)
        worker.kill()
        loop.start()
        loop.replay()
        loop.wait_until()
        yield loop


def flat(tree, path=()):
    """Without the published versions' figures, which follow from when each was ready."""
    if isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if not str(key).startswith("served"):
                yield from flat(value, (*path, key))
    else:
        yield path, tree


def assert_same(live, expected):
    near = {
        path: pytest.approx(value, rel=1e-5) if isinstance(value, float) else value
        for path, value in flat(expected)
    }
    assert dict(flat(live)) == near


def test_the_live_report_and_table_are_the_backtests(service):
    service.command("report", "--out", service.folder / "report")
    live = json.loads((service.folder / "report" / "summary.json").read_text())
    expected = json.loads(json.dumps(service.backtest()))
    for part in ("events", "metrics", "campaigns", "findings", "challengers", "weights_sha256"):
        assert_same(live[part], expected[part])
    assert live["metrics"]["same_spend"] and live["campaigns"]["count"] > 9900
    for table in ("impressions", "clicks", "goal.conversion"):
        ours, theirs = (
            read_table(folder, table).drop("^served.*$").sort("id", "closed_at")
            for folder in (service.folder, service.folder / "backtest")
        )
        assert ours.equals(theirs), table
    found = json.loads(service.command("findings", "--live", "--json").stdout)
    assert_same(found, expected["findings"])


def test_metrics_cover_the_log_loss_and_the_largest_campaigns(service):
    lines = service.workers[-1].get("/metrics")[1].splitlines()
    assert any(line.startswith("bidloop_log_loss{") for line in lines)
    assert 5 < sum(line.startswith("bidloop_campaign_log_loss{") for line in lines) < 200


def test_the_page_with_ten_thousand_campaigns(service, page):
    with served(service) as client:
        page.goto(f"http://127.0.0.1:{client.port}/?period=all")
        found = page.eval_on_selector_all("section", "all => all.map(section => section.id)")
        assert [name for name in found if name != "outages"] == [
            *("events", "campaigns", "versions", "challengers")
        ]
        assert all(text in page.text_content("#campaigns") for text in MARKUP)
        assert page.locator("img, script").count() == 0 and len(page.content()) < 200_000
        assert page.locator("meta[http-equiv=refresh]").count() == 1
        assert_readable(page)
        page.click("a[rel=next]")
        assert "Page 2 of" in page.inner_text("#campaigns")
        whole = page.inner_text("#campaigns caption")
        page.get_by_role("link", name="1d", exact=True).click()
        assert page.inner_text("#campaigns caption") != whole
        page.get_by_role("link", name="all", exact=True).click()
        page.fill("[name=search]", "<IMG")
        page.click("button")
        assert page.locator("#campaigns td a").count() == 1
        listed = page.locator("#campaigns tr").last.inner_text()
        page.click("#campaigns td a")
        assert page.locator("#campaigns tr").last.inner_text() == listed
        assert MARKUP[0] in page.text_content("header") and page.locator("#clicks svg").count()
        assert page.locator("img, script").count() == 0
        assert_readable(page)
        page.goto(f"http://127.0.0.1:{client.port}/report?campaign=nobody")
        assert_readable(page)
        assert client.ask("/?period=7y")[0] == 400
        assert client.ask("/", b"{}")[0] == 405
        assert client.ask("/", headers={"Host": "elsewhere.example"})[0] == 421


def test_the_page_of_a_service_without_events_and_its_token(broker, tmp_path, funnel, page):
    with Loop(broker, tmp_path, funnel) as loop:
        refusal = loop.command("report", "--serve", "--host", "0.0.0.0", status=2)
        assert "BIDLOOP_REPORT_TOKEN" in refusal.stderr
        with served(loop, BIDLOOP_REPORT_TOKEN=TOKEN) as client:
            assert client.ask("/")[0] == client.ask("/", headers={"Authorization": "x"})[0] == 401
            status, text = client.ask("/", headers={"Authorization": f"Bearer {TOKEN}"})
            assert status == 200 and b"Needs attention" in text
        loop.start()
        loop.wait_until()
        with served(loop) as client:
            for path in ("/report", "/"):
                page.goto(f"http://127.0.0.1:{client.port}{path}")
                assert_readable(page)
        assert "No event has arrived yet" in page.inner_text("body")


def test_kafkas_own_tool_shows_each_roles_lag(broker, tmp_path, funnel):
    def lag(role):
        lags = group_lags(broker, loop.kafka.topic(role))
        assert lags, role
        return max(lags.values())

    with Loop(broker, tmp_path, funnel, kafka={"partitions": 2}) as loop:
        worker = loop.start()
        loop.replay(until=START + DAY)
        loop.wait_until()
        for role in ("joiner", "learner", "recorder"):
            wait_for(lambda role=role: lag(role) <= 1, f"the {role}'s offsets", 60)
        worker.kill()
        loop.replay()
        assert lag("joiner") > 5000
