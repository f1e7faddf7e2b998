"""Decoded events as columns: what log readers and topic decoders hand to the joiner.

A frame holds events of one kind, in log order. `id`, `time` and `received` are always there and
never null, but for the `id` of a conversion that has yet to be attributed by its user. Any other
column may be absent, which means null in every row.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.events.kinds import FeatureNames, Kind, feature_column

INLINE_BYTES = 12


class Reason(StrEnum):
    """Why an event was dropped."""

    INVALID = "invalid"
    FUTURE = "future"
    DUPLICATE = "duplicate"
    UNMATCHED = "unmatched"
    OUTSIDE_WINDOW = "outside_window"


EVENT_SCHEMA: Mapping[str, pl.DataType] = {
    "id": pl.String(),
    "time": pl.Int64(),  # epoch microseconds, like every time
    "received": pl.Int64(),
    "campaign": pl.String(),
    "user": pl.String(),
    "price": pl.Float64(),
    "dwell_ms": pl.Float64(),
    "observable": pl.Boolean(),  # null is true
    "event_id": pl.String(),
    "event": pl.String(),
    "value": pl.Float64(),  # finite, or null where unknown
    "currency": pl.String(),  # of `value` or `price`, in upper case. Null once it is converted
    "incumbent_p_click": pl.Float64(),  # what the model in use today predicted, 0 to 1
    "incumbent_p_conversion": pl.Float64(),
    "canary": pl.Float64(),  # the version on trial at the time
    "version": pl.Float64(),  # the one that scored it
    "signals": pl.String(),  # the pseudonyms of its login and signals, as `token` spells them
    "consent": pl.Boolean(),  # null is true
    "has_features": pl.Boolean(),  # on clicks: it can stand alone. Null is false
}

DERIVED_SCHEMA: Mapping[str, pl.DataType] = {
    "pseudonym": pl.UInt64(),  # in place of `user` and `consent`
    "key": pl.UInt64(),  # on an attributed conversion, the hash of its auction's id
    "credit": pl.Int8(),  # on such a conversion, a `streams.activity.Credit`
}
"""Columns that bidloop's own stages add."""


def slot_column(name: str) -> str:
    """The column that replaces a personal feature's text: UInt32 codes, or lists of them."""
    return f"slots.{name}"


def feature_schema(names: FeatureNames) -> dict[str, pl.DataType]:
    """The frame columns that hold these features."""
    return (
        {feature_column(name): pl.String() for name in names.categorical}
        | {feature_column(name): pl.Float32() for name in names.numeric}
        | {feature_column(name): pl.List(pl.String) for name in names.multi_valued}
    )


def text_views(texts: pl.Series) -> Array:
    """Arrow's views, uint32 [n, 4]: a length, then up to INLINE_BYTES of text, padded with 0."""
    array = _as_arrow(texts, pl.CompatLevel.newest())
    views = np.frombuffer(array.buffers()[1] or b"", np.uint32).reshape(-1, 4)
    views.flags.writeable = False
    return views[array.offset :][: len(array)]


def text_buffers(texts: pl.Series) -> tuple[Array, Array]:
    """Arrow's offsets and UTF-8 bytes."""
    array = _as_arrow(texts, pl.CompatLevel.oldest())
    _, offset_bytes, text_bytes = array.buffers()
    offsets = np.frombuffer(offset_bytes, np.int64)[array.offset :][: len(array) + 1]
    data = np.frombuffer(text_bytes or b"", np.uint8)
    offsets.flags.writeable = data.flags.writeable = False
    return offsets, data


def _as_arrow(texts: pl.Series, level: pl.CompatLevel) -> Any:
    """Null is the empty text."""
    texts = texts.cast(pl.String).fill_null("") if texts.null_count() else texts
    return texts.rechunk().to_arrow(compat_level=level)


@dataclass(frozen=True)
class Rejection:
    """A record that never became an event. It never quotes the record, which may be personal."""

    kind: Kind
    reason: Reason
    source: str
    """A file's name, or a topic and partition."""
    position: int
    """The line in the file, counted from 1, or the offset in the partition."""
    problem: str
    """Which field is wrong and how, such as 'column "time" is not a time'."""


@dataclass(frozen=True)
class LogSlice:
    """The next stretch of the logs. Each frame is sorted by `received`, ties in log order."""

    frames: Mapping[Kind, pl.DataFrame]
    until: int | None
    """No later slice holds an event received at or before this time. None if nothing is known
    yet. The last slice gives the greatest `received` of all."""
    rejections: Sequence[Rejection] = field(default_factory=tuple)
    progress: float = 0.0
    """The share of the logs read so far, from 0 to 1."""


class Logs(Protocol):
    """Logs that can be read from the start, any number of times."""

    def __iter__(self) -> Iterator[LogSlice]: ...
