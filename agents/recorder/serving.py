"""The versions as bidders held them, which score the rows of their time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.durations import MINUTE
from online_models.layout import Layout

if TYPE_CHECKING:
    from online_models.export.model import ModelFile  # ONNX is slow to import

SERVES_AFTER = 5 * MINUTE
"""From the close of a version's gate until bidders hold it."""


class Serving:
    def __init__(self) -> None:
        self._versions: list[tuple[int, int, ModelFile]] = []

    def add(self, start: int, number: int, model: "ModelFile") -> None:
        """It serves from `start` on, in the place of any other."""
        self._versions = [
            *(own for own in self._versions if own[0] < start),
            (start, number, model),
        ]

    def predict(
        self, slots: Array, layout: Layout, times: Array, names: Sequence[str]
    ) -> tuple[Array, Array]:
        """For rows in order of time: the version then in service, or 0, and its predictions."""
        numbers = np.zeros(len(times), np.int32)
        predictions = np.full((len(times), len(names)), np.nan, np.float32)
        while len(self._versions) > 1 and len(times) and self._versions[1][0] <= times[0]:
            del self._versions[0]
        bounds = [*times.searchsorted([start for start, _, _ in self._versions]), len(times)]
        for (_, number, model), first, end in zip(self._versions, bounds, bounds[1:], strict=False):
            if first < end:
                own = model.layout.translated(slots[first:end], layout)
                numbers[first:end], predictions[first:end] = number, model.score(own, names)
        return numbers, predictions
