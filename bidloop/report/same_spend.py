"""What each model would have bought for the same money, among the auctions that were won."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from bidloop.report.outcomes import Array, Rows, select
from bidloop.report.scorecard import INCUMBENT, ONLINE, Json
from online_models.metrics import Z_95, ScoreBins

SHARES = (0.25, 0.5, 0.75)
_LEAST_PRICE = 1e-12


def same_spend(
    factors: Mapping[str, Sequence[str]],
    auctions: Callable[[], Iterable[Rows]],
    conversions: Iterable[Rows],
) -> Json | None:
    """Each model buys the auctions with the most predicted conversions for their price.

    `factors` has the columns whose product is each model's prediction. Rows also have `price`, and
    a conversion its `earned`. A third model is left out unless it predicted all that both did.
    """
    count, covered = 0, dict.fromkeys(factors, 0)
    for rows in auctions():
        count += len(rows["price"])
        both = _scores(rows, factors[ONLINE]) + _scores(rows, factors[INCUMBENT])
        for model, own in factors.items():
            covered[model] += int((~np.isnan(both + _scores(rows, own))).sum())
    if 2 * covered[ONLINE] < max(count, 1):
        return None
    models = {model: own for model, own in factors.items() if covered[model] == covered[ONLINE]}

    def shared(rows: Rows) -> Rows:
        scores = {model: _scores(rows, own) for model, own in models.items()}
        return select(rows | scores, ~np.isnan(sum(scores.values())))

    spend = {model: ScoreBins(1) for model in models}
    for rows in map(shared, auctions()):
        for model, bins in spend.items():
            bins.add(rows[model], rows["price"])
    total = float(spend[ONLINE].sums.sum())
    converted = [shared(rows) for rows in conversions]
    if total <= 0 or not sum(len(rows["price"]) for rows in converted):
        return None
    rows = {name: np.concatenate([part[name] for part in converted]) for name in converted[0]}
    gains = {"conversions": np.ones(len(rows["price"])), "revenue": np.nan_to_num(rows["earned"])}

    def at(share: float) -> Json:
        bought = {m: _bought(bins, share * total)[bins.of(rows[m])] for m, bins in spend.items()}
        figures = {
            model: {
                name: _against(own * gain, bought[INCUMBENT] * gain)
                for name, gain in gains.items()
                if gain.any()
            }
            for model, own in bought.items()
        }
        return {"share": share, "spend": share * total, "models": figures}

    return {
        "rows": int(spend[ONLINE].rows.sum()),
        "spend": total,
        "by_clicks_alone": not any("conversion" in name for name in factors[INCUMBENT]),
        "budgets": [at(share) for share in SHARES],
    }


def _scores(rows: Rows, factors: Sequence[str]) -> Array:
    product = np.prod([rows[name] for name in factors], axis=0)
    scores: Array = product / np.maximum(rows["price"], _LEAST_PRICE)
    return scores


def _bought(spend: ScoreBins, budget: float) -> Array:
    """The share of each bin that the budget pays for, from the highest down."""
    costs = spend.sums[0]
    left = budget - (costs[::-1].cumsum()[::-1] - costs)
    shares: Array = np.clip(left / np.maximum(costs, 1e-300), 0, 1)
    return shares


def _against(own: Array, theirs: Array) -> Json:
    """Only what one buys and the other does not makes a difference, and has luck in it."""
    total, base = float(own.sum()), float(theirs.sum())
    if base <= 0:
        return {"total": total, "gain": None, "margin": None}
    spread = np.linalg.norm(own - total / base * theirs)
    return {"total": total, "gain": total / base - 1, "margin": float(Z_95 * spread / base)}
