"""What a joiner tells the learner: rows about auctions, each at the time it falls due."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np

from bidloop_contract.arrays import (
    Array,
    Bools,
    ByteStrings,
    Float32s,
    Int8s,
    Int32s,
    Int64s,
    Records,
    UInt32s,
    UInt64s,
    pack,
)
from bidloop_contract.config.goals import VIEW_SAMPLE, GoalHead
from streams.columns import Columns, order_of
from streams.named_columns import Dtype, concatenate, taken

NEVER = -(2**62)
"""A clock before it has started."""
NOT_CONVERTED = 127
"""In `Examples.converted_in`: later than any bucket."""

_NUMBERS = (
    *("price", "incumbent_p_click", "incumbent_p_conversion"),
    *("first_value", "revenue", "earned", "lag"),
)
_UNKNOWN: dict[str, Any] = {
    **dict.fromkeys(_NUMBERS, np.float32("nan")),
    **dict.fromkeys(["observable", "clicked", "viewed"], np.False_),
    **dict.fromkeys(["converted_in", "paid_in"], np.int8(NOT_CONVERTED)),
    "bucket": np.int8(0),
    **dict.fromkeys(["version", "canary"], np.int32(0)),
    **dict.fromkeys(["currency", "head"], np.uint32(0)),
}


def head_tag(head: GoalHead) -> int:
    """What rows call a head. It follows from the name, so no other head's coming moves it."""
    return zlib.crc32(head.name.encode()) if head.goal else 0


def is_sampled(keys: Array) -> Array:
    """Which impressions stand for all in the labels of view-through."""
    sampled: Array = (keys >> np.uint64(32)) * np.uint64(VIEW_SAMPLE) >> np.uint64(32) == 0
    return sampled


class RowType(IntEnum):
    """What a row says. Rows of one instant are handled in this order."""

    IMPRESSION = 0
    """An impression arrived: score it."""
    LONE_CLICK = 1
    """A click arrived with features and no impression: score it. Its window opens."""
    CLICK = 2
    """A click joined its impression. Its window opens. It is late if the impression's label has
    gone out already."""
    CONVERSION = 3
    """A head's goal was reached, where that can be observed. Its later steps' windows open."""
    CLICK_LABEL = 4
    """An impression's window closed."""
    BUCKET = 5
    """One of a head's delay buckets closed. The last one closes its window."""
    VIEW_REVENUE = 6
    """As BUCKET, after a view-through conversion. It tells only of revenue."""


@dataclass(frozen=True)
class Examples(Columns):
    """Rows in the order of `due`, then `row_type`, then `key`."""

    due: Int64s
    row_type: Int8s
    key: UInt64s
    """The 64-bit hash of the auction's id."""
    opened: Int64s
    """When the window that the row is about opened: on a head's rows that of its parent event,
    and otherwise the impression's or the lone click's."""
    time: Int64s
    """When the impression, or the click that stands alone, happened."""
    features: Records
    """Records, as `streams.features` describes them."""
    observable: Bools
    """On rows that open a click, whether its conversions can be observed."""

    # On scored rows. A number that is unknown is NaN.
    id: ByteStrings
    """As bytes, if the joiner was asked to keep ids."""
    texts: Records
    """Records with the values of some features, as bytes."""
    price: Float32s
    version: Int32s
    """The one that the bidder says it scored with, or 0."""
    canary: Int32s
    """N if version N was on trial and scored it, −N if another did, and otherwise 0."""
    incumbent_p_click: Float32s
    incumbent_p_conversion: Float32s

    # Labels.
    head: UInt32s
    """On the rows about a goal, the `head_tag`."""
    viewed: Bools
    """On those, whether the funnel began with an impression that had no click."""
    clicked: Bools
    """True on CLICK rows, and on the CLICK_LABEL rows of clicked impressions."""
    bucket: Int8s
    """On BUCKET and CONVERSION rows, which bucket."""
    converted_in: Int8s
    """On BUCKET rows, the bucket in which the first order arrived, or NOT_CONVERTED."""
    paid_in: Int8s
    """Likewise, of the first order with a value above 0."""
    first_value: Float32s
    """On BUCKET rows, that order's value, or 0 if the conversion was free and nothing has been
    paid since. On CONVERSION rows, the conversion's own."""
    revenue: Float32s
    """At the last bucket, net revenue."""
    earned: Float32s
    """At any bucket, the net revenue that arrived in it."""
    lag: Float32s
    """On CONVERSION rows, the seconds that the order took to arrive."""
    currency: UInt32s
    """The first letters of the currency of the row's money, or 0 for the service's own."""

    @classmethod
    def of(cls, row_type: RowType, due: Array, **known: Array) -> Self:
        """Rows of one type. Columns that say nothing of it can be left out."""
        for name, unknown in _UNKNOWN.items():
            given = known.get(name)
            known[name] = unknown.repeat(len(due)) if given is None else given.astype(unknown.dtype)
        known.setdefault("id", np.zeros(len(due), "S1"))
        return cls(due=due, row_type=np.full(len(due), row_type, np.int8), **known)

    @classmethod
    def none(cls, features: Dtype, texts: Sequence[str]) -> Self:
        times = np.empty(0, np.int64)
        known = {"key": np.empty(0, np.uint64), "opened": times, "time": times}
        known["texts"] = np.empty(0, [(name, "S1") for name in texts])
        return cls.of(RowType.IMPRESSION, times, features=np.empty(0, features), **known)

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        """The rows of all parts, sorted. A column at a time, which takes less memory."""
        filled = [vars(part) for part in parts if len(part)] or [vars(parts[0])]

        def column(name: str) -> Array:
            return concatenate([part[name] for part in filled])

        order = order_of(column("due"), column("row_type"), column("key"))
        return cls(**{name: taken(column(name), order) for name in filled[0]})


@dataclass(frozen=True)
class ExampleBatch:
    """A stretch of one joiner's output.

    The rows of a joiner are a pure function of its inputs and are numbered from 0, so a reader
    can drop what it has seen and notice a gap, however the rows were cut into batches.
    """

    partition: int
    first: int
    """The number of the first row."""
    clock: int
    """No later row of this joiner is due at or before this time."""
    examples: Examples
    config: int = 0
    """The number of the service's config under which the rows were made."""

    def split(self, max_rows: int) -> list["ExampleBatch"]:
        """The same rows in batches of at most `max_rows`."""
        rows, batches = self.examples, []
        for start in range(0, max(len(rows), 1), max_rows):
            end = start + max_rows
            clock = int(rows.due[end]) - 1 if end < len(rows) else self.clock
            batches.append(
                replace(self, first=self.first + start, clock=clock, examples=rows[start:end])
            )
        return batches

    def to_bytes(self) -> bytes:
        """`state.migrations.read_example_batch` reads these."""
        return pack(self.examples.arrays(), [self.partition, self.first, self.clock, self.config])
