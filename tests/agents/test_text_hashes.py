"""Hashes of columns of text, beside those of Kafka's client and of scikit-learn."""

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.partitioner.default import murmur2
from sklearn.utils import murmurhash3_32

from streams.hashing import keys_of, murmur3, padded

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
