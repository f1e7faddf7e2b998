"""Which labels may be learned, and what each row tells the watches."""

from typing import Any, NamedTuple

import numpy as np

from agents.learner.guard.watches import CLICKS, EVERYONE, OPEN, flow_until, observe
from bidloop_contract.arrays import Array, Bools, Float64s, Int8s, Int32s, Int64s
from bidloop_contract.durations import HOUR
from streams.examples import RowType
from streams.kernels import kernel, step

LEARN, HOLD, SKIP = range(3)
ACCIDENT = np.dtype([("owner", "i8"), ("feed", "i8"), ("start", "i8"), ("end", "i8")])
_SURE, _ALL = range(2)
_SPANS = (1 / 8, 1.0)
"""A bucket's conversions come anywhere from early in it to evenly through it."""


class Heard(NamedTuple):
    """Rows as the guard sees them. Each array has an item per row."""

    due: Int64s
    row_type: Int8s
    feed: Int8s
    opened: Int64s
    bucket: Int8s
    clicked: Bools
    converted_in: Int8s
    happened: Int64s
    """When a conversion did."""
    chance: Float64s
    """What was predicted for a click label or a first bucket. NaN if that is not known."""
    chance_next: Float64s
    """For a bucket, the conversions that are expected in the next."""
    sound: Bools
    """No accident has touched its parent event. `listen` fills this in."""
    owners: Int32s
    """[n, 3]: its watches: EVERYONE, the advertiser's and the publisher's."""


class Windows(NamedTuple):
    """The tables have a row for each goal head, whose feed is one more than that row."""

    click: int
    parents: Int64s
    """The feed whose accidents spoil a head's labels too."""
    buckets: Int64s
    starts: Int64s
    closes: Int64s
    trusted: Bools
    """The buckets for whose conversions there are predictions to go by."""


@kernel
def listen(
    watches: Array,
    accidents: Array,
    windows: Windows,
    rows: Heard,
    first: int,
    end: int,
    verdicts: Array,
) -> None:
    """Judge rows in order, and feed each to its watches.

    Clicks and first buckets are compared with their predictions as they close. That would be too
    slow for later buckets, so their predictions enter pools, which drain as conversions fall due.
    """
    for i in range(first, end):
        row_type, bucket, due = rows.row_type[i], rows.bucket[i], rows.due[i]
        feed = rows.feed[i]
        if row_type == RowType.VIEW_REVENUE:
            verdicts[i] = _verdict(watches, accidents, windows, rows, i)
            continue
        sound = feed == CLICKS or _of_parents(watches, accidents, windows, rows, i) == LEARN
        rows.sound[i] = sound
        # What an alarm already explains is kept from the other watches.
        alarmed = -1
        for column in range(3):
            owner = rows.owners[i, column]
            if (owner or not column) and watches[owner, feed].alarmed:
                alarmed = owner
        for column in range(3):
            owner = rows.owners[i, column]
            if column and owner == EVERYONE:
                continue
            watch = watches[owner, feed]
            if alarmed >= 0 and owner != alarmed:
                continue
            flow_until(watch, due)
            if row_type == RowType.CLICK:
                watch.late += 1
                watch.stale += rows.opened[i] < watch.stale_before
            elif row_type == RowType.CONVERSION:
                watch.stale += rows.happened[i] < watch.stale_before
                if windows.trusted[feed - 1, bucket]:
                    overdue = watch.backlog >= 1 or due - rows.happened[i] > HOUR
                    watch.backlog = max(watch.backlog - 1, 0)
                    observe(watch, 1.0, 0.0, 0.0, due, overdue)
            elif sound and rows.chance[i] >= 0:
                came = rows.clicked[i] if feed == CLICKS else rows.converted_in[i] == 0
                observe(watch, 1.0 * came, rows.chance[i], rows.chance[i], rows.opened[i], False)
        verdicts[i] = _verdict(watches, accidents, windows, rows, i)


@kernel
def fill(pools: Array, rows: Heard, first: int, end: int) -> None:
    """Expect the conversions of each bucket that opens, as the one before it closes."""
    chances = rows.chance_next
    for i in range(first, end):
        if rows.converted_in[i] > rows.bucket[i] and chances[i] > 0:
            for column in range(3):
                owner, head, bucket = rows.owners[i, column], rows.feed[i] - 1, rows.bucket[i] + 1
                if column and owner == EVERYONE:
                    continue
                for speed in range(len(_SPANS)):
                    pools[owner, head, bucket, _SURE, speed] += chances[i] * rows.sound[i]
                    pools[owner, head, bucket, _ALL, speed] += chances[i]


