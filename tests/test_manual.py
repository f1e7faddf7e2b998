"""Runs the commands and the code that the README and docs/ show, as one reader would.

All pages share a folder of simulated logs, and one service on a real broker.
"""

import io
import json
import re
import shlex
import shutil
import subprocess
import time
import tomllib
from contextlib import ExitStack, chdir
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

import bidloop
from bidloop.bidder import AdIndex, Campaign, Model, Pacer, Profiles, Request, SqliteLedger
from bidloop.config import parse_config
from bidloop.simulator import WORLDS, simulate
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE
from tests.support.history import KEY
from tests.support.history import bidloop as run_command
from tests.support.kafka import free_port, wait_for
from tests.support.live import BIDLOOP

ROOT = Path(__file__).resolve().parents[1]
LAST = ["operations.md", "privacy.md"]  # they roll back, rewind and forget
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"), key=lambda p: (p.name in LAST, p))]

NOT_RUN_HERE = {
    "scripts/uv run bidloop demo": "tests/bidloop/test_demo.py",
    "scripts/uv run pytest": "this very run",
    "scripts/kafka": "the broker of these tests",
    "mvn ": "tests/bidder/test_java_bidder.py",
    "bidloop models probes": "tests/bidder/test_java_bidder.py",
    "bidloop models verify": "tests/bidder/test_java_bidder.py",
    "kubectl": "tests/http/test_kubernetes.py validates the manifests",
    "bidloop experiment report bidloop.toml [": "a synopsis. tests/experiments/ runs it",
    "bidloop models promote": "tests/live/test_apply.py",
    "bidloop report bidloop.toml --serve": "tests/live/test_live_report.py",
    "bidloop backtest bidloop.toml --out sharded": "tests/cluster/test_sharded_backtest.py",
    "bidloop backtest bidloop.toml --out /shared": "tests/cluster/test_sharded_backtest.py",
    "bidloop rank": "tests/creatives/test_learning.py",
    "bidloop identity": "tests/history/test_identity.py",
    "bidloop compare": "tests/bidloop/test_compare.py",
}
SMALLER = {
    "--impressions 2000000 --days 21": "--impressions 2000 --days 0.5",
    "impressions=500_000": "impressions=2000",
    "MarketSettings(), seed": "MarketSettings(days=1), seed",
    "first_day=3": "first_day=0",
    "2026-03-14T": "2025-01-06T",
    "--since 2026-03-01": "--since 2025-01-07",
    "forget USER": "forget user-7",
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_config_that_is_shown_is_valid(page, tmp_path):
    features = "vertical advertiser creative country device site segment app banner_id"
    for _, text in blocks(page, "toml"):
        tables = tomllib.loads(text)
        if not tables.keys() & {"impressions", "clicks"}:
            tables |= {"impressions": {"features": features.split(), "numeric": ["floor"]}}
        if len(tables.keys() & {"impressions", "clicks"}) == 1 and "converted" not in text:
            tables.setdefault("clicks", {})
        assert parse_config(tables, folder=tmp_path, name=page.name).plan().layout.fields


class Reader:
    def __init__(self, broker, stack):
        self._stack, self._port, self._service = stack, free_port(), None
        self._places = SMALLER | {
            "127.0.0.1:9092": broker,
            "127.0.0.1:8080": f"127.0.0.1:{self._port}",
        }
        self._broker, self.ran = broker, 0

    def follow(self, page):
        for language, text in blocks(page, "sh", "python"):
            for shown, here in self._places.items():
                text = text.replace(shown, here)
            if language == "python":
                self._run_code(text, page)
            else:
                for line in text.replace("\\\n", "").replace("|\n", "|").splitlines():
                    if not line.startswith(tuple(NOT_RUN_HERE)):
                        self._run_line(shlex.split(line, comments=True))

    def _run_line(self, words):
        self.ran += 1
        if words[:2] == ["bidloop", "run"]:
            self._service = self._service or self._start(*words[1:-1], "--port", "0")
        elif words[:2] == ["bidloop", "serve"]:
            self._start(*words[1:], "--port", str(self._port))
        elif words[0] == "curl":
            command = [*words, "--fail", "--silent", "--noproxy", "*"]
            answer = wait_for(
                lambda: subprocess.run(command, capture_output=True).stdout, "a score"
            )
            assert b"p_click" in answer
        else:
            assert words[0] == "bidloop", words
            typed = Path(words[-1]).read_text() if "<" in words else None
            if words[1] == "replay":  # a busy publisher skips snapshots, and a rollback needs two
                run_command(*words[1:], "--until", "2025-01-07T06:00")
                wait_for(self._has_caught_up, "a first version", seconds=300)
            run_command(*words[1 : -2 if typed else None], input=typed)
            if words[1] == "init":
                self._add_to_the_config()
            if words[1] in ("replay", "rewind"):
                wait_for(self._has_caught_up, "the service", seconds=300)

    def _start(self, *words):
        process = self._stack.enter_context(subprocess.Popen([*BIDLOOP, *words]))
        self._stack.callback(process.kill)
        return process

    def _add_to_the_config(self):
        with Path("bidloop.toml").open("a") as file:
            file.write(f'\n[kafka]\nbrokers = ["{self._broker}"]\npartitions = 1\n')
            file.write('[history]\n[publish]\nevery = "12h"\n')

    def _has_caught_up(self):
        assert self._service.poll() is None
        status = json.loads(run_command("status", "bidloop.toml", "--json"))
        return status["caught_up"] and status["version"]

    def _run_code(self, text, page):
        """The names that a page leaves to its reader are given here."""
        self.ran += 1
        ads = [{"campaign": f"campaign-{n}", "advertiser": f"{n % 5}"} for n in range(9)]
        request = {"country": "country-1", "site": "site-2"}
        names = {"model": Model.load("out"), "ads": ads, "request": request, "sample": [request]}
        names |= {"AdIndex": AdIndex, "Pacer": Pacer, "SqliteLedger": SqliteLedger}
        names |= {
            "user": "user-1",
            "midnight": time.time(),
            "brokers": self._broker,
            "price": 0.001,
        }
        names |= {"send": lambda *_: None, "bids_log": io.StringIO(), "json": json}
        names |= {"body": '{"id": "r", "imp": [{"id": "1"}]}', "token": "a made-up token"}
        names |= {
            "shown": pl.read_csv("impressions.csv")[:500],
            "clicked": pl.read_csv("clicks.csv"),
        }
        names |= {"campaigns": [Campaign(name="shoes", target_cpa=20, daily_budget=500)]}
        if "CellBidder" in text:
            names |= {"request": Request("a2", request, user="u"), "auction": "a2"}
        # Events of today would close every window of the replayed logs, so they go elsewhere.
        text = text.replace('Producer("bidloop.toml")', 'Producer("elsewhere.toml")')
        config = (
            Path("bidloop.toml").read_text().replace("[kafka]", '[kafka]\nprefix = "elsewhere"')
        )
        Path("elsewhere.toml").write_text(config)
        if "producer." in text:
            names["producer"] = self._stack.enter_context(bidloop.Producer("elsewhere.toml"))
        try:
            exec(compile(text, page.name, "exec"), names)
        finally:
            for following in names.values():
                if isinstance(following, Model | Profiles):
                    following.close()


@pytest.mark.kafka
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_commands_and_code_that_are_shown_work(broker, public_data, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    world = replace(WORLDS["people"], users=300, click_rate=0.2, conversion_rate=0.3, campaigns=9)
    simulate(world, tmp_path, impressions=8000, days=2).unlink()
    shutil.copy(tmp_path / "conversions.csv", tmp_path / "orders.csv")
    shutil.copy(next((public_data / "hillstrom").glob("*.csv")), tmp_path / "hillstrom.csv")
    (tmp_path / "subscribers.csv").write_text("user\n" + "".join(f"user-{n}\n" for n in range(40)))
    (tmp_path / "ids.txt").write_text("user-8\nuser-9\n")
    with chdir(tmp_path), ExitStack() as stack:
        reader = Reader(broker, stack)
        for page in PAGES:
            reader.follow(page)
    assert reader.ran > 30
