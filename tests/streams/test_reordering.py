import numpy as np
import pytest

from streams.examples import Examples, Fact
from streams.reordering import interleave, order_of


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


def test_interleaving_is_concatenating_and_ordering():
    rng = np.random.default_rng(0)

    def part(count, name):
        times, keys = rng.integers(0, 9, count), rng.integers(0, 99, count, np.uint64)
        codes, names = rng.integers(0, 99, (count, 7), np.uint32), np.full((count, 2), name)
        known = {"key": keys, "opened": times, "time": times, "codes": codes, "names": names}
        return Examples.of(Fact.CLICK, times, **known)

    parts = [part(5, b""), part(0, b"x"), part(9, b"a rather long name"), part(3, b"short")]
    parts += [part(4, b"y"), part(8, b"every other row")[::2]]
    order = rng.permutation(25)
    expected = Examples.concat(parts)[order]
    for name, column in interleave(parts, order).arrays().items():
        np.testing.assert_array_equal(column, vars(expected)[name], strict=True)
