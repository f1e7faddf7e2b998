"""What a joiner tells the learner: facts about auctions, each at the time it falls due."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from bidloop_contract.arrays import Array, pack
from streams.columns import Columns, order_of

NEVER = -(2**62)
"""A clock before it has started."""
NOT_CONVERTED = 127
"""In `Examples.outcome`: later than any bucket."""


class Fact(IntEnum):
    """What a row says. Rows of one instant are handled in this order."""

    IMPRESSION = 0
    """An impression arrived: score it."""
    LONE_CLICK = 1
    """A click arrived with features and no impression: score it. Its window opens."""
    CLICK = 2
    """A click joined its impression. Its window opens. It is late if the impression's label has
    gone out already."""
    CONVERSION = 3
    """The first order of a click that can be observed arrived."""
    CLICK_LABEL = 4
    """An impression's window closed."""
    BUCKET = 5
    """One of a click's delay buckets closed. The last one closes its window."""


@dataclass(frozen=True)
class Examples(Columns):
    """Rows in the order of `due`, then `fact`, then `key`."""

    due: Array
    fact: Array
    key: Array
    """The 64-bit hash of the auction's id."""
    opened: Array
    """When the window that the row is about opened: on CONVERSION and BUCKET rows the click's,
    and otherwise the impression's or the lone click's."""
    time: Array
    """When the impression, or the click that stands alone, happened."""
    codes: Array
    """[n, C] uint32: the features, as `online_models.layout.Layout` arranges them."""
    bucket: Array
    """On BUCKET and CONVERSION rows, which bucket."""
    outcome: Array
    """On CLICK_LABEL rows, 1 if clicked. On BUCKET rows, the bucket in which the first order
    arrived, or NOT_CONVERTED. On rows that open a click, 1 if its conversions can be observed."""
    paid_in: Array
    """On BUCKET rows, the bucket of the first order with a value above 0, or NOT_CONVERTED."""
    amounts: Array
    """[n, 2] float32, NaN where unknown. On BUCKET rows, that order's value (0 if the conversion
    was free and nothing has been paid since) and, at the last bucket, net revenue. On scored rows,
    the incumbent model's p_click and p_conversion. On CONVERSION rows, the seconds that the order
    took to arrive, and its value."""
    currency: Array
    """uint32: the first letters of the currency of the row's money, or 0 for the service's own."""
    logged: Array
    """[n, 2] float32. On scored rows, the price (NaN if unknown) and the canary mark: N if version
    N was on trial and scored it, −N if another did, and otherwise 0."""
    id: Array
    """On scored rows, the id as bytes, if the joiner was asked to keep ids."""
    names: Array
    """[n, E] bytes. On scored rows, the values of the exact fields."""
    publisher: Array
    """On scored rows, the publisher as bytes, by which an alarm names it."""

    @classmethod
    def of(cls, fact: Fact, due: Array, **known: Array) -> Self:
        """Rows of one fact. Columns that say nothing of it can be left out."""
        count = len(due)
        columns: dict[str, Array] = {
            "bucket": np.zeros(count, np.int8),
            "outcome": np.zeros(count, np.int8),
            "paid_in": np.full(count, NOT_CONVERTED, np.int8),
            "amounts": np.full((count, 2), np.nan, np.float32),
            "currency": np.zeros(count, np.uint32),
            "logged": nothing_logged(count),
        }
        given = {name: known[name].astype(a.dtype) for name, a in columns.items() if name in known}
        columns |= dict.fromkeys(["id", "publisher"], np.zeros(count, "S1")) | known | given
        return cls(due=due, fact=np.full(count, fact, np.int8), **columns)

    @classmethod
    def none(cls, code_width: int, exact_fields: int) -> Self:
        times = np.empty(0, np.int64)
        codes, names = np.empty((0, code_width), np.uint32), np.empty((0, exact_fields), "S1")
        known = {"key": np.empty(0, np.uint64), "opened": times, "time": times}
        return cls.of(Fact.IMPRESSION, times, codes=codes, names=names, **known)

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        """The rows of all parts, sorted."""
        return cls.concat(parts).sorted()

    def sorted(self) -> Self:
        return self[order_of(self.due, self.fact, self.key)]


def nothing_logged(count: int) -> Array:
    logged = np.zeros((count, 2), np.float32)
    logged[:, 0] = np.nan
    return logged


@dataclass(frozen=True)
class Parcel:
    """A stretch of one joiner's output.

    The rows of a joiner are a pure function of its inputs and are numbered from 0, so a reader
    can drop what it has seen and notice a gap, however the rows were cut into parcels.
    """

    partition: int
    first: int
    """The number of the first row."""
    clock: int
    """No later row of this joiner is due at or before this time."""
    examples: Examples

    def split(self, max_rows: int) -> list["Parcel"]:
        """The same rows in parcels of at most `max_rows`."""
        rows, parcels = self.examples, []
        for start in range(0, max(len(rows), 1), max_rows):
            end = start + max_rows
            clock = int(rows.due[end]) - 1 if end < len(rows) else self.clock
            parcels.append(Parcel(self.partition, self.first + start, clock, rows[start:end]))
        return parcels

    def to_bytes(self) -> bytes:
        """`state.migrations.read_parcel` reads these."""
        return pack(self.examples.arrays(), [self.partition, self.first, self.clock])
