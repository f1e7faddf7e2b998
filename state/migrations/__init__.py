"""Stored data of format 1, brought to today's form as it is opened.

Each function takes data of either format, and leaves today's as it is. Format 1 kept features by
position, so they are given the names in the config, which may not have changed since.
"""

from collections.abc import Mapping
from typing import Any

STATE_FORMAT = 2
READABLE_FORMATS = (1, STATE_FORMAT)
ADDED_SETTINGS = ("join.memory", "model.river_input", "outage.publisher")
"""State depends on these, and that of format 1 takes whichever value it is opened with."""
DROPPED_SETTINGS = ("features.hierarchy",)
"""Format 1 lists these too, and state depends on them no longer."""


def upgrade_outage(outage: Mapping[str, Any]) -> dict[str, Any]:
    """An item of `outages` in a summary or a learner's report."""
    told = {"feed": "conversions", "cause": "went missing", "remedy": "Check the postbacks."}
    return {**told, "field": None, "believed": False, **outage}
