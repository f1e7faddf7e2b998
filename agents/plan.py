"""Everything that the stages need to know, with nothing about files or Kafka."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from agents.joiner.plan import JoinPlan
from agents.settings.challengers import overridden
from agents.settings.experiments import CanarySettings, ExperimentSettings
from agents.settings.features import FeatureSettings
from agents.settings.findings import FindingsSettings
from agents.settings.outage import OutageSettings
from agents.settings.publishing import PublishSettings
from bidloop_contract.config.goals import GoalHead, Goals
from bidloop_contract.config.history import HistorySettings
from bidloop_contract.config.identity import IdentitySettings
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.durations import format_duration
from bidloop_contract.events.kinds import FeatureNames, Kind
from bidloop_contract.limits import MAX_ID_BYTES
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE, Pseudonyms
from online_models.distillation.settings import NetSettings
from online_models.layout import IndexSource, Layout
from online_models.settings import ModelSettings
from streams.creatives.settings import CreativeSettings
from streams.features import CAMPAIGN

TUNABLE = {
    "join": {"reorder"},
    "model": {"drift", "campaign_drift"},
    "features": {"min_count", "forget_after", "found_crosses", "working_set", "capacity"},
    "outage": {"detect", "missing", "longest"},
}
_NAME_BYTES = 48  # enough for an alarm to name a publisher
_PUBLISHERS = "publisher", "site", "property", "domain", "app", "bundle", "source", "placement"


@dataclass(frozen=True)
class Plan:
    kinds: tuple[Kind, ...]
    layout: Layout
    timed: bool
    join: JoinSettings
    goals: Goals
    features: FeatureSettings
    model: ModelSettings
    net: NetSettings
    publish: PublishSettings
    outage: OutageSettings
    canary: CanarySettings
    experiment: ExperimentSettings | None
    watched: str = CAMPAIGN
    publisher: str | None = None
    """The fields that stand for the advertiser and the publisher, which the guard watches."""
    history: HistorySettings | None = None
    """With its `vertical` filled in."""
    identity: IdentitySettings | None = None
    pseudonyms: Pseudonyms | None = None
    """None where users are not followed."""
    missing: tuple[str, ...] = ()
    """What stands for no value in a feature, which a version has to know."""
    described: Mapping[str, str | None] = field(default_factory=dict)
    """The features that outcomes give as their `creative` and `publisher`."""
    challengers: Mapping[str, "Plan"] = field(default_factory=dict)
    creatives: CreativeSettings | None = None
    trainers: int = 1
    """More only in a backtest."""

    @classmethod
    def of(
        cls, kinds: tuple[Kind, ...], names: FeatureNames, *, timed: bool = True, **tables: Any
    ) -> "Plan":
        """A plan from the config's tables, with defaults for those left out."""
        join = tables.get("join", JoinSettings())
        goals = tables.get("goals") or Goals.of(join)
        features = tables.get("features", FeatureSettings())
        outage = tables.get("outage", OutageSettings())
        parents = [c[c.index(CAMPAIGN) + 1] for c in features.hierarchy if CAMPAIGN in c[:-1]]
        usual = [name for name in names.categorical if name == "advertiser"]
        if ignored := {outage.field, outage.publisher} & {*features.ignore}:
            raise ValueError(
                f'[outage] watches "{min(map(str, ignored))}", so it cannot be ignored'
            )
        watched = outage.field or next(
            name for name in (*parents, *usual, CAMPAIGN) if name not in features.ignore
        )
        unnamed = (*features.personal, *features.ignore)
        named = tuple(name for name in names.categorical if name not in unnamed)
        history = tables.get("history") and _fitted(tables["history"], names, features.personal)
        model, creatives = tables.get("model", ModelSettings()), tables.get("creatives")
        described = (tables.get("findings") or FindingsSettings()).fields(named)
        if creatives:
            _check_creatives(creatives.feature, named, model)
            described["creative"] = described["creative"] or creatives.feature
        exact = [watched, creatives.feature] if creatives else [watched]
        plan = cls(
            kinds=kinds,
            layout=features.layout(names, timed=timed, also_exact=exact),
            timed=timed,
            join=join if timed else join.without_time(),
            goals=goals if timed else goals.without_time(),
            features=features,
            model=model,
            net=tables.get("net", NetSettings()),
            publish=tables.get("publish", PublishSettings()),
            outage=outage,
            canary=tables.get("canary", CanarySettings()),
            experiment=tables.get("experiment"),
            watched=watched,
            publisher=_publisher_of(named, outage.publisher),
            history=history,
            identity=tables.get("identity"),
            pseudonyms=Pseudonyms.or_throwaway() if history else None,
            missing=tables.get("missing", ()),
            described=described,
            creatives=creatives,
        )
        challengers = tables.get("challengers", {}).items()
        return replace(plan, challengers={n: plan._rival(names, n, own) for n, own in challengers})

    def _rival(self, names: FeatureNames, name: str, keys: Mapping[str, Any]) -> "Plan":
        own = overridden(name, keys, model=self.model, features=self.features)
        exact = [self.watched, self.creative] if self.creative else [self.watched]
        try:
            layout = own["features"].layout(names, timed=self.timed, also_exact=exact)
        except ValueError as error:
            raise ValueError(
                f"[challengers.{name}]{str(error).removeprefix('[features]')}"
            ) from None
        rival = replace(self, layout=layout, **own)
        if rival.model.delay != "buckets" and not self.goals.is_plain:
            raise ValueError(
                f"[challengers.{name}] delay is a baseline for one goal with one window"
            )
        if blurred := self.joining.blurs_otherwise(rival.joining):
            raise ValueError(f'[challengers.{name}] cannot resize "{blurred}", which is personal')
        return rival

    @cached_property
    def joining(self) -> JoinPlan:
        """What the joiner has to keep of each event for these models."""
        layout, personal = self.layout, self.features.personal
        hashed = layout.having(IndexSource.HASHED, IndexSource.EXACT)
        texts = {self.publisher: _NAME_BYTES} if self.publisher else {}
        texts |= dict.fromkeys(filter(None, self.described.values()), MAX_ID_BYTES)
        if self.model.kind == "river":  # it gets values by name
            single = (f.name for f in hashed if f.width == 1 and f.name not in personal)
            texts |= dict.fromkeys(single, MAX_ID_BYTES)
        own = JoinPlan(
            self.kinds,
            self.join,
            self.goals,
            categorical={f.name: f.width for f in hashed},
            numeric=tuple(layout.numeric),
            exact=tuple(layout.exact),
            texts=texts | dict.fromkeys(layout.exact, MAX_ID_BYTES),
            personal={f.name: f.edges or f.size for f in layout.fields if f.name in personal},
            pseudonyms=self.pseudonyms,
            has_signals=bool(self.identity and self.history),
            vertical=(self.history and self.history.vertical) or CAMPAIGN,
        )
        return own.including(rival.joining for rival in self.challengers.values())

    @property
    def converting(self) -> tuple[GoalHead, ...]:
        """The goal heads, unless there are no conversions."""
        return self.goals.heads if Kind.CONVERSION in self.kinds else ()

    @property
    def creative(self) -> str | None:
        """The field whose values have content, unless a challenger goes without it."""
        feature = self.creatives and self.creatives.feature
        return feature if feature in self.layout.exact and self.model.kind != "river" else None

    @property
    def has_stock_model(self) -> bool:
        return any(own.model.kind == "river" for own in (self, *self.challengers.values()))

    @property
    def looks_ahead(self) -> bool:
        return any(own.model.delay == "oracle" for own in (self, *self.challengers.values()))

    def table_of(self, head: GoalHead) -> str:
        """Where its outcomes are. The only goal of a config without [goals] has a name here."""
        name = head.goal or re.sub(r"\W", "_", self.join.goal_name, flags=re.ASCII)
        return f"{'views' if head.of_views else 'goal'}.{name}"

    def tuning(self) -> dict[str, Any]:
        """The settings that change the outcome, and that a live service may change on its way."""
        return {
            table: getattr(self, table).model_dump(mode="json", include=keys)
            for table, keys in TUNABLE.items()
        }

    def tuned(self, tuning: Mapping[str, Any]) -> "Plan":
        """The plan with the values of another's `tuning`."""
        changed = {}
        for table, values in tuning.items():
            settings = getattr(self, table)
            read = type(settings)(**values)
            changed[table] = settings.model_copy(update={key: getattr(read, key) for key in values})
        return replace(self, **changed)

    def settings(self) -> dict[str, Any]:
        """Those that a challenger can override."""
        return self.model.model_dump(mode="json") | self.features.model_dump(mode="json")

    def fingerprint(self) -> dict[str, Any]:
        """The settings that stored state depends on. Any other may change between two runs."""
        join = self.join.model_dump(mode="json", exclude={"reorder", "attribution", "view_window"})
        model = self.model.model_dump(mode="json", exclude={"drift", "campaign_drift"})
        history: dict[str, Any] = {}
        if self.history and self.pseudonyms:
            history = self.history.model_dump(mode="json", include={"horizons", "vertical"})
            history["key"] = f"{KEY_VARIABLE}: {self.pseudonyms.check}"
        identity = self.identity.model_dump(mode="json") if self.identity else {}
        heads = () if self.goals.is_plain else self.goals.heads
        return {
            **{f"goals.{head.name}": _described(head) for head in heads},
            **{f"challengers.{name}": own.settings() for name, own in self.challengers.items()},
            **{f"history.{key}": value for key, value in history.items()},
            **{f"identity.{key}": value for key, value in identity.items()},
            "inputs": [kind.value for kind in self.kinds],
            "features": [
                [f.name, f.source.name.lower(), f.size, f.width, list(f.edges)]
                for f in self.layout.fields
            ],
            "outage.field": self.watched,
            "outage.publisher": self.publisher,
            **{f"join.{key}": value for key, value in join.items()},
            **{f"model.{key}": value for key, value in model.items()},
        }


