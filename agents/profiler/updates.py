"""The kernel that adds activity to profiles.

A count c that was last decayed at time u stands at c·2^((u − t)/half-life) at time t. An event
from before u is decayed to u instead, so the order in which joiners report hardly matters.
"""

from typing import Any, NamedTuple

import numpy as np

from bidloop_contract.arrays import Array, Float32s, UInt32s
from bidloop_contract.config.history import HistorySettings
from bidloop_contract.durations import SECOND
from bidloop_contract.profiles.acts import Act
from bidloop_contract.profiles.record import (
    DAY_S,
    FREQUENCY_HALF_LIFE_S,
    RECENT,
    RECENT_VIEWS,
    to_seconds,
    words_of,
)
from streams.activity import Activity
from streams.kernels import compiled

_VIEW, _CLICK, _CONVERSION, _REFUND, _LABEL = (act.value for act in [*Act][:5])
_SPEND, _DWELL = 3, 4
_NEGLIGIBLE = 1e-4  # a zero takes no room


class _Profiles(NamedTuple):
    """Views of one array of records, which spare numba a kernel for each number of horizons."""

    words: UInt32s
    updated: UInt32s
    last: UInt32s
    totals: Float32s
    verticals: UInt32s
    by_vertical: Float32s
    campaigns: UInt32s
    frequency: Float32s
    today: UInt32s
    recent: UInt32s
    labels: UInt32s


def update(
    settings: HistorySettings,
    records: Array,
    owners: Array,
    activity: Activity,
    asked: Array | None = None,
    after: Array | None = None,
) -> Array:
    """Add activity to the records at the positions `owners`, in order.

    Returns a copy of each record in `asked`, as it stood `after` so many rows. That must not fall.
    """
    asked, after = (np.empty(0, np.int64) if part is None else part for part in (asked, after))
    copies = np.empty(len(asked), records.dtype)
    # With a single row, a view would count as contiguous, and be compiled for again.
    padded = np.concatenate([records, np.zeros(2, records.dtype)]) if len(records) < 2 else records
    profiles = _Profiles(words_of(padded), *(padded[name] for name in _Profiles._fields[1:]))
    tags = activity.campaign.astype(np.int64), activity.vertical.astype(np.int64)
    rows = np.stack([owners, to_seconds(activity.due), activity.act, *tags], axis=1)
    limits = np.array(settings.horizons) / SECOND, settings.expire_after / SECOND
    _update(profiles, rows, activity.amount.copy(), *limits, asked, after, words_of(copies))
    if padded is not records:
        records[:] = padded[: len(records)]
    return copies


def merged(settings: HistorySettings, own: Array, theirs: Array, owners: Array) -> Array:
    """The `own` records, each with those of `theirs` whose owner it is added to it."""
    records = np.concatenate([own, theirs, np.zeros(2, own.dtype)])
    profiles = _Profiles(words_of(records), *(records[name] for name in _Profiles._fields[1:]))
    order = np.argsort(theirs["updated"], kind="stable")
    limits = np.array(settings.horizons) / SECOND, settings.expire_after / SECOND
    _merge(profiles, owners[order], len(own) + order, *limits)
    return records[: len(own)]


@compiled(cache=True, allocates=True)
def _merge(p: Any, owners: Array, others: Array, half_lives: Array, life: float) -> None:
    for i in range(len(owners)):
        u, other = owners[i], others[i]
        ahead: Any = np.int64(p.updated[other]) - np.int64(p.updated[u])
        if ahead > life or p.updated[u] == 0:
            p.words[u] = p.words[other]
            continue
        if ahead < -life or p.updated[other] == 0:
            continue
        _decay(p, u if ahead > 0 else other, abs(ahead), half_lives)
        p.updated[u] = max(p.updated[u], p.updated[other])
        p.last[u] = np.maximum(p.last[u], p.last[other])
        p.totals[u] += p.totals[other]
        for v, vertical in enumerate(p.verticals[other].astype(np.int64)):
            if vertical:
                p.by_vertical[u, _vertical_place(p, u, vertical)] += p.by_vertical[other, v]
        for c, campaign in enumerate(p.campaigns[other].astype(np.int64)):
            if campaign:
                views: Any = np.float64(p.frequency[other, c]), np.int64(p.today[other, c])
                _count_views(p, u, campaign, *views)
        for event in p.recent[other].astype(np.int64):
            _remember(p.recent[u], event[0], event[1], event[2])
        for tag in p.labels[other].astype(np.int64):
            if tag:
                _label(p.labels[u], tag, True)


