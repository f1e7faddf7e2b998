"""From a frame of text to events of fixed width. No feature's text goes further than here,
except the values of exact fields."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from agents.joining.privacy import depersonalised
from agents.joining.text_hashes import keys_of, murmur3, padded, side_by_side
from agents.joining.witness import persons_of
from agents.plan import Plan
from online_models.layout import CAMPAIGN, Layout, Source
from online_models.slot_table import SECOND_SEED
from streams.activity import Credit
from streams.columns import Array, Columns, unpack
from streams.examples import nothing_logged
from streams.frames import (
    EVENT_SCHEMA,
    Kind,
    feature_column,
    slot_column,
)

_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Events(Columns):
    """Events of one kind. Columns that the kind has no use for are zero."""

    arrival: Array
    time: Array
    key: Array
    """Kafka's murmur2 of the id in the lower half, and MurmurHash3 in the upper."""
    codes: Array
    names: Array
    id: Array
    incumbent: Array
    observable: Array
    has_features: Array
    order: Array
    """Equal for a conversion and its repeats."""
    is_goal: Array
    value: Array
    logged: Array
    """As in `Examples`."""
    person: Array
    """See `agents.joining.witness`."""
    credit: Array

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Stored events may lack the last three columns."""
        arrays = {name: array.copy() for name, array in unpack(data)[0].items()}
        count = len(arrays["key"])
        blank: dict[str, Array] = {
            "person": np.zeros((count, 0), np.uint64),
            "credit": np.zeros(count, np.int8),
        }
        return cls(**{"logged": nothing_logged(count), **blank, **arrays})


def encode(plan: Plan, kind: Kind, frame: pl.DataFrame, *, keep_ids: bool) -> Events:
    """The frame's events, each arriving when it was received."""
    count, frame = frame.height, depersonalised(plan, frame)
    key = keys_of(frame["id"])
    if "key" in frame:
        key = frame["key"].fill_null(pl.Series(key)).to_numpy(writable=True)
    time = frame["time"].to_numpy(writable=True)
    codes, names = _encode_features(plan.layout, frame if kind != Kind.CONVERSION else None, count)
    value = _column(frame, "value", np.nan) + 0.0  # so that −0 repeats 0
    order, is_goal = np.zeros(count, np.uint64), np.ones(count, np.bool_)
    if kind == Kind.CONVERSION:
        event, event_id = _text(frame, "event"), _text(frame, "event_id")
        alike = mix(time.view(np.uint64), _hash64(event), value.view(np.uint64))
        named = _hash64(event_id)
        order = mix(key, np.where((event_id != "").to_numpy(), named, alike))
        if plan.join.goal is not None:
            is_goal = (event == plan.join.goal).to_numpy(writable=True)
    incumbent = [_column(frame, f"incumbent_{p}", np.nan) for p in ("p_click", "p_conversion")]
    return Events(
        arrival=frame["received"].to_numpy(writable=True),
        time=time,
        key=key,
        codes=codes,
        names=names,
        id=padded(frame["id"]) if keep_ids else np.zeros(count, "S1"),
        incumbent=np.stack(incumbent, axis=1).astype(np.float32),
        observable=_column(frame, "observable", True),
        has_features=_column(frame, "has_features", False),
        order=order,
        is_goal=is_goal,
        value=value,
        logged=_logged(frame),
        person=persons_of(plan, frame),
        credit=_column(frame, "credit", Credit.CLICK).astype(np.int8),
    )


def no_events(plan: Plan, kind: Kind) -> Events:
    return encode(plan, kind, pl.DataFrame(schema=dict(EVENT_SCHEMA)), keep_ids=False)


def mix(*parts: Array) -> Array:
    """One 64-bit hash of several 64-bit columns."""
    mixed = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        mixed = (mixed ^ part.astype(np.uint64)) * _ODD
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _ODD
        mixed ^= mixed >> np.uint64(29)
    return mixed


def _logged(frame: pl.DataFrame) -> Array:
    logged = nothing_logged(frame.height)
    if "price" in frame:
        logged[:, 0] = frame["price"].cast(pl.Float32).to_numpy()
    if "canary" in frame:
        canary, version = _column(frame, "canary", 0), _column(frame, "version", 0)
        logged[:, 1] = np.where(version == canary, canary, -canary) * (version > 0)
    return logged


def _encode_features(layout: Layout, frame: pl.DataFrame | None, count: int) -> tuple[Array, Array]:
    if frame is None:
        return np.zeros((count, 0), np.uint32), np.zeros((count, 0), "S1")
    codes, second_hashes, names = [], [], []
    for field in layout.having(Source.HASHED, Source.EXACT):
        column = CAMPAIGN if field.name == CAMPAIGN else feature_column(field.name)
        reduced: pl.Series | None = frame.get_column(slot_column(field.name), default=None)
        if field.width > 1:
            lists = frame.get_column(column, default=None) if reduced is None else reduced
            codes += list(_hash_lists(lists, count, field.width))
            continue
        if reduced is not None:
            codes.append(reduced.fill_null(0).to_numpy())
            continue
        texts = _text(frame, column)
        codes.append(murmur3(texts))
        if field.source is Source.EXACT:
            second_hashes.append(murmur3(texts, SECOND_SEED))
            names.append(padded(texts))
    for name in layout.numeric:
        codes.append(
            _column(frame, feature_column(name), np.nan).astype(np.float32).view(np.uint32)
        )
    return side_by_side(codes + second_hashes), np.stack(names, axis=1)


def _hash_lists(lists: pl.Series | None, count: int, width: int) -> Array:
    """[width, n]: the hashes of each list's first values, then zeros."""
    codes = np.zeros((width, count), np.uint32)
    if lists is not None and count:
        lengths = lists.list.len().fill_null(0).to_numpy().astype(np.int64)
        items = lists.filter(lengths > 0).explode()
        hashes = items.to_numpy() if items.dtype == pl.UInt32 else murmur3(items)
        row = np.repeat(np.arange(count), lengths)
        place = np.arange(len(row)) - (np.cumsum(lengths) - lengths)[row]
        fits = place < width
        codes[place[fits], row[fits]] = hashes[fits]
    return codes


def _text(frame: pl.DataFrame, name: str) -> pl.Series:
    texts: pl.Series | None = frame.get_column(name, default=None)
    if texts is None:
        return pl.Series([""]).new_from_index(0, frame.height)
    return texts.fill_null("") if texts.null_count() else texts


def _column(frame: pl.DataFrame, name: str, missing: float | bool) -> Array:
    column: pl.Series | None = frame.get_column(name, default=None)
    if column is None:
        return np.full(frame.height, missing)
    return column.fill_null(missing).to_numpy(writable=True)


def _hash64(texts: pl.Series) -> Array:
    hashes: Array = murmur3(texts).astype(np.uint64) << np.uint64(32)
    return hashes | murmur3(texts, SECOND_SEED)
