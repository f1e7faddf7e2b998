"""Kernels over polars' own memory, beside plain Python."""

import re

import numpy as np
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.partitioner.default import murmur2
from sklearn.utils import murmurhash3_32

from agents.joining.text_hashes import keys_of, murmur3, padded, side_by_side
from bidloop_contract.events.feature_text import NO_ID
from streams.decoding.cells import read_id
from streams.decoding.text_views import whole_numbers

TEXTS = st.lists(st.none() | st.text("ab09é€:/", max_size=18), max_size=40)


def in_pieces(texts):
    """A column that is sliced, has several chunks and has text left under its nulls."""
    filled = pl.Series(["left over", *(text or "more than twelve bytes" for text in texts)])
    column = filled.scatter(
        [at + 1 for at, text in enumerate(texts) if text is None], None
    ).scatter([at + 1 for at, text in enumerate(texts) if text == ""], "")
    return pl.concat([column[1:4], column[4:]], rechunk=False)


@settings(deadline=None)
@given(TEXTS, st.sampled_from([0, 1]))
def test_hashes_and_padding_are_those_of_the_libraries(texts, seed):
    column, plain = in_pieces(texts), [(text or "").encode() for text in texts]
    assert murmur3(column, seed).tolist() == [murmurhash3_32(t, seed, positive=True) for t in plain]
    assert (keys_of(column) & 0xFFFFFFFF).tolist() == list(map(murmur2, plain))
    assert padded(column).tolist() == plain


@settings(deadline=None)
@given(st.data(), st.integers(1, 18))
def test_only_digits_make_a_whole_number(data, digits):
    near = st.text("0123456789" * 4 + "/:+ p", min_size=digits - 1, max_size=digits)
    texts = data.draw(st.lists(near | st.text("0123456789", min_size=digits, max_size=digits)))
    expected = [int(t) if len(t) == digits and t.isdigit() else -1 for t in texts]
    assert whole_numbers(pl.Series(texts, dtype=pl.String), digits).tolist() == expected


def test_an_odd_id_is_noticed_among_plain_ones():
    for odd in ("null", " ", "{{click_1}}", "${id_2}", "00000000-0000-0000-0000-000000000000"):
        assert re.match(NO_ID, odd)
        assert read_id(pl.Series(["a17", odd])).values.to_list() == ["a17", None]
    assert read_id(pl.Series(["a17", "18.0"])).values.to_list() == ["a17", "18"]
    assert list(read_id(pl.Series(["a17", "1E+19"])).problems) == [1]


def test_columns_go_side_by_side():
    columns = list(np.random.default_rng(0).integers(0, 2**32, (5, 700), np.uint32))
    assert np.array_equal(side_by_side(columns), np.stack(columns, axis=1))
