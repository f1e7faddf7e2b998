"""The usual batch model: logistic regressions that are fitted anew each midnight."""

import numpy as np
import polars as pl
from scipy import sparse

from bidloop.simulator.auctions.forecasts import Forecast
from bidloop.simulator.auctions.market import CONTEXT, Market
from bidloop.simulator.delays import DelayDistribution
from bidloop_contract.arrays import Array
from bidloop_contract.durations import DAY, SECOND
from bidloop_contract.events.kinds import Kind, feature_column
from streams.frames import LogSlice

_PENALTIES = (15.0, 15.0, 60.0)  # 1 / the variance of this market's effects: as if tuned
_WINDOW_DAYS = 7
_STEPS = 8


class DailyLr(Forecast):
    """It has the same fields as bidloop, and a Gamma regression for the order's value.

    Its labels are naive: a click counts as converted if its order had arrived by the fitting.
    If `corrected`, a recent click counts by the share of the market's orders that come so soon.
    """

    def __init__(self, market: Market, crosses: bool = False, corrected: bool = False) -> None:
        super().__init__(market)
        self._delays = DelayDistribution(market.settings.delay) if corrected else None
        self._hours: list[LogSlice] = []
        context, ad = np.divmod(np.arange(self.rates[0].size), len(market.ads))
        advertisers = np.unique([own["advertiser"] for own in market.ads], return_inverse=True)[1]
        fields = [0 * ad, ad, market.owners[ad], advertisers[ad]]
        fields += [codes[context] for codes in market.codes.values()]
        self._plain = sum(field.max() + 1 for field in fields)
        if crosses:  # the campaign with each field of the context
            fields += [own * len(market.campaigns) + market.owners[ad] for own in fields[4:]]
        self._design = sparse.hstack([sparse.eye(f.max() + 1, format="csr")[f] for f in fields])

    def hear(self, hour: int, logs: LogSlice) -> None:
        self._hours = [*self._hours[1 - 24 * _WINDOW_DAYS :], logs]
        if hour % 24 < 23:
            return
        shown, clicks, orders = (pl.concat([h.frames[kind] for h in self._hours]) for kind in Kind)
        shown = shown.select("id", cell=self._cell())
        clicks, orders = shown.join(clicks, "id"), shown.join(orders, "id")
        size = self.rates[0].size
        counts = [np.bincount(rows["cell"], minlength=size) for rows in (shown, clicks, orders)]
        counts.append(np.bincount(orders["cell"], orders["value"], size))
        trials = [counts[0], np.bincount(clicks["cell"], self._maturity(clicks), size), counts[2]]
        if counts[2].any():
            heads = [self._fit(trials[at], counts[at + 1], at) for at in range(3)]
            self.believe(np.reshape(heads, self.rates.shape))

    def _maturity(self, clicks: pl.DataFrame) -> Array:
        if self._delays is None:
            return np.ones(len(clicks))
        ages = (self._hours[-1].until or 0) - clicks["time"].to_numpy()
        window = self.market.settings.conversion_days * DAY
        shares = self._delays.share_by(
            np.append(ages.clip(1, window), window) / SECOND, np.zeros(1)
        )
        return np.asarray(shares[:-1] / shares[-1] + 1e-6)

    def _cell(self) -> pl.Expr:
        cell, creatives = pl.lit(0, pl.Int64), [ad["creative"] for ad in self.market.ads]
        for name, values in (*CONTEXT.items(), ("creative", creatives)):
            code = pl.col(feature_column(name)).cast(pl.Enum(values)).to_physical()
            cell = cell * len(values) + code
        return cell

    def _fit(self, trials: Array, sums: Array, head: int) -> Array:
        """Newton's method with an L2 penalty on all but the bias. Returns each cell's mean."""
        seen, logistic = trials > 0, head < 2
        x, trials, sums = self._design.tocsr()[seen], trials[seen], sums[seen]
        penalty, weights = np.full(x.shape[1], _PENALTIES[head]), np.zeros(x.shape[1])
        penalty[self._plain :] *= 2
        mean = sums.sum() / (trials.sum() + 1)
        penalty[0], weights[0] = 1e-6, np.log(mean / (1 - mean) if logistic else mean)

        def means(design: Array) -> Array:
            odds: Array = np.exp(design @ weights)
            return odds / (1 + odds) if logistic else odds

        for _ in range(_STEPS):
            p = means(x)
            slope = trials * p - sums if logistic else (trials - sums / p) * 2.3  # 1 / its CV²
            bend = trials * p * (1 - p) if logistic else trials * 2.3
            curvature = (x.T @ x.multiply(bend[:, None])).toarray() + np.diag(penalty)
            weights -= np.linalg.solve(curvature, x.T @ slope + penalty * weights).clip(-1, 1)
        return means(self._design)
