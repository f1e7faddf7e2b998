"""Whole columns of categories in their one spelling, as `feature_text.spelled` gives it."""

from collections.abc import Iterable

import polars as pl

from bidloop_contract.events.feature_text import ENDS_IN_ZERO, PADDING, spelled, synonyms
from bidloop_contract.events.scalars import ROUNDED_ID

_ODD = f"^[{PADDING}]|[{PADDING}]$|^{ENDS_IN_ZERO}$|{ROUNDED_ID}"


class Speller:
    """For columns of text, or of lists of it. Most batches need no change, so all of a batch's
    columns are searched together."""

    def __init__(self, columns: Iterable[pl.Series], missing: tuple[str, ...]) -> None:
        items = [column.explode() if column.dtype == pl.List else column for column in columns]
        values = pl.concat([pl.Series(dtype=pl.String), *items]).unique()
        odd = values.filter(values.str.contains(_ODD) | values.is_in(list(synonyms(missing))))
        self._odd, self._missing = odd.to_list(), missing
        self._rounded = odd.filter(odd.str.contains(ROUNDED_ID)).to_list() if len(odd) else []

    def spell(self, column: pl.Series, *, name: bool = False) -> pl.Series:
        if not self._odd or not (odd := _among(column, self._odd).unique().to_list()):
            return column
        changes = {value: spelled(value, self._missing, name=name) for value in odd}
        if column.dtype == pl.List:  # an empty item keeps its place, as it does in a bidder's row
            return column.list.eval(pl.element().replace(changes))
        return column.replace({value: own or None for value, own in changes.items()})

    def rounded_in(self, column: pl.Series) -> list[str]:
        """The values that look like ids which a float has rounded."""
        return _among(column, self._rounded).unique().to_list() if self._rounded else []


def _among(column: pl.Series, values: list[str]) -> pl.Series:
    items = column.explode() if column.dtype == pl.List else column
    return items.filter(items.is_in(values))
