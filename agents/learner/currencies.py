"""Money in several currencies, where the config gives no rates: only one currency counts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from agents.learner.feedback import is_scored
from bidloop_contract.arrays import Array
from streams.examples import NOT_CONVERTED, Examples, RowType

_MOST_NAMED = 10


class Currencies:
    """Prices and values each keep to the first currency that they name."""

    def __init__(self) -> None:
        self._seen: dict[str, list[int]] = {"price": [], "value": []}

    def screen(self, rows: Examples) -> Examples:
        """The rows, with any amount in another currency unknown."""
        if not rows.currency.any():
            return rows
        priced = is_scored(rows)
        worth = np.where(rows.row_type == RowType.CONVERSION, rows.first_value, rows.revenue)
        prices = self._foreign("price", rows.currency * (priced & (rows.price > 0)))
        values = self._foreign("value", rows.currency * (~priced & (worth != 0)))
        return replace(
            rows,
            price=np.where(prices, np.nan, rows.price),
            first_value=np.where(values, np.nan, rows.first_value),
            revenue=np.where(values, np.nan, rows.revenue),
            earned=np.where(values, np.nan, rows.earned),
            paid_in=np.where(values, np.int8(NOT_CONVERTED), rows.paid_in),
        )

    def problems(self) -> list[str]:
        return [
            f"Some {kind}s are in {', '.join(names[1:])}, and only those in {names[0]} are used. "
            "Give their rates under [currencies]."
            for kind, codes in self._seen.items()
            if len(names := [_name(code) for code in codes]) > 1
        ]

    def state(self) -> dict[str, Any]:
        return self._seen

    def restore(self, state: Mapping[str, Any]) -> None:
        self._seen = dict(state)

    def _foreign(self, kind: str, codes: Array) -> Array:
        named, seen = codes[codes != 0], self._seen[kind]
        found = named[np.sort(np.unique(named, return_index=True)[1])].tolist()
        seen[:] = list(dict.fromkeys([*seen, *found]))[:_MOST_NAMED]
        foreign: Array = (codes != 0) & (codes != next(iter(seen), 0))
        return foreign


def _name(code: int) -> str:
    return code.to_bytes(4, "little").rstrip(b"\0").decode(errors="replace")
