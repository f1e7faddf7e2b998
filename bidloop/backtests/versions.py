"""A backtest's publishing: versions go to a folder, and serve as a bidder would have held them."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agents.learner.snapshots import Snapshot
from agents.plan import Plan
from agents.publisher.stage import Publisher
from agents.recorder.serving import SERVES_AFTER
from online_models.export.model import ModelFile


class Versions:
    def __init__(
        self, plan: Plan, folder: Path, serve: Callable[[int, int, ModelFile], None]
    ) -> None:
        self.publisher = Publisher(plan)
        self.records: list[dict[str, Any]] = []
        self._folder, self._keep, self._serve = folder, plan.publish.keep, serve
        self._written: list[int] = []

    @property
    def is_current(self) -> bool:
        """Whether the last snapshot became a version."""
        return bool(self.records and self.records[-1]["published"])

    def consider(self, snapshot: Snapshot, clock: int) -> None:
        decision = self.publisher.consider(snapshot)
        self.records.append(decision.record)
        if decision.version and decision.model:
            number = decision.version.manifest.version
            decision.version.write(self._folder / str(number))
            self._serve(clock + SERVES_AFTER, number, decision.model)
            self._written.append(number)
            if len(self._written) > self._keep:
                shutil.rmtree(self._folder / str(self._written.pop(0)))
