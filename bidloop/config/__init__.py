"""The config file: each package's settings, composed and checked together."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from agents.plan import Plan
from agents.settings.challengers import MAX_CHALLENGERS
from agents.settings.cluster import ClusterSettings
from agents.settings.experiments import CanarySettings, ExperimentSettings
from agents.settings.features import FeatureSettings
from agents.settings.findings import FindingsSettings
from agents.settings.outage import OutageSettings
from agents.settings.publishing import PublishSettings
from bidloop_contract.config.campaigns import Campaigns
from bidloop_contract.config.history import HistorySettings
from bidloop_contract.config.inputs import InputConfig
from bidloop_contract.config.loading import check_tables, read_tables
from bidloop_contract.events.kinds import Kind
from online_models.distillation.settings import NetSettings
from online_models.settings import ModelSettings
from state.settings import OutcomeSettings, StateSettings
from streams.creatives.settings import CreativeSettings
from streams.features import CAMPAIGN

_APPLIED = (
    *("impressions", "clicks", "conversions", "currencies", "join", "goals", "campaigns"),
    *("features", "model", "challengers", "outage", "findings", "creatives"),
)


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
    creatives: CreativeSettings | None = None
    challengers: dict[str, dict[str, Any]] = Field(default={}, max_length=MAX_CHALLENGERS)
    """Each `[challengers.NAME]` overrides keys of `[model]` and `[features]`."""
    cluster: ClusterSettings = ClusterSettings()
    outcomes: OutcomeSettings = OutcomeSettings()
    # An empty table is validated, and so its paths are put beside the config.
    state: StateSettings = Field(default={})  # type: ignore[assignment]

    _written: dict[str, Any] = PrivateAttr(default={})

    @model_validator(mode="after")
    def _features_exist(self) -> Self:
        if not self.plan().goals.is_plain and self.model.delay != "buckets":
            raise ValueError(
                f'delay = "{self.model.delay}" is a baseline for one goal with one window. '
                "Describe that under [join], or remove delay under [model]"
            )
        if self.experiment and self.experiment.goal not in (None, *self.goals):
            raise ValueError(f'[experiment] goal is "{self.experiment.goal}", which [goals] lacks')
        for rival in self.plan().challengers.values():
            self._river_has_it(rival.model)
        return self

    @field_validator("model")
    @classmethod
    def _river_has_it(cls, model: ModelSettings) -> ModelSettings:
        if model.kind == "river":
            from online_models.stock import stock_classifier  # River is slow to import

            stock_classifier(model)
        return model

    def has_files(self) -> bool:
        """Whether the ads are in log files. If not, only a live service has seen them."""
        return any(table and table.files for table in (self.impressions, self.clicks))

    def forgotten_folder(self) -> Path | None:
        """Where the list of forgotten users is, if users are followed."""
        if self.history:
            return self.history.audiences
        return self.folder / HistorySettings().audiences if self.identity else None

    def applied_tables(self) -> dict[str, Any]:
        """Those that all workers of a service share, as JSON. `bidloop apply` changes them."""
        tables = {name: own for name, own in self._written.items() if name in _APPLIED}
        for name in tables.keys() & {f"{kind}s" for kind in Kind}:
            tables[name] = {key: own for key, own in tables[name].items() if key != "files"}
        chosen = (
            c.model_dump(mode="json", include={"name", "goal", "window"}) for c in self.campaigns
        )
        tables["campaigns"] = [own for own in chosen if own["goal"] or own["window"]]
        found: dict[str, Any] = json.loads(json.dumps(tables, default=str))
        return found

    def revised(self, tables: Mapping[str, Any]) -> tuple[Plan, "Config"]:
        """With these in the place of its own `applied_tables`."""
        own = {k: v for k, v in self._written.items() if k not in (*_APPLIED, "experiment")}
        config = parse_config(own | dict(tables), folder=self.folder, name="The service's config")
        config = config.model_copy(update={"experiment": self.experiment})
        return config.plan(), config

    def exact_features(self) -> tuple[str, ...]:
        return tuple(name for name in self.plan().joining.exact if name != CAMPAIGN)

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
            identity=self.identity,
            model=self.model,
            net=self.net,
            publish=self.publish,
            outage=self.outage,
            canary=self.canary,
            experiment=self.experiment,
            missing=self.missing_words(),
            findings=self.findings,
            creatives=self.creatives,
            challengers=self.challengers,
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
    config = check_tables(Config, tables, folder, name)
    config._written = dict(tables)
    return config
