"""CPA and ROAS at equal spend in the simulated market, against two baselines and an oracle.

The targets are so loose that every policy spends its budgets. Intervals are 95%, over seeds, and
paired, since all policies meet the same visits. The first conversion window is not judged.
`--part slow` has delays of days and rates that drift, as the real logs do.
`--part learning` and `--part buying` switch parts off in a smaller market, the latter under the
oracle's predictions so that no luck in learning blurs them. `--part goal` tightens the targets,
and `--part start` halves them again.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats

from bidloop.simulator.auctions import POLICIES, Market, MarketSettings, Policy, run_policy

MARKET = MarketSettings(target_cpa=8)
SMALLER = replace(MARKET, days=5, visits_a_day=900, lot=400, users=1400, slots=4, conversion_days=2)
SLOW = replace(SMALLER, days=10, conversion_days=5, delay="slow", tide=0.2)
OURS, ORACLE = POLICIES["bidloop"], POLICIES["oracle"]
PARTS = {
    "policies": POLICIES | {"daily LR with crosses": Policy("daily LR", crosses=True)},
    "slow": {
        "daily LR with crosses": Policy("daily LR", crosses=True),
        "the same, corrected for delays": Policy("corrected LR", crosses=True),
        "bidloop": OURS,
        "oracle": ORACLE,
    },
    "learning": {
        "bidloop": OURS,
        "no crosses": replace(OURS, crosses=False),
        "naive labels": replace(OURS, delay="naive"),
        "a version a day": replace(OURS, every="1d"),
        "no creative exploration": replace(OURS, exploring=False),
    },
    "buying": {
        "oracle": ORACLE,
        "no shading": replace(ORACLE, shading=False),
        "no pacing": replace(ORACLE, pacing=False),
        "no choice of route": replace(ORACLE, routing=False),
        "no frequency cap": replace(ORACLE, capping=False),
    },
}


def measured(settings, name, policy, seed, kept):
    """Spent, CPA and ROAS. `kept` is a folder that spares a run that has been made."""
    file = kept and kept / f"{settings.days} days-{name}-{seed}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    figures = run_policy(Market(settings, seed), policy).figures(settings.conversion_days)
    if file:
        file.write_text(json.dumps(figures))
    return figures


def interval(values, spec):
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else np.nan
    return f"{np.mean(values):{spec}} ± {half:{spec.lstrip('+')}}"


def compare(settings, policies, seeds, kept):
    runs = [
        {name: measured(settings, name, p, seed, kept) for name, p in policies.items()}
        for seed in seeds
    ]
    tables = {name: np.array([run[name] for run in runs]).T for name in policies}
    whole = "bidloop" if "bidloop" in tables else "oracle"
    print(f"| Policy | Spent | CPA | against {whole} | ROAS | against {whole} |")
    for name, (spent, cpa, roas) in tables.items():
        _, our_cpa, our_roas = tables[whole]
        cells = [f"{spent.mean():.1%}", interval(cpa, ".3f"), interval(cpa / our_cpa - 1, "+.1%")]
        cells += [interval(roas, ".1f"), interval(roas / our_roas - 1, "+.1%")]
        print(f"| {name} | {' | '.join(cells)} |")
    for name in ("daily LR", "daily LR with crosses") if "daily LR" in tables else ():
        low, own, high = (tables[key][1:] for key in (name, "bidloop", "oracle"))
        closed = (own - low) / (high - low)
        print(
            f"From the {name} to the oracle, bidloop closes {interval(closed[0], '.0%')} in "
            f"CPA, and {interval(closed[1], '.0%')} in ROAS"
        )


def land_on_goals(seeds):
    """Budgets beyond the supply, so that the goal is what holds each campaign back."""
    for seed in seeds:
        market = Market(replace(SMALLER, target_cpa=2, budget=10, turnover=False), seed)
        trading = run_policy(market, OURS)
        spend, conversions, revenue = trading.totals(SMALLER.conversion_days)
        shares = [
            f"{spend[at] / (c.worth * (conversions if c.measure == 'CPA' else revenue)[at]):.0%} "
            f"({spend[at] / spend.sum():.0%})"
            for at, c in enumerate(market.campaigns)
            if spend[at]
        ]
        print(f"Seed {seed}: cost over goal (share of the spend): {', '.join(shares)}", flush=True)


def start_without_logs(seeds):
    """Targets so tight that the first guesses win nothing. Amounts are shares of a daily budget."""
    settings = replace(SMALLER, target_cpa=1, budget=1, turnover=False, slots=6, days=8)
    print("| Seed | Spent in the last 3 days: oracle | bidloop | without learning bids", end=" ")
    print("| Gained a day: oracle | bidloop | bidloop's worst day |")
    for seed in seeds:
        spent, gained = [], []
        for policy in (ORACLE, OURS, replace(OURS, learning=False)):
            trading = run_policy(market := Market(settings, seed), policy)
            by_cpa = [campaign.measure == "CPA" for campaign in market.campaigns]
            bought = np.where(by_cpa, trading.conversions, trading.revenue)
            worth, budget = [c.worth for c in market.campaigns], market.campaigns[0].daily_budget
            spent.append(trading.spend[-3:].mean(axis=0) / budget)
            gained.append((bought * worth - trading.spend) / budget)
        columns = [*spent, gained[0].mean(axis=0), gained[1].mean(axis=0), gained[1].min(axis=0)]
        for row in zip(*columns, strict=True):
            print(f"| {seed} | {' | '.join(f'{share:.1%}' for share in row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=[*PARTS, "goal", "start"], default="policies")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--keep", type=Path, help="a folder for results, to stop and go on")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    if options.part == "goal":
        land_on_goals(options.seeds)
    elif options.part == "start":
        start_without_logs(options.seeds)
    else:
        settings = {"policies": MARKET, "slow": SLOW}.get(options.part, SMALLER)
        compare(settings, PARTS[options.part], options.seeds, options.keep)


if __name__ == "__main__":
    main()
