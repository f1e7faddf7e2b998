import numpy as np
import pytest

from streams.columns import order_of


@pytest.mark.parametrize("instants", [1, 15, 300, 10**6])
def test_ties_are_broken_as_numpy_would_in_thin_and_crowded_instants(instants):
    rng = np.random.default_rng(instants)
    times, facts = rng.integers(-instants, 0, 700), rng.integers(0, 3, 700, np.int8)
    keys = rng.integers(0, 2**64, 9, np.uint64)[rng.integers(0, 9, 700)]
    ids = rng.choice([b"", b"a", b"a\xff", b"b", b"same start", b"same start, longer"], 700)
    assert np.array_equal(order_of(times, facts, keys), np.lexsort([keys, facts, times]))
    assert np.array_equal(order_of(times, ids), np.lexsort([ids, times]))


def test_no_rows_have_an_order():
    assert len(order_of(np.empty(0, np.int64), np.empty(0, "S4"))) == 0
