"""From a frame of text to events of fixed width, in which only a few features keep their text."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from agents.joiner.activity import persons_of
from agents.joiner.goals import Role, converts, is_browsing, is_refund
from agents.joiner.plan import JoinPlan
from agents.joiner.privacy import depersonalised
from bidloop_contract.arrays import (
    Array,
    Bools,
    ByteStrings,
    Float32s,
    Float64s,
    Int8s,
    Int32s,
    Int64s,
    Records,
    UInt32s,
    UInt64s,
)
from bidloop_contract.config.goals import Goals
from bidloop_contract.events.kinds import Kind
from streams.activity import Credit
from streams.columns import Columns
from streams.features import CHECK_SEED, column_of
from streams.frames import EVENT_SCHEMA, slot_column
from streams.hashing import keys_of, mix, murmur3, padded

_NUMBERS = "price", "incumbent_p_click", "incumbent_p_conversion"


@dataclass(frozen=True)
class Events(Columns):
    """Events of one kind. Columns that the kind has no use for are zero."""

    arrival: Int64s
    time: Int64s
    key: UInt64s
    """Kafka's murmur2 of the id in the lower half, and MurmurHash3 in the upper."""
    observable: Bools
    has_features: Bools
    order: UInt64s
    """Equal for a conversion and its repeats."""
    is_goal: Bools
    """It reaches some goal."""
    roles: Records
    """By the name of each goal's head, its `Role`."""
    fate: Int8s
    """While it waits for one goal's parent event, its best `Fate` with the others."""
    value: Float64s
    person: Records
    """See `agents.joiner.activity`."""
    credit: Int8s

    # As in `Examples`.
    features: Records
    texts: Records
    id: ByteStrings
    price: Float32s
    version: Int32s
    canary: Int32s
    incumbent_p_click: Float32s
    incumbent_p_conversion: Float32s
    currency: UInt32s


def auction_keys(frame: pl.DataFrame) -> Array:
    key = keys_of(frame["id"])
    return frame["key"].fill_null(pl.Series(key)).to_numpy(writable=True) if "key" in frame else key


def encode(plan: JoinPlan, kind: Kind, frame: pl.DataFrame, *, keep_ids: bool) -> Events:
    """The frame's events, each arriving when it was received."""
    count, frame = frame.height, depersonalised(plan, frame)
    key = auction_keys(frame)
    time = frame["time"].to_numpy(writable=True)
    carried = JoinPlan(plan.kinds, plan.join, plan.goals) if kind == Kind.CONVERSION else plan
    order, is_goal = np.zeros(count, np.uint64), np.ones(count, np.bool_)
    value = _column(frame, "value", np.nan) + 0.0  # so that −0 repeats 0
    roles = np.zeros(count, [])
    if kind == Kind.CONVERSION:
        order, is_goal, value = _as_orders(frame, key, value, plan.goals)
        by_head: dict[str, Array] = {}
        for goals in (*plan.other_goals, plan.goals):
            reaches = is_goal if goals is plan.goals else _reaches(_text(frame, "event"), goals)
            by_head |= _roles(_text(frame, "event"), reaches, value, goals)
        roles = np.stack([*by_head.values()], 1).view([(name, "i1") for name in by_head])[:, 0]
    canary, version = _column(frame, "canary", 0), _column(frame, "version", 0)
    return Events(
        arrival=frame["received"].to_numpy(writable=True),
        time=time,
        key=key,
        features=_features(carried, frame),
        texts=_texts(carried, frame),
        id=padded(frame["id"]) if keep_ids else np.zeros(count, "S1"),
        observable=_column(frame, "observable", True),
        has_features=_column(frame, "has_features", False),
        order=order,
        is_goal=is_goal,
        roles=roles,
        fate=np.zeros(count, np.int8),
        value=value,
        version=version.astype(np.int32),
        canary=(np.where(version == canary, canary, -canary) * (version > 0)).astype(np.int32),
        person=persons_of(plan, frame),
        credit=_column(frame, "credit", Credit.CLICK).astype(np.int8),
        currency=padded(_text(frame, "currency")).astype("S4").view(np.uint32),
        **{name: _column(frame, name, np.nan).astype(np.float32) for name in _NUMBERS},
    )


