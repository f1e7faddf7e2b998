"""The share of conversions that ever pay. It is below 1 where they are installs or sign-ups."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from online_models.delay import Feedback
from online_models.segments import sparse_zeros

_PRIOR_PAYERS, _PRIOR_CONVERSIONS = 5.0, 100.0
_REMEMBERED_PAYERS = 1000.0
_PAID, _FREE, _BLANK = range(3)
_AT_ONCE, _IN_ALL = range(2)


class Payers:
    def __init__(self, segments: int, buckets: int) -> None:
        self._closed = sparse_zeros((segments, buckets, 3))
        """As each bucket closes: conversions that have paid, were worth 0, or have no value."""
        self._payers = np.zeros((segments, 2))
        """Those whose conversion itself paid, and all."""
        self.blank_is_free = np.zeros(segments, np.bool_)
        """Where money comes with later events, a conversion without a value is worth nothing.
        Elsewhere its value is unknown."""

    def add(self, segments: Array, said: Feedback) -> None:
        at = np.flatnonzero(said.closes & (said.converted_in <= said.bucket))
        values = said.first_value[at]
        fates = np.where(values > 0, _PAID, np.where(values == 0, _FREE, _BLANK))
        np.add.at(self._closed, (segments[at], said.bucket[at], fates), 1)
        at_once = said.converts & (said.first_value > 0)
        np.add.at(self._payers[:, _AT_ONCE], segments[at_once], 1)
        np.add.at(self._payers[:, _IN_ALL], segments[at[said.paid_in[at] == said.bucket[at]]], 1)

    def refresh(self, segments: Array) -> Array:
        """Each of these campaigns' share, by the longest bucket that has closed."""
        closed, (at_once, in_all) = self._closed[segments], self._payers[segments].T
        pay_later = (at_once < in_all / 2).any() or not at_once.any()
        self.blank_is_free[segments] = blank_is_free = pay_later & (at_once <= in_all / 2)
        paid = closed[:, :, _PAID]
        known = paid + closed[:, :, _FREE] + closed[:, :, _BLANK] * blank_is_free[:, None]
        common, share = np.ones(paid.shape[1]), 1.0
        for bucket, (payers, of) in enumerate(zip(paid.sum(0), known.sum(0), strict=True)):
            # A bucket that has just begun to close leans on the one before.
            weight = min(_PRIOR_PAYERS / share, _PRIOR_CONVERSIONS) if bucket else 1.0
            common[bucket] = share = (payers + weight * share) / (of + weight)
        lifts = (paid.sum(1) + _PRIOR_PAYERS) / ((known * common).sum(1) + _PRIOR_PAYERS)
        fades = _REMEMBERED_PAYERS / np.maximum(np.maximum(at_once, in_all), _REMEMBERED_PAYERS)
        self._closed[segments] *= fades[:, None, None]
        self._payers[segments] *= fades[:, None]
        shares: Array = np.minimum(share * lifts, 1)
        return shares

    def forget(self, segments: Array) -> None:
        self._closed[segments] = self._payers[segments] = self.blank_is_free[segments] = 0

    def state(self, segments: Array) -> dict[str, Any]:
        return {name: array[segments] for name, array in vars(self).items()}

    def restore(self, state: Mapping[str, Any], segments: Array) -> None:
        for name, array in vars(self).items():
            array[segments] = state[name]
