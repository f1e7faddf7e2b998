"""The part of a config that says which events there are, and where they go."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import model_validator

from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.config.goals import Goal, Goals
from bidloop_contract.config.history import PREFIX, HistorySettings
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.config.loading import check_tables, read_tables
from bidloop_contract.config.presets import preset_of
from bidloop_contract.config.sources import Sources
from bidloop_contract.events.kinds import FeatureNames, Kind


class InputConfig(Sources):
    """All that a producer needs. The service's `Config` adds the other tables."""

    join: JoinSettings = JoinSettings()
    goals: dict[str, Goal] = {}
    history: HistorySettings | None = None
    kafka: KafkaSettings = KafkaSettings()

    @model_validator(mode="after")
    def _goals_are_stated_once(self) -> Self:
        moved = {"goal": "events", "conversion_window": "window", "buckets": "buckets"}
        for key in sorted(moved.keys() & self.join.model_fields_set) if self.goals else ():
            raise ValueError(f"with [goals], [join] has no {key}. Set {moved[key]} for each goal")
        if self.goals and Kind.CONVERSION not in self.kinds():
            raise ValueError("[goals] needs events to reach them by. Add [conversions]")
        if self.goal_heads().views and Kind.IMPRESSION not in self.kinds():
            raise ValueError("a goal's view_window needs impressions. Add [impressions]")
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        """From a whole config. Other tables are passed over, unless they look like a slip."""
        tables = {
            name: table
            for name, table in read_tables(path).items()
            if not isinstance(table, dict | list)
            or difflib.get_close_matches(name.lower(), cls.model_fields, cutoff=0.75)
        }
        return check_tables(cls, tables, path.parent.absolute(), str(path))

    def attributes_by_user(self) -> bool:
        return self.join.attribution != "none"

    def attributes_live(self) -> bool:
        return (
            self.attributes_by_user() and bool(self.history) and "conversions" in self.kafka.rekey
        )

    def goal_events(self) -> tuple[str, ...]:
        return tuple(event for head in self.goal_heads().steps.values() for event in head.events)

    def goal_heads(self, campaigns: Iterable[Campaign] = ()) -> Goals:
        preset = preset_of(self.table(Kind.CONVERSION).preset, Kind.CONVERSION)
        return Goals.of(self.join, self.goals, campaigns, preset.event_prefix)

    def logged_history(self) -> tuple[str, ...]:
        return self.history.feature_names if self.history and self.history.logged else ()

    def feature_names(self) -> FeatureNames:
        names = super().feature_names()
        if self.history is None:
            return names
        numeric = (*names.numeric, *(PREFIX + name for name in self.history.numeric))
        several = (*names.multi_valued, *self.history.multi_valued)
        return FeatureNames(
            names.categorical, tuple(dict.fromkeys(numeric)), tuple(dict.fromkeys(several))
        )
