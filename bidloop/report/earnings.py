"""Money: predicted against actual revenue, and what each way of ranking auctions would earn."""

from typing import Literal

import numpy as np

from bidloop.report.outcomes import Array, Rows, select
from bidloop.report.scorecard import ONLINE, Json
from online_models.metrics import Z_95, Mean, ScoreBins

Earned = Literal["revenue", "first_value", "conversions"]

SHARES = np.linspace(0, 1, 51)
"""The shares of traffic, best first, at which earnings are read off."""


class Revenue:
    """Over clicks with closed windows. An order of unknown value is left out of both sums."""

    def __init__(self) -> None:
        self._error = Mean()
        self._actual, self._largest = 0.0, 0.0
        self._orders, self._unknown = 0, 0
        self._predicted_value = 0.0

    def add(self, rows: Rows) -> None:
        rows = select(rows, ~np.isnan(rows["value"] * rows[ONLINE]))
        label, value = rows["label"], rows["value"].astype(np.float64)
        unknown = label & np.isnan(rows["revenue"])
        known = label & ~unknown
        actual = np.where(known, rows["revenue"], 0).astype(np.float64)
        self._error.add((rows[ONLINE] - unknown) * value - actual)
        self._actual += float(actual.sum())
        self._largest = max(self._largest, float(actual.max(initial=0)))
        self._orders += int(known.sum())
        self._unknown += int(unknown.sum())
        self._predicted_value += float(value[known].sum())

    def result(self) -> Json | None:
        if self._actual <= 0 or self._error.count < 2:
            return None
        ratio = 1 + self._error.total / self._actual
        # The error is in the denominator, so the interval is even on a log scale.
        reach = Z_95 * self._error.standard_error * self._error.count / self._actual
        return {
            "actual": self._actual,
            "predicted": self._actual + self._error.total,
            "ratio": ratio,
            "ratio_interval": [ratio * float(np.exp(side * min(reach, 10))) for side in (-1, 1)],
            "converting_clicks": self._orders,
            "unknown_values": self._unknown,
            "value_ratio": self._predicted_value / self._actual,
            "largest_share": self._largest / self._actual,
        }


class Ranking:
    """The share of all earnings that falls on the best-scored share of the traffic.

    Traffic and earnings are binned by score apart, so they need no join.
    """

    def __init__(self, earned: Earned, with_clicks: bool) -> None:
        self._earned, self._with_clicks = earned, with_clicks
        names = ("expected_value", "click_rate") if with_clicks else ("expected_value",)
        self._traffic = {name: ScoreBins(0) for name in names}
        self._earnings = {name: ScoreBins(1) for name in names}
        self._conversions = 0

    @property
    def columns(self) -> list[str]:
        """The predictions whose product is the expected value."""
        needed = {"p_click": self._with_clicks, "value": self._earned != "conversions"}
        return ["p_conversion", *(name for name in needed if needed[name])]

    def add_traffic(self, rows: Rows) -> None:
        for name, scores in self._scores(rows)[0].items():
            self._traffic[name].add(scores)

    def add_clicks(self, rows: Rows) -> None:
        rows = select(rows, rows["label"])
        earned = rows["label"] if self._earned == "conversions" else rows[self._earned]
        by_name, scored = self._scores(rows)
        self._conversions += int(scored.sum())
        for name, scores in by_name.items():
            self._earnings[name].add(scores, np.nan_to_num(earned[scored].astype(np.float64)))

    def result(self) -> Json | None:
        traffic = int(self._traffic["expected_value"].rows.sum())
        total = float(self._earnings["expected_value"].sums.sum())
        if not traffic or total <= 0:
            return None
        result = {
            "earned": self._earned,
            "rows": traffic,
            "conversions": self._conversions,
            "total": total,
            "shares": SHARES.round(2).tolist(),
        }
        for name, bins in self._traffic.items():
            used = np.flatnonzero(bins.rows)[::-1]
            bought = np.append(0, bins.rows[used].cumsum()) / traffic
            earned = np.append(0, self._earnings[name].sums[0, ::-1].cumsum()[::-1][used]) / total
            result[name] = np.interp(SHARES, bought, earned).round(5).tolist()
        return result

    def _scores(self, rows: Rows) -> tuple[dict[str, Array], Array]:
        expected = rows["p_conversion"]
        for name in self.columns[1:]:
            expected = expected * rows[name]
        scores, scored = {"expected_value": expected}, ~np.isnan(expected)
        if self._with_clicks:
            scores["click_rate"] = rows["p_click"]
        return select(scores, scored), scored