@compiled(cache=True, allocates=True)
def _update(
    p: Any,
    rows: Array,
    amounts: Array,
    half_lives: Array,
    life: float,
    asked: Array,
    after: Array,
    copies: Array,
) -> None:
    answered = 0
    for i in range(len(rows) + 1):
        while answered < len(asked) and after[answered] <= i:
            for word in range(copies.shape[1]):
                copies[answered, word] = p.words[asked[answered], word]
            answered += 1
        if i == len(rows):
            break
        u, time, act, campaign, vertical = rows[i]
        elapsed = time - p.updated[u]
        if elapsed < -life:
            continue
        if elapsed > life or p.updated[u] == 0:
            p.words[u] = 0
            p.updated[u] = time
        if act >= _LABEL:  # it is nothing that the user did, so it delays no expiry
            _label(p.labels[u], campaign, act == _LABEL)
            continue
        if time > p.updated[u]:
            _decay(p, u, elapsed, half_lives)
            p.updated[u] = time
        _count(p, u, act, vertical, amounts[i], min(elapsed, 0), half_lives)
        if act != _REFUND:
            p.last[u, act] = max(p.last[u, act], time)
            _remember(p.recent[u], time, act, vertical)
        if act == _VIEW and campaign:
            weight = 2.0 ** ((time - p.updated[u]) / FREQUENCY_HALF_LIFE_S)
            _count_views(p, u, campaign, weight, time // DAY_S << 16 | 1)


@compiled(inline="always", allocates=True)
def _faded(count: float, factor: float) -> float:
    return count * factor if abs(count * factor) > _NEGLIGIBLE else 0.0


@compiled(allocates=True)
def _decay(p: Any, u: int, elapsed: int, half_lives: Array) -> None:
    for h in range(len(half_lives)):
        factor = 2.0 ** (-elapsed / half_lives[h])
        for k in range(p.totals.shape[2]):
            p.totals[u, h, k] = _faded(p.totals[u, h, k], factor)
            for v in range(p.verticals.shape[1]):
                p.by_vertical[u, v, h, k] = _faded(p.by_vertical[u, v, h, k], factor)
    factor = 2.0 ** (-elapsed / FREQUENCY_HALF_LIFE_S)
    for c in range(p.campaigns.shape[1]):
        p.frequency[u, c] = _faded(p.frequency[u, c], factor)


@compiled(allocates=True)
def _count(
    p: Any, u: int, act: int, vertical: int, amount: float, behind: int, half_lives: Array
) -> None:
    v = _vertical_place(p, u, vertical) if vertical else -1
    summed = _SPEND if act >= _CONVERSION else _DWELL
    for h in range(len(half_lives)):
        weight = 2.0 ** (behind / half_lives[h])
        for k, added in ((act, weight * (act != _REFUND)), (summed, weight * amount)):
            p.totals[u, h, k] += added
            if v >= 0:
                p.by_vertical[u, v, h, k] += added


@compiled(allocates=True)
def _vertical_place(p: Any, u: int, vertical: int) -> int:
    """Its own place, or else that of the vertical with the least behind it."""
    place, least = 0, np.inf
    for v in range(p.verticals.shape[1]):
        if p.verticals[u, v] == vertical:
            return v
        counts = p.by_vertical[u, v, -1]
        weight = counts[_VIEW] + 10 * counts[_CLICK] + 100 * counts[_CONVERSION]
        if weight < least:
            place, least = v, weight
    p.verticals[u, place], p.by_vertical[u, place] = vertical, 0
    return place


@compiled(allocates=True)
def _count_views(p: Any, u: int, campaign: int, weight: float, today: int) -> None:
    """`today` has a day and a count, as in the record."""
    place = 0
    for c in range(p.campaigns.shape[1]):
        if p.campaigns[u, c] == campaign:
            place = c
            break
        if p.frequency[u, c] < p.frequency[u, place]:
            place = c
    if p.campaigns[u, place] != campaign:
        p.campaigns[u, place], p.frequency[u, place], p.today[u, place] = campaign, 0, 0
    p.frequency[u, place] += weight
    day, counted = today >> 16, np.int64(p.today[u, place])
    if day > counted >> 16:
        p.today[u, place] = today
    elif day == counted >> 16:
        p.today[u, place] = min(counted + (today & 0xFFFF), counted | 0xFFFF)


@compiled(allocates=True)
def _remember(recent: Array, time: int, act: int, vertical: int) -> None:
    """Keep the greatest events by time, act and vertical, whatever order they come in."""
    first, end = (0, RECENT_VIEWS) if act == _VIEW else (RECENT_VIEWS, RECENT)
    for r in range(first, end):
        held: Any = np.int64(recent[r, 0]), np.int64(recent[r, 1]), np.int64(recent[r, 2])
        if (time, act, vertical) > held:
            recent[r, 0], recent[r, 1], recent[r, 2] = time, act, vertical
            time, act, vertical = held


@compiled(allocates=True)
def _label(labels: Array, tag: int, given: bool) -> None:
    """A label beyond the last place is not kept."""
    free = -1
    for at in range(len(labels) - 1, -1, -1):
        if labels[at] == tag:
            labels[at] = 0
        if labels[at] == 0:
            free = at
    if given and free >= 0:
        labels[free] = tag
