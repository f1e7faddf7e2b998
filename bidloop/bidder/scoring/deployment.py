"""All that the model topic tells a bidder at one moment, and what it means for one auction."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from bidloop.bidder.scoring.rows import Row
from bidloop.bidder.scoring.scorer import Scorer, Scores
from bidloop_contract.events.scalars import is_placeholder
from bidloop_contract.models.experiment import Canary, Cell, Experiment
from bidloop_contract.models.manifest import Version, VersionError
from bidloop_contract.models.uplift import Uplift


@dataclass(frozen=True)
class Assignment:
    """How to bid in one auction. It scores like a `Model`, always with the same version."""

    scorer: Scorer
    cell: Cell | None = None
    """None outside an experiment."""
    canary: int | None = None
    """The version on trial, if this auction is in either arm of the trial."""
    uplift: Uplift | None = None
    experiment: Experiment | None = None

    @property
    def version(self) -> int:
        return self.scorer.manifest.version

    @property
    def holdout(self) -> bool:
        return self.cell is not None and self.cell.holdout

    def score(self, rows: Sequence[Row], *, shared: Row | None = None) -> Scores:
        return self.scorer.run(self.scorer.encoder.encode(rows, shared))

    def factor(self, features: Row) -> float:
        """What the cell multiplies the expected value by, given the request's features."""
        if self.cell is None:
            return 1.0
        if self.cell.value == "incremental" and self.uplift:
            return self.cell.factor * self.uplift.incrementality(features)
        return self.cell.factor

    def marks(self) -> dict[str, int]:
        """The fields to log with the impression."""
        return {"version": self.version} | ({"canary": self.canary} if self.canary else {})


@dataclass(frozen=True)
class Deployment:
    current: Scorer
    others: Mapping[int, Scorer] = field(default_factory=dict)
    """The versions that the canary and the cells name."""
    canary: Canary | None = None
    experiment: Experiment | None = None

    @classmethod
    def of(
        cls, current: Version, experiment: Experiment | None, read: Callable[[int], Version | None]
    ) -> Self:
        """From disk. `read` gives a version that a cell names."""
        scorer, others = Scorer(current), {}
        for number in experiment.versions if experiment else ():
            with suppress(VersionError):  # `problem` tells
                if number == current.manifest.version:
                    others[number] = scorer
                elif version := read(number):
                    others[number] = Scorer(version)
        return cls(scorer, others, experiment=experiment)

    def assign(self, auction: str, user: str | None, at: float | None) -> Assignment:
        cell = self._cell(auction, user, time.time() if at is None else at)
        scorer, on_trial = self.current, None
        if cell and cell.version:
            scorer = self.others.get(cell.version, scorer)
        elif self.canary and (trial := self.others.get(self.canary.version)):
            scorer, on_trial = trial if self.canary.takes(auction) else scorer, self.canary.version
        return Assignment(scorer, cell, on_trial, self.uplift, self.experiment)

    @cached_property
    def uplift(self) -> Uplift | None:
        keys = self.experiment and self.experiment.uplift
        try:
            return Uplift.from_json(keys) if keys else None
        except ValueError:
            return None  # `problem` tells

    @cached_property
    def problem(self) -> str | None:
        """Which cell cannot bid as it is meant to."""
        for cell in self.experiment.cells if self.experiment else ():
            if cell.version and cell.version not in self.others:
                return f'cell "{cell.name}" lacks version {cell.version}, and uses the current one'
            if cell.value == "incremental" and self.uplift is None:
                return f'cell "{cell.name}" has no uplift model yet, and bids on attributed value'
        return None

    def _cell(self, auction: str, user: str | None, at: float) -> Cell | None:
        if self.experiment is None or not self.experiment.runs_at(at):
            return None
        if user is None or is_placeholder(user):
            return self.experiment.payer_of(auction)
        return self.experiment.cell_of(user)
