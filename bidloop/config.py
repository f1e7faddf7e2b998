"""The config file: each package's settings, composed and checked together."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from agents.experiment_settings import CanarySettings, ExperimentSettings
from agents.feature_settings import FeatureSettings
from agents.plan import Plan
from agents.settings import JoinSettings, OutageSettings, PublishSettings
from bidloop.campaigns import Campaigns
from bidloop.findings.settings import FindingsSettings
from online_models.layout import CAMPAIGN
from online_models.net_settings import NetSettings
from online_models.settings import ModelSettings
from state.settings import StateSettings
from streams.errors import InputError
from streams.frames import FeatureNames
from streams.kafka.settings import KafkaSettings
from streams.profiles.settings import PREFIX, HistorySettings
from streams.sources import Sources


class Config(Sources):
    """Everything that a config file says. The tables about logs come from `Sources`."""

    join: JoinSettings = JoinSettings()
    features: FeatureSettings = FeatureSettings()
    model: ModelSettings = ModelSettings()
    net: NetSettings = NetSettings()
    publish: PublishSettings = PublishSettings()
    outage: OutageSettings = OutageSettings()
    history: HistorySettings | None = None
    canary: CanarySettings = CanarySettings()
    experiment: ExperimentSettings | None = None
    campaigns: Campaigns = ()
    findings: FindingsSettings | None = None
    kafka: KafkaSettings = KafkaSettings()
    # An empty table is validated, and so its paths are put beside the config.
    state: StateSettings = Field(default={})  # type: ignore[assignment]

    @model_validator(mode="after")
    def _features_exist(self) -> Self:
        self.plan()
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

    def attributes_by_user(self) -> bool:
        return self.join.attribution != "none"

    def attributes_live(self) -> bool:
        return (
            self.attributes_by_user() and bool(self.history) and "conversions" in self.kafka.rekey
        )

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

    def plan(self, *, timed: bool = True) -> Plan:
        """What the stages need to know. `timed` is false for logs without a time column."""
        return Plan.of(
            self.kinds(),
            self.feature_names(),
            timed=timed,
            join=self.join,
            features=self.features.model_copy(update={"personal": self._personal()}),
            history=self.history,
            model=self.model,
            net=self.net,
            publish=self.publish,
            outage=self.outage,
            canary=self.canary,
            experiment=self.experiment,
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


def load_config(path: Path) -> Config:
    """Read a TOML config. Paths in it are relative to its folder."""
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: the config cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the config is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: the config is not valid TOML: {error}.") from None
    return parse_config(tables, folder=path.parent.absolute(), name=str(path))


def parse_config(tables: Mapping[str, Any], *, folder: Path, name: str = "config") -> Config:
    """Check a config's tables. Validators find `folder` in their context."""
    try:
        return Config.model_validate(tables, context={"folder": folder})
    except ValidationError as error:
        problems = (f"{name}: {_explain(problem)}" for problem in error.errors())
        raise InputError("\n".join(problems)) from None


def _explain(problem: ErrorDetails) -> str:
    path = [part for part in problem["loc"] if isinstance(part, str)]
    if problem["type"] == "extra_forbidden":
        *tables, key = path
        known = list(_section_at(tables).model_fields)
        close = difflib.get_close_matches(key, known, n=1)
        hint = f'Did you mean "{close[0]}"?' if close else f"Known keys: {', '.join(known)}."
        where = f" under [{'.'.join(tables)}]" if tables else ""
        return f'unknown key "{key}"{where}. {hint}'
    message = problem["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if not path:
        return message
    return " ".join([f"[{path[0]}]", *path[1:]]) + f": {message}"


def _section_at(tables: list[str]) -> type[BaseModel]:
    section: type[BaseModel] = Config
    for table in tables:
        if field := section.model_fields.get(table):
            choices = (field.annotation, *get_args(field.annotation))
            inner = (c for c in choices if isinstance(c, type) and issubclass(c, BaseModel))
            section = next(inner, section)
    return section
