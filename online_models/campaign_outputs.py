"""Each campaign's goal and window, as shares of what the heads predict."""

from collections.abc import Mapping

import numpy as np

from bidloop_contract.config.goals import Goals
from online_models.goal_model import GoalModel
from online_models.goal_outputs import GoalOutputs
from online_models.slot_table import SlotTable
from online_models.value import ValueModel
from online_models.value.revenue import RevenueModel
from streams.features import CAMPAIGN


def campaign_outputs(
    goals: Goals,
    table: SlotTable,
    models: Mapping[str, GoalModel],
    values: Mapping[str, ValueModel | RevenueModel],
) -> GoalOutputs:
    names = table.names[CAMPAIGN].items()
    listed = sorted((int(table.slot_of[r]), n) for r, n in names if n in goals.campaigns)
    segments = np.array([0, *(slot + 1 for slot, _ in listed)])
    choices = [goals.of_campaign(name) for name in ("", *(name for _, name in listed))]
    tables = np.zeros((2, len(segments), len(goals.steps)))
    for column, (goal, head) in enumerate(goals.steps.items()):
        model, value = models[head.name], values[goal]
        assert isinstance(value, RevenueModel)
        own = np.flatnonzero([chosen == goal for chosen, _ in choices])
        edges = np.searchsorted(head.edges, [choices[row][1] for row in own])
        hazards = model.bucket_hazards(segments[own]).cumsum(axis=1)
        amounts = value.by_edge(segments[own], model.order_shares(segments[own]))
        for shares, by_edge in zip(tables, (hazards, amounts), strict=True):
            shares[own, column] = by_edge[np.arange(len(own)), edges] / by_edge[:, -1]
    return GoalOutputs(
        {goal: head.after for goal, head in goals.steps.items()},
        {goal: models[head.name].view_lift for goal, head in goals.steps.items()},
        [slot for slot, _ in listed],
        *tables.tolist(),
    )
