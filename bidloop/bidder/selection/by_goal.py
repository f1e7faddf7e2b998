"""Scores in which each row's plain outputs are those of the goal that its campaign buys."""

from collections.abc import Sequence

import numpy as np

from bidloop.bidder.scoring.rows import Row
from bidloop.bidder.scoring.scorer import Scores
from bidloop.bidder.selection.retrieval import Scoring
from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.durations import format_duration
from bidloop_contract.models.outputs import (
    EXPECTED_VALUE,
    P_CONVERSION,
    P_VIEW_CONVERSION,
    VALUE,
    expected_value,
    of_goal,
)

_PLAIN = P_CONVERSION, P_VIEW_CONVERSION, VALUE
_REFUSED, _NONE = "(refused)", np.zeros((), np.float32)


class CampaignGoals:
    """A version knows the goals that the service's config gave, which may not be the bidder's."""

    def __init__(self, campaigns: Sequence[Campaign]) -> None:
        self.stated = {c.name: c for c in campaigns if c.goal or c.window}
        self.refusals: dict[str, str] = {}
        """By campaign, why the version that scored last cannot price it."""
        self._known: dict[tuple[int, ...], tuple[dict[str, str], dict[str, str]]] = {}

    def scoring(self, model: Scoring) -> Scoring:
        return _ByGoal(model, self) if self.stated else model

    def corrections(self, scores: Scores) -> dict[str, str]:
        """For the campaigns whose plain outputs are not their goal's, the goal to take."""
        key = scores.version, id(scores.manifest), len(scores.outputs)
        if (found := self._known.get(key)) is None:
            goals, refusals = {}, {}
            for name, campaign in self.stated.items():
                try:
                    goals[name] = _goal_to_take(campaign, scores)
                except LookupError as lack:
                    goals[name] = _REFUSED
                    refusals[name] = f'"{name}" gets no bid: version {scores.version} {lack}.'
            found = {name: goal for name, goal in goals.items() if goal}, refusals
            self._known = dict([*self._known.items()][-8:]) | {key: found}
        corrections, self.refusals = found
        return corrections


class _ByGoal:
    def __init__(self, model: Scoring, goals: CampaignGoals) -> None:
        self._model, self._goals = model, goals

    def score(self, rows: Sequence[Row], *, shared: Row | None = None) -> Scores:
        scores = self._model.score(rows, shared=shared)
        if not (corrections := self._goals.corrections(scores)):
            return scores
        goals = np.array([corrections.get(row["campaign"], "") for row in rows])
        outputs = dict(scores.outputs)
        for goal in set(goals.tolist()) - {""}:
            for kind in _PLAIN:
                if kind == P_CONVERSION or {kind, of_goal(kind, goal)} & outputs.keys():
                    own, others = (outputs.get(n, _NONE) for n in (of_goal(kind, goal), kind))
                    outputs[kind] = np.where(goals == goal, own, others)
        outputs[EXPECTED_VALUE] = expected_value(outputs)
        return Scores(scores.version, outputs, scores.manifest)


def _goal_to_take(campaign: Campaign, scores: Scores) -> str:
    """Empty if the plain outputs will do. Raises if nothing does."""
    manifest = scores.manifest
    listed = manifest and manifest.campaigns.get(campaign.name)
    served = listed.goal if listed else manifest and manifest.default_goal
    goal = campaign.goal or served or ""
    if not (manifest and goal in manifest.goals):
        if of_goal(P_CONVERSION, goal) in scores.outputs:
            return goal  # from a `FirstGuess`, or a scorer of the user's own
        known = ", ".join(f'"{name}"' for name in manifest.goals) if manifest else ""
        raise LookupError(f'does not predict "{goal}"' + (known and f", but only {known}"))
    whole = manifest.goals[goal].window
    window = listed.window if listed else whole
    if goal == served and campaign.window in (None, window):
        return ""
    if campaign.window in (None, whole):
        return goal
    raise LookupError(
        f'does not predict "{goal}" within {format_duration(campaign.window or 0)}. List the '
        "campaign with that window in the service's config"
    )