def no_events(plan: JoinPlan, kind: Kind) -> Events:
    return encode(plan, kind, pl.DataFrame(schema=dict(EVENT_SCHEMA)), keep_ids=False)


def read_orders(frame: pl.DataFrame, goals: Goals, goal: str) -> pl.DataFrame:
    """Conversions as the join takes them: with the `value` that counts, whether each `converts`
    for this goal, and an `order` that repeats share."""
    value = _column(frame, "value", np.nan) + 0.0
    order, is_goal, value = _as_orders(frame, np.zeros(len(frame), np.uint64), value, goals)
    roles = _roles(_text(frame, "event"), is_goal, value, goals)[goals.steps[goal].name]
    found = {"order": order, "converts": (roles == Role.GOAL) & ~(value < 0)}
    found["value"] = np.where(roles == Role.NONE, np.nan, value)
    return frame.with_columns(pl.Series(name, v, nan_to_null=True) for name, v in found.items())


def _as_orders(
    frame: pl.DataFrame, key: Array, value: Array, goals: Goals
) -> tuple[Array, Array, Array]:
    """The columns `order`, `is_goal` and `value` of conversions."""
    event, event_id = _text(frame, "event"), _text(frame, "event_id")
    is_goal = _reaches(event, goals)
    alike = mix(frame["time"].to_numpy().view(np.uint64), _hash64(event), value.view(np.uint64))
    value = np.where(is_refund(event) & ~is_goal, -np.abs(value) + 0.0, value)
    value[is_browsing(event) & ~is_goal] = np.nan  # a basket is no revenue
    # A refund or a checkout may bear its order's id, and is no repeat of the order.
    named = _hash64(event_id)
    named = np.where(is_goal & (not goals.default), named, mix(named, _hash64(event)))
    named = np.where(value < 0, mix(named, value.view(np.uint64)), named)
    return mix(key, np.where((event_id != "").to_numpy(), named, alike)), is_goal, value


def _reaches(event: pl.Series, goals: Goals) -> Array:
    return converts(event, [name for head in goals.heads for name in head.events])


def _roles(event: pl.Series, is_goal: Array, value: Array, goals: Goals) -> dict[str, Array]:
    if len(goals.steps) == 1:
        return {goals.heads[0].name: np.where(is_goal, Role.GOAL, Role.ASIDE).astype(np.int8)}
    pays = ~np.isnan(value) & ~is_browsing(event)
    otherwise = np.select([~is_goal, pays], [Role.ASIDE, Role.OTHER_GOAL], Role.NONE)
    return {
        head.name: np.where(converts(event, head.events), Role.GOAL, otherwise).astype(np.int8)
        for head in goals.steps.values()
    }


def _features(plan: JoinPlan, frame: pl.DataFrame) -> Array:
    frame = frame.drop(map(slot_column, plan.exact), strict=False)  # these are never personal
    words = [row for name, width in plan.categorical.items() for row in _hashes(frame, name, width)]
    for name in plan.numeric:
        words.append(_column(frame, column_of(name), np.nan).astype(np.float32).view(np.uint32))
    words += [murmur3(_text(frame, column_of(name)), CHECK_SEED) for name in plan.exact]
    if not words:
        return np.empty(frame.height, plan.record)
    return np.stack(words).T.copy().view(plan.record).reshape(-1)


def _hashes(frame: pl.DataFrame, name: str, width: int) -> Array:
    """[width, n]. A personal feature may have come blurred, in some rows or in all."""
    blurred: pl.Series | None = frame.get_column(slot_column(name), default=None)
    if width == 1:
        hashes = murmur3(_text(frame, column_of(name)))[None]
    else:
        hashes = _hash_lists(frame.get_column(column_of(name), default=None), frame.height, width)
    if blurred is None:
        return hashes
    given = blurred.fill_null(0) if width == 1 else _hash_lists(blurred, frame.height, width)
    return np.where(blurred.is_not_null().to_numpy(), given, hashes)


def _texts(plan: JoinPlan, frame: pl.DataFrame) -> Array:
    found = {name: padded(_text(frame, column_of(name))) for name in plan.texts}
    widths = [(name, f"S{min(own.itemsize, plan.texts[name])}") for name, own in found.items()]
    texts = np.empty(frame.height, widths)
    for name, own in found.items():
        texts[name] = own
    return texts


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
    return hashes | murmur3(texts, CHECK_SEED)
