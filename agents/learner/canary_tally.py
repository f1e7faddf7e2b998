"""What each arm of a canary has bought and earned, by the marks that bidders logged."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.plan import Plan
from bidloop_contract.arrays import Array
from state.open_index import OpenIndex
from streams.examples import Examples, RowType, head_tag
from streams.features import CAMPAIGN
from streams.hashing import murmur3

SUMS = (
    *("impressions", "priced", "spend", "spend_squares"),
    *("clicks", "conversions", "valued", "revenue", "revenue_squares"),
)
"""`priced` and `valued` count those with a known amount. A lone click is an impression too."""
_TRIALS_KEPT = 4


class CanaryTally:
    """An outcome counts as it arrives, and revenue is that of first orders."""

    def __init__(self, plan: Plan) -> None:
        self._join, self._goals = plan.join, plan.goals
        codes = murmur3(list(plan.goals.campaigns)).tolist()
        tags = (head_tag(plan.goals.steps[goal]) for goal, _ in plan.goals.campaigns.values())
        self._own_goals = dict(zip(codes, tags, strict=True))
        self._impressions = OpenIndex(np.dtype(np.int32))
        self._clicks = OpenIndex(np.dtype(np.int32))
        self._trials: dict[int, dict[str, Any]] = {}

    def add(self, rows: Examples, clock: int) -> None:
        if self._trials or rows.canary.any():
            marks = self._marks(rows)
            numbers, counts = np.unique(np.abs(marks[marks != 0]), return_counts=True)
            for number in numbers[np.argsort(counts)[-_TRIALS_KEPT:]].tolist():
                own = np.flatnonzero(np.abs(marks) == number)
                self._count(number, rows, own, marks[own] > 0)
            by_use = sorted(self._trials, key=lambda number: self._trials[number]["latest"])
            self._trials = {number: self._trials[number] for number in by_use[-_TRIALS_KEPT:]}
            self._impressions.expire(clock - self._join.click_window)
            self._clicks.expire(clock - self._goals.reach)

    def summary(self) -> dict[str, Any]:
        """By version: when its first impression arrived, and each arm's sums."""
        return {
            str(number): {
                "since": trial["since"],
                "control": dict(zip(SUMS, trial["sums"][0].tolist(), strict=True)),
                "canary": dict(zip(SUMS, trial["sums"][1].tolist(), strict=True)),
            }
            for number, trial in sorted(self._trials.items())
        }

    def state(self) -> dict[str, Any]:
        indexes = self._impressions, self._clicks
        return {
            "trials": sorted(self._trials.items()),
            "open": [[each.keys, each.opened, each.notes[: len(each)]] for each in indexes],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._trials = dict(state["trials"])
        for index, entries in zip((self._impressions, self._clicks), state["open"], strict=True):
            _remember(index, *entries)

    def _marks(self, rows: Examples) -> Array:
        """Each row's mark. A click has its impression's, and a conversion its click's."""
        marks = rows.canary.copy()
        for index, parents, child in (
            (self._impressions, [RowType.IMPRESSION], RowType.CLICK),
            (self._clicks, [RowType.CLICK, RowType.LONE_CLICK], RowType.CONVERSION),
        ):
            opening = np.isin(rows.row_type, parents) & (marks != 0)
            _remember(index, rows.key[opening], rows.due[opening], marks[opening])
            asking = np.flatnonzero(rows.row_type == child)
            asking = self._of_own_goal(rows, asking) if child == RowType.CONVERSION else asking
            opened = rows.opened[asking]
            # A later step opened with the step before, and so some time after its click.
            since = np.where(rows.head[asking] == 0, opened, rows.due[asking] - self._goals.reach)
            found = index.find(rows.key[asking], since, opened)
            marks[asking] = np.where(found < 0, 0, index.notes[found])
        return marks

    def _of_own_goal(self, rows: Examples, conversions: Array) -> Array:
        usual = head_tag(self._goals.steps[self._goals.default])
        campaigns = rows.features["hash"][CAMPAIGN][conversions].tolist()
        wanted = [self._own_goals.get(campaign, usual) for campaign in campaigns]
        own: Array = conversions[rows.head[conversions] == np.array(wanted, np.uint32)]
        return own

    def _count(self, number: int, rows: Examples, own: Array, on_trial: Array) -> None:
        row_type = rows.row_type[own]
        shown, converts = row_type <= RowType.LONE_CLICK, row_type == RowType.CONVERSION
        clicks = (row_type == RowType.CLICK) | (row_type == RowType.LONE_CLICK)
        prices, values = _known(shown, rows.price[own]), _known(converts, rows.first_value[own])
        empty = {"since": int(rows.due[own[0]]), "sums": np.zeros((2, len(SUMS)))}
        trial = self._trials.setdefault(number, empty)
        trial["latest"] = int(rows.due[own[-1]])
        amounts = np.column_stack([shown, *prices, clicks, converts, *values])
        np.add.at(trial["sums"], on_trial.astype(np.intp), amounts)  # in order, whatever the batch


def _known(where: Array, amounts: Array) -> tuple[Array, Array, Array]:
    known = where & np.isfinite(amounts)
    kept = np.where(known, np.maximum(amounts, 0), 0).astype(np.float64)
    return known, kept, kept**2


def _remember(index: OpenIndex, keys: Array, opened: Array, marks: Array) -> None:
    index.add(keys, opened)
    index.notes[len(index) - len(keys) : len(index)] = marks
