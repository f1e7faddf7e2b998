"""The config file: each package's settings, composed and checked together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from agents.plan import Plan
from agents.settings.experiments import CanarySettings, ExperimentSettings
from agents.settings.features import FeatureSettings
from agents.settings.outage import OutageSettings
from agents.settings.publishing import PublishSettings
from bidloop.findings.settings import FindingsSettings
from bidloop_contract.config.campaigns import Campaigns
from bidloop_contract.config.inputs import InputConfig
from bidloop_contract.config.loading import check_tables, read_tables
from online_models.distillation.settings import NetSettings
from online_models.settings import ModelSettings
from state.settings import StateSettings
from streams.features import CAMPAIGN


class Config(InputConfig):
    """Everything that a config file says. The tables about events come from `InputConfig`."""

    features: FeatureSettings = FeatureSettings()
    model: ModelSettings = ModelSettings()
    net: NetSettings = NetSettings()
    publish: PublishSettings = PublishSettings()
    outage: OutageSettings = OutageSettings()
    canary: CanarySettings = CanarySettings()
    experiment: ExperimentSettings | None = None
    campaigns: Campaigns = ()
    findings: FindingsSettings | None = None
    # An empty table is validated, and so its paths are put beside the config.
    state: StateSettings = Field(default={})  # type: ignore[assignment]

    @model_validator(mode="after")
    def _features_exist(self) -> Self:
        if not self.plan().goals.is_plain and self.model.delay != "buckets":
            raise ValueError(
                f'delay = "{self.model.delay}" is a baseline for one goal with one window. '
                "Describe that under [join], or remove delay under [model]"
            )
        if self.experiment and self.experiment.goal not in (None, *self.goals):
            raise ValueError(f'[experiment] goal is "{self.experiment.goal}", which [goals] lacks')
        if self.findings:
            names = self.feature_names().categorical
            self.findings.fields(tuple(n for n in names if n not in self.features.personal))
        return self

    @field_validator("model")
    @classmethod
    def _river_has_it(cls, model: ModelSettings) -> ModelSettings:
        if model.kind == "river":
            from online_models.stock import stock_classifier  # River is slow to import

            stock_classifier(model)
        return model

    def exact_features(self) -> tuple[str, ...]:
        return tuple(name for name in self.plan().layout.exact if name != CAMPAIGN)

    def plan(self, *, timed: bool = True) -> Plan:
        """What the stages need to know. `timed` is false for logs without a time column."""
        return Plan.of(
            self.kinds(),
            self.feature_names(),
            timed=timed,
            join=self.join,
            goals=self.goal_heads(self.campaigns),
            features=self.features.model_copy(update={"personal": self._personal()}),
            history=self.history,
            model=self.model,
            net=self.net,
            publish=self.publish,
            outage=self.outage,
            canary=self.canary,
            experiment=self.experiment,
            missing=self.missing_words(),
        )

    def _personal(self) -> tuple[str, ...]:
        holding_users = [
            name
            for table in (self.impressions, self.clicks)
            if table
            for name in (*table.features, *table.numeric, *table.multi_valued)
            if table.feature_columns.get(name, name) in (table.user, "user") and name != CAMPAIGN
        ]
        return tuple(dict.fromkeys([*self.features.personal, *holding_users]))


def load_config(path: Path | str) -> Config:
    """Read a TOML config. Paths in it are relative to its folder."""
    path = Path(path)
    return parse_config(read_tables(path), folder=path.parent.absolute(), name=str(path))


def parse_config(tables: Mapping[str, Any], *, folder: Path, name: str = "config") -> Config:
    return check_tables(Config, tables, folder, name)
