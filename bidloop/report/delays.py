"""When conversions arrive, and whether the model foresaw how many by each bucket's edge."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bidloop.report.outcomes import Array, Rows, select
from bidloop.report.scorecard import Json, describe
from online_models.metrics import Calibration

_CURVES = 4
_FEWEST_FOR_A_CURVE = 30


class Delays:
    """Counts by bucket.

    The model only guesses at a bucket that has never closed, so it is judged at an edge only
    on the clicks that it scored after that edge first closed. Those clicks are called settled.
    """

    def __init__(self, buckets: int) -> None:
        self._count = buckets
        self.closed = np.zeros(self._count, np.int64)
        self.settled = np.zeros((3, self._count))
        """By edge: clicks, predicted conversions and actual ones."""
        self._life_table: Array = np.zeros((2, self._count), np.int64)

    def add(self, rows: Rows) -> None:
        bucket, converted = rows["bucket"].astype(np.intp), rows["converted"]
        self.closed += np.bincount(bucket, minlength=self._count)

        is_settled = rows["settled"] & ~np.isnan(rows["p_by_now"])
        settled = select({"at": bucket, "p": rows["p_by_now"], "label": converted}, is_settled)
        for sums, weights in zip(self.settled, (None, settled["p"], settled["label"]), strict=True):
            sums += np.bincount(settled["at"], weights, self._count)

        cells, here = rows["campaign"] * self._count + bucket, rows["converted_now"]
        known = self._life_table.shape[1]
        size = max(known, (int(rows["campaign"].max()) + 1) * self._count)
        table = np.array(
            [np.bincount(cells[part], None, size) for part in (~converted | here, here)]
        )
        table[:, :known] += self._life_table
        self._life_table = table

    def result(self, edges: Sequence[str], campaigns: Sequence[str | None]) -> Json:
        at_risk, arrived = self._life_table.reshape(2, -1, self._count)
        totals = arrived.sum(axis=1)
        by_size = sorted(range(1, len(totals)), key=lambda code: (-totals[code], campaigns[code]))
        largest = by_size[:_CURVES]
        shares = _converted_by(at_risk.sum(axis=0), arrived.sum(axis=0))
        return {
            "edges": [
                {
                    "edge": edge,
                    "closed": int(closed),
                    "conversions": int(conversions),
                    "converted_by": share,
                    "settled": describe(Calibration(int(rows), float(predicted), int(actual))),
                }
                for edge, closed, conversions, share, (rows, predicted, actual) in zip(
                    edges, self.closed, arrived.sum(axis=0), shares, self.settled.T, strict=False
                )
            ],
            "campaigns": [
                {"name": campaigns[code], "converted_by": curve}
                for code in largest
                if totals[code] >= _FEWEST_FOR_A_CURVE
                and len(curve := _converted_by(at_risk[code], arrived[code])) == len(shares)
            ],
        }


def _converted_by(at_risk: Array, arrived: Array) -> list[Any]:
    """The share of clicks converted by each edge: 1 − Π(1 − arrived / at risk), as in a life table.

    Every closed bucket counts, also those of clicks whose window is still open.
    """
    reached = int(np.cumprod(at_risk > 0).sum())
    return list(map(float, 1 - np.cumprod(1 - arrived[:reached] / at_risk[:reached])))