def _described(head: GoalHead) -> dict[str, Any]:
    edges = [format_duration(edge) for edge in head.edges]
    return {"events": sorted(head.events), "after": head.after, "buckets": edges}


def _check_creatives(feature: str, choices: tuple[str, ...], model: ModelSettings) -> None:
    if feature not in choices:
        raise ValueError(
            f'[creatives] feature is "{feature}", and takes only a categorical feature that is '
            f"neither personal nor ignored: {', '.join(choices) or 'there is none'}"
        )
    if model.kind == "river":
        raise ValueError('[creatives] needs kind = "fm" or "lr" under [model]')


def _publisher_of(choices: tuple[str, ...], chosen: str | None) -> str | None:
    if chosen and chosen not in choices:
        raise ValueError(
            f'[outage] publisher is "{chosen}", and takes only a categorical feature that is not '
            f"personal: {', '.join(choices) or 'there is none'}"
        )
    usual = (
        name
        for word in _PUBLISHERS
        for name in choices
        if re.fullmatch(rf"(?:.*[._ ])?{word}[._ ]?(?:id|name)?", name, re.IGNORECASE)
    )
    return chosen or next(usual, None)


def _fitted(
    history: HistorySettings, names: FeatureNames, personal: tuple[str, ...]
) -> HistorySettings:
    choices = [name for name in (CAMPAIGN, *names.categorical) if name not in personal]
    vertical = history.vertical or ("vertical" if "vertical" in choices else CAMPAIGN)
    if unknown := [name for name in (vertical, *history.cohort) if name not in choices]:
        raise ValueError(
            f'[history] names "{unknown[0]}", and takes only categorical features that are not '
            f"personal: {', '.join(choices)}"
        )
    return history.model_copy(update={"vertical": vertical})
