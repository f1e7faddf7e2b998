"""Shading against real prices: iPinYou's campaign 1458, each price taken as the one to beat.

Values are log-normal around 1.5 times the mean price. Surplus over the second half is given as a
share of what the best bid for each value, chosen in hindsight, would have earned.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from bidloop.bidder import Shader


def earn(shader, prices, values, contexts=None, tell=lambda won: False):
    """Each auction's surplus. `tell` says, from the outcome, whether the price is made known."""
    surplus = np.zeros(len(prices))
    for at, (price, value) in enumerate(zip(prices.tolist(), values.tolist(), strict=True)):
        context = contexts[at] if contexts else {}
        bid = shader.bid(context, value)
        won = bid >= price
        shader.learn(context, bid, won, price if tell(won) else None)
        surplus[at] = (value - bid) * won
    return surplus


def best_in_hindsight(prices, values):
    """The surplus of bidding, for each value, the price that is best against all these prices."""
    bids, counts = np.unique(prices, return_counts=True)
    wins = counts.cumsum() / len(prices)
    parts = np.array_split(values, len(values) // 1000 + 1)
    return sum(((part[:, None] - bids) * wins).max(axis=1).clip(0).sum() for part in parts)


def best_fixed_factor(prices, values):
    factors = np.arange(0.2, 1, 0.01)
    return max((values * (1 - factor) * (values * factor >= prices)).sum() for factor in factors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds 1458.train.txt and 1458.test.txt")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--spread", type=float, default=0.5, help="of the values' logarithm")
    parser.add_argument("--prices", action="store_true", help="tell the minimum to win too")
    options = parser.parse_args()
    files = (options.folder / f"1458.{part}.txt" for part in ("train", "test"))
    prices = np.concatenate([np.loadtxt(file, usecols=1) for file in files])
    late = slice(len(prices) // 2, None)
    for seed in options.seeds:
        noise = np.random.default_rng(seed).lognormal(0, options.spread, len(prices))
        values, start = 1.5 * prices.mean() * noise, time.process_time()
        surplus = earn(Shader(), prices, values, tell=lambda _: options.prices)
        micros = (time.process_time() - start) / len(prices) * 1e6
        best = best_in_hindsight(prices[late], values[late])
        print(
            f"Seed {seed}: shading earns {surplus[late].sum() / best:.1%}, the best "
            f"fixed factor {best_fixed_factor(prices[late], values[late]) / best:.1%}. "
            f"{micros:.0f} µs to bid and learn",
            flush=True,
        )


if __name__ == "__main__":
    main()
