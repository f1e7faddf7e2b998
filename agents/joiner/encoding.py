"""From a frame of text to events of fixed width. No feature's text goes further than here,
except the values of exact fields and the publisher."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from agents.joiner.activity import persons_of
from agents.joiner.goals import converts, is_browsing, is_refund
from agents.joiner.privacy import depersonalised
from agents.joiner.text_hashes import keys_of, murmur3, padded
from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.events.kinds import Kind, feature_column
from online_models.layout import CAMPAIGN, Layout, Source
from online_models.slot_table import SECOND_SEED
from streams.activity import Credit
from streams.columns import Columns
from streams.examples import nothing_logged
from streams.frames import EVENT_SCHEMA, slot_column

_ODD = np.uint64(0x9E3779B97F4A7C15)
_NAME_BYTES = 48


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
    """See `agents.joiner.activity`."""
    credit: Array
    currency: Array
    publisher: Array
    """These two as in `Examples`."""


def encode(plan: Plan, kind: Kind, frame: pl.DataFrame, *, keep_ids: bool) -> Events:
    """The frame's events, each arriving when it was received."""
    count, frame = frame.height, depersonalised(plan, frame)
    key = keys_of(frame["id"])
    if "key" in frame:
        key = frame["key"].fill_null(pl.Series(key)).to_numpy(writable=True)
    time = frame["time"].to_numpy(writable=True)
    codes, names = _encode_features(plan.layout, frame if kind != Kind.CONVERSION else None, count)
    order, is_goal = np.zeros(count, np.uint64), np.ones(count, np.bool_)
    value = _column(frame, "value", np.nan) + 0.0  # so that −0 repeats 0
    if kind == Kind.CONVERSION:
        order, is_goal, value = _as_orders(frame, key, value, plan.join.goal)
    publisher = padded(_text(frame, feature_column(plan.publisher or "")))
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
        currency=padded(_text(frame, "currency")).astype("S4").view(np.uint32),
        publisher=publisher.astype(f"S{min(publisher.itemsize, _NAME_BYTES)}", copy=False),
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


def read_orders(frame: pl.DataFrame, goal: str | None) -> pl.DataFrame:
    """Conversions as the join takes them: with the `value` that counts, whether each `converts`,
    and an `order` that repeats share."""
    value = _column(frame, "value", np.nan) + 0.0
    order, is_goal, value = _as_orders(frame, np.zeros(len(frame), np.uint64), value, goal)
    found = {"order": order, "converts": is_goal & ~(value < 0), "value": value}
    return frame.with_columns(pl.Series(name, v, nan_to_null=True) for name, v in found.items())


def _as_orders(
    frame: pl.DataFrame, key: Array, value: Array, goal: str | None
) -> tuple[Array, Array, Array]:
    """The columns `order`, `is_goal` and `value` of conversions."""
    event, event_id = _text(frame, "event"), _text(frame, "event_id")
    is_goal = converts(event, goal)
    alike = mix(frame["time"].to_numpy().view(np.uint64), _hash64(event), value.view(np.uint64))
    value = np.where(is_refund(event) & ~is_goal, -np.abs(value) + 0.0, value)
    value[is_browsing(event) & ~is_goal] = np.nan  # a basket is no revenue
    # A refund or a checkout may bear its order's id, and is no repeat of the order.
    named = _hash64(event_id)
    named = np.where(is_goal, named, mix(named, _hash64(event)))
    named = np.where(value < 0, mix(named, value.view(np.uint64)), named)
    return mix(key, np.where((event_id != "").to_numpy(), named, alike)), is_goal, value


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
        # Only a personal field can come as slots, and an exact one never is personal.
        slots = "" if field.source is Source.EXACT else slot_column(field.name)
        reduced: pl.Series | None = frame.get_column(slots, default=None)
        if field.width > 1:
            hashes = _hash_lists(frame.get_column(column, default=None), count, field.width)
            if reduced is not None:
                given = reduced.is_not_null().to_numpy()
                hashes = np.where(given, _hash_lists(reduced, count, field.width), hashes)
            codes += list(hashes)
            continue
        texts = _text(frame, column)
        codes.append(murmur3(texts))
        if reduced is not None:  # a batch may hold rows of both kinds
            codes[-1] = reduced.fill_null(pl.Series(codes[-1])).to_numpy()
        if field.source is Source.EXACT:
            second_hashes.append(murmur3(texts, SECOND_SEED))
            names.append(padded(texts))
    for name in layout.numeric:
        codes.append(
            _column(frame, feature_column(name), np.nan).astype(np.float32).view(np.uint32)
        )
    return np.stack(codes + second_hashes).T.copy(), np.stack(names, axis=1)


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
