"""From a match's score to the chance that it is right, as logins show it.

A match is seen to be wrong if its two devices have different logins. But people who log in on one
device tend to log in on the other, so right matches are checked more often than wrong ones. The
wrong ones are therefore set against how many would have been seen had all been wrong.
"""

from bisect import bisect_right
from typing import Any

from msgspec import Struct, msgpack

from online_models.metrics import wilson_interval
from state.profiles import CALIBRATION, ProfileStore

EDGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
"""The least score of each grade. One below the first is no match."""
_SIMULATED = (0.5, 0.5, 0.72, 0.78, 0.83, 0.9)
"""Each grade's precision among simulated households, which holds until logins say otherwise."""
_PRIOR_CHECKS, _MOST_CHECKS = 5.0, 500.0
_DAYS_A_CHECK = 2 * 28
"""A match counts on each day of both its devices, so a brief one weighs less than a lasting one."""


class _Tally(Struct, array_like=True):
    """Of devices' best matches."""

    all: float = 0.0
    with_login: float = 0.0
    wrong: float = 0.0

    @property
    def checks(self) -> float:
        """How many would have been seen to be wrong, had all been."""
        return self.with_login**2 / max(self.all, 1e-9)


def grade_of(score: float) -> int:
    return bisect_right(EDGES, score) - 1


class Calibration:
    def __init__(self, store: ProfileStore) -> None:
        self._store, stored = store, store.read(CALIBRATION, 0)
        self._tallies = [_Tally() for _ in EDGES]
        if stored:
            self._tallies = msgpack.decode(stored, type=list[_Tally])

    def add(self, grade: int, *, with_login: bool, wrong: bool) -> None:
        tally = self._tallies[grade]
        kept = min(_MOST_CHECKS / max(tally.checks, 1), 1)
        counts = zip(
            (tally.all, tally.with_login, tally.wrong), (1, with_login, wrong), strict=True
        )
        self._tallies[grade] = _Tally(
            *(count * kept + new / _DAYS_A_CHECK for count, new in counts)
        )
        self._store.write(CALIBRATION, 0, msgpack.encode(self._tallies))

    def confidence(self, grade: int) -> float:
        tally = self._tallies[grade]
        wrong = tally.wrong + _PRIOR_CHECKS * (1 - _SIMULATED[grade])
        return min(max(round(1 - wrong / (tally.checks + _PRIOR_CHECKS), 2), 0.0), 0.99)

    def summary(self, least: float) -> dict[str, Any]:
        """`precision` is that of the grades whose confidence is enough, or None without logins.

        Its `interval` is Wilson's, at 95%.
        """

        def measured(tallies: list[_Tally]) -> dict[str, Any]:
            checks, wrong = sum(t.checks for t in tallies), sum(t.wrong for t in tallies)
            if checks < _PRIOR_CHECKS:
                return {"checks": round(checks), "precision": None, "interval": None}
            right = max(checks - wrong, 0.0)
            bounds = [min(bound / checks, 1.0) for bound in wilson_interval(right, checks)]
            return {"checks": round(checks), "precision": right / checks, "interval": bounds}

        grades = [
            {
                "score": edge,
                "confidence": self.confidence(grade),
                **measured([self._tallies[grade]]),
            }
            for grade, edge in enumerate(EDGES)
        ]
        used = [own for grade, own in enumerate(self._tallies) if self.confidence(grade) >= least]
        return {"least_confidence": least, "grades": grades, **measured(used)}