@kernel
def judge(watches: Array, accidents: Array, windows: Windows, rows: Heard, verdicts: Array) -> None:
    """Judge rows without telling the watches of them."""
    for i in range(len(rows.due)):
        verdicts[i] = _verdict(watches, accidents, windows, rows, i)


@kernel
def drain(watches: Array, pools: Array, windows: Windows, since: int, until: int) -> None:
    """Set each watch's flow of conversions for the period that ends at `until`."""
    for head in range(len(windows.buckets)):
        for owner in range(len(watches)):
            watch = watches[owner, head + 1]
            watch.flow[:], watch.flowed_until = 0, since
        for bucket in range(1, windows.buckets[head]):
            length = windows.closes[head, bucket] - windows.starts[head, bucket]
            fast = -np.expm1(-(until - since) / (_SPANS[0] * length))
            slow = -np.expm1(-(until - since) / (_SPANS[1] * length))
            per_microsecond = windows.trusted[head, bucket] / (until - since)
            for owner in range(len(watches)):
                pool, flow = pools[owner, head, bucket], watches[owner, head + 1].flow
                flow[0] += min(pool[_SURE, 0] * fast, pool[_SURE, 1] * slow) * per_microsecond
                flow[1] += max(pool[_ALL, 0] * fast, pool[_ALL, 1] * slow) * per_microsecond
                for part in (_SURE, _ALL):
                    pool[part, 0] *= 1 - fast
                    pool[part, 1] *= 1 - slow


@kernel
def catch_up(
    watches: Array,
    pools: Array,
    accidents: Array,
    windows: Windows,
    rows: Heard,
    span: tuple[int, int, int],
    verdicts: Array,
) -> None:
    """Feed the watches a long period's rows, as short ones would have.

    `span` is its start, its end and the length of a short one.
    """
    (since, until, short), first = span, 0
    while since < until:
        ends = min(-(-rows.due[first] // short) * short, until) if first < len(rows.due) else until
        end = first
        while end < len(rows.due) and rows.due[end] <= ends:
            end += 1
        drain(watches, pools, windows, since, ends)
        listen(watches, accidents, windows, rows, first, end, verdicts)
        fill(pools, rows, first, end)
        for owner in range(len(watches)):
            for feed in range(1, watches.shape[1]):
                flow_until(watches[owner, feed], ends)
        since, first = ends, end


@step
def _verdict(watches: Array, accidents: Array, windows: Windows, rows: Heard, i: int) -> int:
    if rows.row_type[i] == RowType.CONVERSION:
        return LEARN
    verdict, feed = _of_parents(watches, accidents, windows, rows, i), int(rows.feed[i])
    if feed != CLICKS:
        began = rows.opened[i] + windows.starts[feed - 1, rows.bucket[i]]
        # A funnel's steps come by one way, and the first, being the most, shows a loss soonest.
        while feed != CLICKS:
            own = _of_span(watches, accidents, rows.owners[i], feed, began, rows.due[i])
            verdict, feed = max(verdict, own), windows.parents[feed - 1]
    return verdict


@step
def _of_parents(watches: Array, accidents: Array, windows: Windows, rows: Heard, i: int) -> int:
    """By the feeds that the row's parent event may have come by. For a click label, by its own."""
    opened, feed, verdict = rows.opened[i], int(rows.feed[i]), LEARN
    while True:
        feed = windows.parents[feed - 1] if feed != CLICKS else CLICKS
        own = _of_span(watches, accidents, rows.owners[i], feed, opened, opened + windows.click)
        verdict = max(verdict, own)
        if feed == CLICKS:
            return verdict


@step
def _of_span(
    watches: Array, accidents: Array, owners: Any, feed: int, began: int, ended: int
) -> int:
    """A label that an accident touches has too few events, or with its backlog too many."""
    for accident in accidents:
        if accident.feed == feed and began <= accident.end and ended >= accident.start:
            for owner in owners:
                if owner == accident.owner:
                    return SKIP
    doubted_since = OPEN
    for owner in owners:
        doubted_since = min(doubted_since, watches[owner, feed].doubted_since)
    return HOLD if ended >= doubted_since else LEARN
