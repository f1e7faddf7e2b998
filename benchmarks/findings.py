"""Findings in simulated markets: with four faults planted, and with none.

The bidder knows the healthy market's rates and not the faults. Each campaign's stated goal is
just what it achieves in the healthy market, which leaves no margin against a false alarm.
"""

import argparse
from dataclasses import replace

import polars as pl

from agents.plan import Plan
from bidloop.findings.from_logs import watch_logs
from bidloop.findings.watcher import Watcher
from bidloop.simulator.auctions import POLICIES, Fault, Market, MarketSettings, run_policy
from bidloop.simulator.auctions.market import FEATURES
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.events.kinds import FeatureNames, Kind, feature_column

HEALTHY = MarketSettings(
    visits_a_day=600, lot=200, users=2000, slots=5, target_cpa=8, turnover=False
)


def faults_for(hours):
    """They strike the creative and the publisher that the healthy market's logs show most."""
    shown = pl.concat([logs.frames[Kind.IMPRESSION] for logs in hours])

    def most(slot, feature):
        own = shown.filter(campaign=f"campaign-{slot}-0")
        return own[feature_column(feature)].mode().min()

    return (
        Fault("off_goal", slot=0, day=2),
        Fault("under_delivering", slot=1),
        Fault("worn_out_creative", slot=2, day=1, subject=most(2, "creative")),
        Fault("wasteful_publisher", slot=3, subject=most(3, "publisher")),
    )


def planted(market):
    return {(f.kind, f"campaign-{f.slot}-0", f.subject or None) for f in market.settings.faults}


def traded(settings, seed, policy="oracle"):
    """The market, what came of trading in it, and its logs."""
    market, hours = Market(settings, seed), []
    return (
        market,
        run_policy(market, replace(POLICIES[policy], exploring=True), hours.append),
        hours,
    )


def on_their_goals(market, trading):
    totals = trading.totals()
    return [
        campaign.model_copy(
            update={"target_cpa": spend / conversions}
            if campaign.measure == "CPA"
            else {"target_roas": revenue / spend}
        )
        for campaign, spend, conversions, revenue in zip(market.campaigns, *totals, strict=True)
    ]


def findings_of(market, campaigns, hours):
    join = JoinSettings(conversion_window=f"{market.settings.conversion_days}d")
    plan = Plan.of(tuple(Kind), FeatureNames(FEATURES), join=join)
    watcher = Watcher(plan, campaigns, None)
    halves = (hours[first : first + 12] for first in range(0, len(hours), 12))
    slices = (
        replace(own[-1], frames={k: pl.concat(hour.frames[k] for hour in own) for k in Kind})
        for own in halves
    )
    watch_logs(watcher, plan, slices)
    return watcher.summary()["findings"]


def named(findings):
    return {(finding["kind"], finding["campaign"], finding["subject"]) for finding in findings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    for seed in parser.parse_args().seeds:
        market, trading, hours = traded(HEALTHY, seed)
        campaigns = on_their_goals(market, trading)
        alarms = named(findings_of(market, campaigns, hours))
        market, _, hours = traded(replace(HEALTHY, faults=faults_for(hours)), seed)
        found, faults = named(findings_of(market, campaigns, hours)), planted(market)
        print(
            f"Seed {seed}. Healthy: {sorted(alarms, key=str) or 'quiet'}. With faults: "
            f"{len(found & faults)} of 4 named. Missed: {sorted(faults - found, key=str)}. "
            f"Others: {sorted(found - faults, key=str)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
