"""Bidding on uplift against bidding on conversions, in a simulated market where many would buy
anyway: python -m benchmarks.uplift_market [--seed N] [--days N] [--visits N] [--keep FOLDER]

For five days a holdout teaches uplift. Then users are dealt anew into a holdout and two cells with
equal budgets. The model is bidloop's own loop, and the report sees only the files.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from agents.settings.publishing import PublishSettings
from bidloop.bidder import CellBidder, MemoryLedger, Model
from bidloop.bidder.scoring.deployment import Deployment
from bidloop.config import load_config
from bidloop.experiments.display import print_findings
from bidloop.experiments.from_logs import learn_uplift, report_logs
from bidloop.experiments.population import read_population
from bidloop.simulator import START
from bidloop.simulator.auctions import Market, MarketSettings, Trading
from bidloop.simulator.auctions.events import write_logs
from bidloop.simulator.auctions.forecasts import Loop
from bidloop_contract.durations import DAY, HOUR, format_time
from bidloop_contract.store import Store

ANYWAY = (0.0, 0.1, 0.3, 0.9)
"""Of the orders after a click, for new, browsing, lapsed and loyal users."""
MARKET = {"anyway": ANYWAY, "turnover": False, "lot": 20, "click_rate": 0.1, "conversion_rate": 0.2}
TEACHING_DAYS = 5
TEACHING = f"""
name = "teaching"
start = {format_time(START + HOUR)}
cells = [{{ name = "holdout", share = 0.4, holdout = true }}, {{ name = "ads", share = 0.6 }}]
"""
CONTEST = f"""
name = "contest"
start = {format_time(START + TEACHING_DAYS * DAY)}
cells = [
    {{ name = "holdout", share = 0.2, holdout = true }},
    {{ name = "conversions", share = 0.4 }},
    {{ name = "uplift", share = 0.4, value = "incremental" }},
]
"""


class AsScorer:
    """The market keeps each version's scores in a table, which is quicker than to run it."""

    def __init__(self, forecast):
        self.manifest, self.encoder, self.gaps = forecast, self, SimpleNamespace()

    def encode(self, rows, shared):
        return rows, shared

    def run(self, encoded):
        return self.manifest.score(encoded[0], shared=encoded[1])


class LoggingTrader:
    def __init__(self, market, model, log):
        lot = market.settings.lot  # one bid buys so many impressions
        campaigns = [
            each.model_copy(update={"daily_budget": each.daily_budget / lot})
            for each in market.campaigns
        ]
        options = {"shortlist": len(market.ads), "lease_share": 0.05, "sync_s": 600}
        self._bidder, self._log = CellBidder(model, campaigns, MemoryLedger(), **options), log
        self.won, self.lost = self._bidder.won, self._bidder.lost

    def decide(self, request):
        placement = self._bidder.decide(request)
        print(json.dumps(placement.record()), file=self._log)
        return placement.decision


def configure(market, hours, folder, design):
    path = write_logs(market, hours, folder)
    text = (
        path.read_text()
        .partition("[[campaigns]]")[0]
        .replace("[join]", '[join]\nattribution = "none"')
    )
    logs = 'bids = ["bids.jsonl"]\nfeatures = ["segment", "device"]\nuplift = "uplift.json"'
    path.write_text(f"{text}\n[experiment]\n{logs}{design}")
    return load_config(path)


def run(folder, seed, days, visits):
    """The report's findings, the uplift model, and each cell's true incremental revenue."""
    settings = MarketSettings(
        days=TEACHING_DAYS + days, visits_a_day=visits, users=50 * visits, **MARKET
    )
    market, model, hours = Market(settings, seed), Model(), []
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "uplift.json").unlink(missing_ok=True)
    with (
        tempfile.TemporaryDirectory() as state,
        Store(state) as store,
        (folder / "bids.jsonl").open("w") as log,
    ):
        forecast = Loop(market, store, crosses=True, publish=PublishSettings(every="12h"))

        def deploy(design):
            experiment = configure(market, hours, folder, design).experiment.for_bidders()
            model._swap(Deployment(AsScorer(forecast), experiment=experiment))

        model._swap(Deployment(AsScorer(forecast)))
        trading = Trading(market, LoggingTrader(market, model, log))
        for hour, logs in enumerate(trading, 1):
            hours.append(logs)
            forecast.hear(hour - 1, logs)
            if hour == 1:
                deploy(TEACHING)
            elif hour == 24 * TEACHING_DAYS:
                log.flush()
                uplift = learn_uplift(read_population(configure(market, hours, folder, TEACHING)))
                (folder / "uplift.json").write_text(json.dumps(uplift.to_json()))
                deploy(CONTEST)
                trading.incremental.clear()
    config, truth = configure(market, hours, folder, CONTEST), Counter()
    for user, revenue in trading.incremental.items():
        truth[config.experiment.cell_of(user).name] += revenue
    return report_logs(read_population(config)), uplift, truth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--days", type=int, default=14, help="Of the contest.")
    parser.add_argument("--visits", type=int, default=16_000, help="A day.")
    parser.add_argument("--keep", type=Path, help="Leave the logs and the config here.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        found, uplift, truth = run(folder, options.seed, options.days, options.visits)
    print_findings(found)
    print(*found.warnings, sep="\n")
    for segment, anyway in zip(("new", "browser", "lapsed", "loyal"), ANYWAY, strict=True):
        learned = uplift.incrementality({"segment": segment})
        print(f"Incrementality of {segment} users: {learned:.2f}, and truly about {1 - anyway:.1f}")
    for name in ("conversions", "uplift"):
        cell = found.cells[name]
        irpm, roas = 1000 * truth[name] / cell["impressions"], truth[name] / cell["spend"]
        print(f"Truly, {name} caused {truth[name]:,.0f}: iRPM {irpm:.2f}, ROAS {roas:.2f}")


if __name__ == "__main__":
    main()
