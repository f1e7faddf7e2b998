"""What the orders after a parent event, such as a click, add up to."""

import numpy as np

from agents.joiner.goals import Role
from bidloop_contract.arrays import Array
from streams.examples import NOT_CONVERTED
from streams.kernels import kernel

ORDER = np.dtype(
    [
        ("key", "<u8"),
        ("opened", "<i8"),
        ("click", "<u8"),
        ("value", "<f8"),
        ("is_goal", "?"),
        ("role", "i1"),  # its `Role`, in a config with [goals]
        ("currency", "<u4"),
    ],
    align=True,
)
TOTALS = np.dtype(
    [
        ("revenue", "f8"),
        ("early", "f8"),  # what came before the conversion, and counts if that is free
        ("first_value", "f4"),  # of the first order that paid
        ("currency", "u4"),  # of that order
        ("converted", "?"),
        ("bucket", "i1"),
        ("free", "?"),  # the conversion itself paid nothing, as an install does
        ("valued", "?"),  # it had a value, if only 0
        ("paid_in", "i1"),  # the bucket of the first order that paid
    ],
    align=True,
)
_LARGEST = float(np.finfo(np.float32).max)


@kernel
def add_orders(
    totals: Array, parents: Array, orders: Array, buckets: Array, firsts: Array, earned: Array
) -> None:
    """Add orders, in order, to the totals of their `parents`.

    Marks the `firsts` that convert, and writes what each has `earned`.
    """
    for i in range(len(orders)):
        note, order = totals[parents[i]], orders[i]
        firsts[i] = order.is_goal and not order.value < 0 and not note.converted
        if firsts[i]:
            note.converted, note.bucket, note.paid_in = True, buckets[i], NOT_CONVERTED
            note.free, note.valued = not order.value > 0, not np.isnan(order.value)
        value, currency = order.value, order.currency
        if firsts[i] and note.free and note.early:  # a purchase's postback overtook the install's
            value, currency = note.early, note.currency
        if np.isnan(value):
            continue
        if order.role != Role.NONE and not order.is_goal and not note.converted:
            if currency == 0 or note.currency == 0 or currency == note.currency:
                note.early, note.currency = note.early + value, max(currency, note.currency)
            continue
        refunds = value < 0 and order.role != Role.OTHER_GOAL
        if not (order.is_goal or refunds or note.free):
            continue
        if value > 0 and note.paid_in == NOT_CONVERTED:
            note.paid_in, note.first_value = buckets[i], min(value, _LARGEST)
            note.currency = currency
        if currency == 0 or currency == note.currency:
            note.revenue += value
            earned[i] = value
