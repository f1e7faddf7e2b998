"""An event's features as they are stored and sent: hashes and numbers, each under its name."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from bidloop_contract.events.kinds import feature_column
from streams.named_columns import Dtype

CAMPAIGN = "campaign"
CHECK_SEED = 1
"""The seed of an exact feature's second hash."""


def feature_record(texts: Mapping[str, int], numbers: Sequence[str], exact: Sequence[str]) -> Dtype:
    """`texts` says how many values each categorical feature can have.

    A record has three groups of columns. `hash` has MurmurHash3 of each text, and 0 for none.
    `number` has float32s, and NaN for none. `check` has a second hash of each exact feature.

    >>> record = np.zeros((), feature_record({"site": 1, "tags": 3}, ["floor"], ["site"]))
    >>> record["hash"]["tags"].tolist(), record["number"].dtype.names
    ([0, 0, 0], ('floor',))
    """
    hashes = [(name, "<u4", (width,) if width > 1 else ()) for name, width in texts.items()]
    return np.dtype(
        [
            ("hash", hashes),
            ("number", [(name, "<f4") for name in numbers]),
            ("check", [(name, "<u4") for name in exact]),
        ]
    )


def column_of(name: str) -> str:
    """Where a frame of events has a feature."""
    return name if name == CAMPAIGN else feature_column(name)


def field_key(name: str) -> np.uint64:
    """A weight's key is this, XOR its value: an exact value's two hashes, or any other's index."""
    return np.uint64(int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()))
