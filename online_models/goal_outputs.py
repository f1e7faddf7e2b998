"""From the heads to the outputs, where there are several goals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.models.outputs import (
    EXPECTED_VALUE,
    P_CLICK,
    P_CONVERSION,
    P_STEP,
    P_VIEW_CONVERSION,
    VALUE,
    expected_value,
    of_goal,
)

Column = Any
"""A number for each row: an array, or a value in an ONNX graph."""


@dataclass(frozen=True)
class GoalOutputs:
    """All of it is JSON. The tables have a row for any other campaign, then one for each listed."""

    after: dict[str, str | None]
    """The G goals, each with the step before it."""
    view_lifts: dict[str, float]
    """For a later step, its hazard after a view-through over that after a click."""
    campaigns: list[int]
    """The slots of the campaigns with a goal or a window of their own, rising."""
    hazard_shares: list[list[float]]
    """[1 + C, G]: the share of a goal's hazard within the campaign's window, or 0 if not its."""
    value_shares: list[list[float]]
    """The same for a goal's value."""

    def compose(
        self,
        heads: Mapping[str, Column],
        hazards: Mapping[str, Column],
        by_campaign: Callable[[Array], Column],
        chance: Callable[[Column], Column],
    ) -> dict[str, Column]:
        """The outputs that these heads allow. Only + and × are used, so a graph can follow it.

        `by_campaign` gives each row its item of a table's column, and `chance` is 1 − exp(−hazard).
        """
        outputs = {name: heads[name] for name in [P_CLICK] if name in heads}
        terms: dict[str, list[Column]] = {P_CONVERSION: [], P_VIEW_CONVERSION: [], VALUE: []}
        tables = np.array([self.hazard_shares, self.value_shares], np.float32)
        for (goal, after), (shares, worth) in zip(
            self.after.items(), tables.transpose(2, 0, 1), strict=True
        ):
            head = of_goal(P_STEP if after else P_CONVERSION, goal)
            click, view, value = (of_goal(kind, goal) for kind in terms)
            if head not in heads:
                continue
            own = hazards[head] * by_campaign(shares)
            if after is None:
                outputs[click] = heads[head]
                terms[P_CONVERSION].append(chance(own))
                if view in heads:
                    outputs[view] = heads[view]
                    terms[P_VIEW_CONVERSION].append(heads[view] * by_campaign(np.sign(shares)))
            else:
                before, lift = outputs[of_goal(P_CONVERSION, after)], self.view_lifts[goal]
                outputs[click] = before * heads[head]
                terms[P_CONVERSION].append(before * chance(own))
                if (before := outputs.get(of_goal(P_VIEW_CONVERSION, after))) is not None:
                    outputs[view] = before * chance(hazards[head] * lift)
                    terms[P_VIEW_CONVERSION].append(before * chance(own * lift))
            if value in heads:
                outputs[value] = heads[value]
                terms[VALUE].append(heads[value] * by_campaign(worth))
        plain = {kind: sum(own[1:], start=own[0]) for kind, own in terms.items() if own}
        return outputs | plain | {EXPECTED_VALUE: expected_value(outputs | plain)}

    def predict(
        self, heads: Mapping[str, Array], scores: Mapping[str, Array], campaigns: Array
    ) -> dict[str, Array]:
        """`campaigns` has each row's slot."""
        hazards = {name: np.exp(np.minimum(own, 60)) for name, own in scores.items()}
        rows = self.rows_of(campaigns)
        return self.compose(heads, hazards, lambda table: table[rows], lambda h: -np.expm1(-h))

    def rows_of(self, campaigns: Array) -> Array:
        listed = np.array([*self.campaigns, np.iinfo(np.int32).max])
        found = listed.searchsorted(campaigns)
        return np.where(listed[found] == campaigns, found + 1, 0)
