"""A backtest's publishing: versions go to a folder, and serve as a bidder would have held them."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from agents.learner.snapshots import Snapshot
from agents.plan import Plan
from agents.publisher.stage import PublishDecision, Publisher
from bidloop_contract.arrays import Array
from bidloop_contract.durations import MINUTE

SERVES_AFTER = 5 * MINUTE
"""From the close of a version's gate until bidders hold it."""


class Versions:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.publisher = Publisher(plan)
        self.records: list[dict[str, Any]] = []
        self._folder, self._keep, self._names = folder, plan.publish.keep, plan.goals.predicted
        self._written: list[int] = []
        self._serving: list[tuple[int, int, PublishDecision]] = []

    def consider(self, snapshot: Snapshot, clock: int) -> None:
        decision = self.publisher.consider(snapshot)
        self.records.append(decision.record)
        if decision.version:
            number = decision.version.manifest.version
            decision.version.write(self._folder / str(number))
            self._serving.append((clock + SERVES_AFTER, number, decision))
            self._written.append(number)
            if len(self._written) > self._keep:
                shutil.rmtree(self._folder / str(self._written.pop(0)))

    def serve(self, slots: Array, times: Array) -> tuple[Array, Array]:
        numbers = np.zeros(len(times), np.int64)
        predictions = np.full((len(times), len(self._names)), np.nan, np.float32)
        while len(self._serving) > 1 and self._serving[1][0] <= times[0]:
            del self._serving[0]
        bounds = [*times.searchsorted([start for start, _, _ in self._serving]), len(times)]
        for (_, number, decision), first, end in zip(
            self._serving, bounds, bounds[1:], strict=False
        ):
            if first < end:
                numbers[first:end], predictions[first:end] = (
                    number,
                    decision.score(slots[first:end], self._names),
                )
        return numbers, predictions
