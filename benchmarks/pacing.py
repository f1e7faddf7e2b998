"""Simulated days of first-price auctions, bid on by three bidders of which one crashes twice.

Traffic swings threefold, and the bidders are not told so. Predictions are taken to be right, so the
cost per conversion is that per expected conversion.
"""

import argparse
from dataclasses import dataclass

import numpy as np

from bidloop.bidder import MemoryLedger, Pacer

DAY_S = 86_400
TARGET_CPA = 20.0
SHADE = 0.6


@dataclass
class Day:
    spent: float
    """As a share of the budget."""
    cpa: float
    """As a share of the target."""
    conversions: float
    by_quarter: np.ndarray


def run_day(
    seed, budget_share, auctions=50_000, peak_hour=20, crashes=(0.3, 0.7), sync_s=60, bid_ratio=1
):
    """The budget is `budget_share` of what bidding the whole value on everything would cost."""
    random = np.random.default_rng(seed)
    seconds = np.arange(DAY_S)
    traffic = 2 + np.cos(2 * np.pi * (seconds / DAY_S - peak_hour / 24))
    times = np.sort(random.choice(seconds, auctions, p=traffic / traffic.sum()))
    conversions = 1e-4 * random.lognormal(0, 0.8, auctions)
    values = TARGET_CPA * conversions
    prices = 0.002 * (values / 0.002) ** 0.4 * random.lognormal(0, 0.6, auctions)
    budget, ledger = budget_share * values[values >= prices].sum(), MemoryLedger()
    pacers = [Pacer(ledger, "shoes", budget, 0, DAY_S) for _ in range(3)]
    costs, sync_at, crashes = np.zeros(auctions), 0, [share * DAY_S for share in crashes]
    for at, (now, value, price) in enumerate(np.column_stack([times, values, prices]).tolist()):
        if crashes and now > crashes[0]:
            pacers[0], crashes = Pacer(ledger, "shoes", budget, 0, DAY_S), crashes[1:]
        if now >= sync_at:
            sync_at = now + sync_s
            for pacer in pacers:
                pacer.sync(now)
        pacer = pacers[at % 3]
        bid = min(SHADE * pacer.multiplier, bid_ratio) * value
        if pacer.reserve(str(at), bid, now):
            costs[at] = cost = bid * (bid >= price)
            pacer.settle(str(at), cost, value)
    bought = conversions[costs > 0].sum()
    by_quarter = np.bincount(times * 4 // DAY_S, costs) / budget
    return Day(costs.sum() / budget, costs.sum() / bought / TARGET_CPA, bought, by_quarter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    seeds = range(parser.parse_args().seeds)
    for share, ratio in ((0.02, 1), (0.2, 1), (0.5, 1), (0.8, 1), (0.9, 1), (1.5, 1), (1.5, 2)):
        days = [run_day(seed, share, peak_hour=4 * seed, bid_ratio=ratio) for seed in seeds]
        spent, cpa = [day.spent for day in days], [day.cpa for day in days]
        print(
            f"A budget of {share:.0%} of the supply, max_bid_ratio {ratio}: {min(spent):.1%} to "
            f"{max(spent):.1%} spent, at {min(cpa):.0%} to {max(cpa):.0%} of the target CPA, for "
            f"{np.mean([day.conversions for day in days]):.2f} conversions",
            flush=True,
        )


if __name__ == "__main__":
    main()
