"""What the orders after a parent event, such as a click, add up to."""

import numpy as np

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
        ("currency", "<u4"),
    ],
    align=True,
)
TOTALS = np.dtype(
    [
        ("revenue", "f8"),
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
        earns = order.is_goal or order.value < 0 or note.free
        if not earns or np.isnan(order.value):
            continue
        if order.value > 0 and note.paid_in == NOT_CONVERTED:
            note.paid_in, note.first_value = buckets[i], min(order.value, _LARGEST)
            note.currency = order.currency
        if order.currency == 0 or order.currency == note.currency:
            note.revenue += order.value
            earned[i] = order.value
