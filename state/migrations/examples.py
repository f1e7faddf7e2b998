"""Events and examples of format 1, some of whose columns were matrices with several meanings."""

from collections.abc import Mapping

import numpy as np

from bidloop_contract.arrays import Array, unpack
from streams.examples import NOT_CONVERTED, ExampleBatch, Examples, RowType
from streams.named_columns import Dtype


def read_example_batch(data: bytes, record: Dtype) -> ExampleBatch:
    """A record of the examples topic."""
    # Writable, since a numba kernel would be compiled a second time for read-only arrays.
    arrays, (partition, first, clock, *config) = unpack(bytearray(data))
    columns = upgrade_examples(arrays, record) if "codes" in arrays else arrays
    return ExampleBatch(partition, first, clock, Examples(**columns), *config)


def upgrade_examples(old: Mapping[str, Array], record: Dtype) -> dict[str, Array]:
    row_type, outcome, (first, second) = old["fact"], old["outcome"], old["amounts"].T
    scored, closes, converts = (
        row_type <= RowType.LONE_CLICK,
        row_type == RowType.BUCKET,
        row_type == RowType.CONVERSION,
    )
    converted_in = np.where(closes, outcome, np.int8(NOT_CONVERTED))
    return {
        **{name: old[name] for name in ("due", "key", "opened", "time", "bucket", "id")},
        **named_columns(old, record),
        "row_type": row_type,
        "observable": (row_type <= RowType.CLICK) & (outcome == 1),
        "incumbent_p_click": np.where(scored, first, np.nan),
        "incumbent_p_conversion": np.where(scored, second, np.nan),
        "clicked": (row_type == RowType.CLICK)
        | ((row_type == RowType.CLICK_LABEL) & (outcome == 1)),
        "converted_in": converted_in,
        "paid_in": np.where(first > 0, converted_in, np.int8(NOT_CONVERTED)),
        "first_value": np.where(closes, first, np.where(converts, second, np.nan)),
        "revenue": np.where(closes, second, np.nan),
        "earned": np.full(len(first), np.nan, np.float32),
        "head": np.zeros(len(first), np.uint32),
        "viewed": np.zeros(len(first), np.bool_),
        "lag": np.where(converts, first, np.nan),
    }


def named_columns(old: Mapping[str, Array], record: Dtype) -> dict[str, Array]:
    """Those that events and examples share."""
    count, has_features = len(old["key"]), old["codes"].shape[1] > 0
    exact = (record["check"].names or ()) if has_features else ()
    features = old["codes"].view(record)[:, 0] if has_features else np.empty(count, [])
    texts = np.empty(count, [(name, old["names"].dtype) for name in exact])
    for name, values in zip(exact, old["names"].T, strict=True):
        texts[name] = values
    return {
        "features": features,
        "texts": texts,
        "price": old["logged"][:, 0].copy(),
        "version": np.zeros(count, np.int32),
        "canary": old["logged"][:, 1].astype(np.int32),
        "currency": np.zeros(count, np.uint32),
    }
