"""The kernel that measures how many conversions a silence is missing."""

import math

import numpy as np
from numba import njit

from streams.columns import Array

EVERYONE = 0
"""The watch over all traffic. Each advertiser has one of its own beside it."""
LEARN, HOLD, SKIP = range(3)
SUSPICIOUS = 4.0
"""With so many conversions missing, examples are held until the silence is explained."""
OPEN = np.iinfo(np.int64).max

WATCH = np.dtype(
    [
        ("heard", "?"),
        ("last", "i8"),  # when a conversion last arrived
        ("missing", "f8"),  # how many were expected since
        ("tolerated", "i8"),  # a shorter silence is normal here
        ("expected", "f8"),
        ("observed", "f8"),
        ("trust", "f8"),  # what share of an expectation is sure, judging by those two
        ("touched", "?"),
        ("touched_until", "i8"),  # the end of the latest outage and its backlog, or OPEN
        ("resumed", "i8"),  # the first arrival after an alarm
        ("arrivals", "f8"),  # in this cell of the grid
        ("stale", "f8"),  # those of them that happened before `resumed`
        ("usual", "f8"),  # arrivals in a normal cell
    ],
    align=True,
)


@njit(cache=True, nogil=True)
def listen(
    watches: Array,
    owners: Array,
    due: Array,
    since: Array,
    hazards: Array,
    labels: Array,
    is_arrival: Array,
) -> Array:
    """Follow arrivals of conversions and closing buckets, in order. Returns each one's verdict.

    `since` is when a conversion happened, or when a bucket began.
    """
    verdicts = np.full(len(due), LEARN, np.int8)
    for i in range(len(due)):
        for owner in (EVERYONE, owners[i]):
            if watches[owner].touched and since[i] <= watches[owner].touched_until:
                verdicts[i] = LEARN if is_arrival[i] else SKIP
        for turn in range(1 if owners[i] == EVERYONE else 2):
            watch = watches[owners[i] * turn]
            if is_arrival[i]:
                if watch.touched_until == OPEN:
                    watch.resumed = min(watch.resumed, due[i])
                    watch.stale += since[i] < watch.resumed
                watch.heard, watch.last, watch.missing = True, due[i], 0.0
                watch.arrivals += 1
            elif verdicts[i] != SKIP:
                if hazards[i] > 0:
                    chance = -math.expm1(-float(hazards[i]))
                    watch.expected += chance
                    watch.observed += labels[i]
                    # Orders come early in a bucket, so its silent end holds less than its share.
                    silent = min((due[i] - watch.last) / max(due[i] - since[i], 1), 1.0)
                    watch.missing += watch.heard * watch.trust * chance * silent**2
                if watch.missing > SUSPICIOUS and due[i] - watch.last > watch.tolerated:
                    verdicts[i] = HOLD
    return verdicts
