"""How much of an outcome one feature gives away."""

import numpy as np
import polars as pl

TOO_WELL = 0.7
"""The strongest honest feature that we know, TalkingData's `app`, reaches less than 0.5."""

_ENOUGH = 10
_BUCKETS = 64


def leakage_score(values: pl.Series, outcome: pl.Series) -> float:
    """The share of the outcome's log loss that the feature alone removes, from 0 to 1.

    Each row is predicted from the other rows of its value, and rare values are pooled. So a
    value that is unique per row tells nothing, unless its mere presence does.
    """
    label = outcome.to_numpy().astype(np.float64)
    if min(label.sum(), len(label) - label.sum()) < _ENOUGH:
        return 0.0
    if isinstance(values.dtype, pl.List):
        values = values.list.join(",")
    elif values.dtype.is_float():
        values = (values.fill_nan(None).rank("min") * _BUCKETS // len(values)).cast(pl.String)
    codes = values.fill_null("").rank("dense").to_numpy().astype(np.int64)
    codes[np.bincount(codes)[codes] < 3] = 0
    rate = label.mean()
    others, hits = np.bincount(codes)[codes] - 1, np.bincount(codes, label)[codes] - label
    predicted = (hits + rate / 2) / (others + 0.5)
    loss = -np.log(np.where(label > 0, predicted, 1 - predicted)).mean()
    return max(float(1 + loss / (rate * np.log(rate) + (1 - rate) * np.log(1 - rate))), 0.0)
