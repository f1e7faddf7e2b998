"""Which column holds which part of an event, and how its values are spelled."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from bidloop_contract.config.identity import IdentitySettings
from bidloop_contract.config.presets import Preset, preset_of
from bidloop_contract.config.source_tables import OUTCOME_FIELDS, FeatureSource, Source
from bidloop_contract.config.sources import Sources
from bidloop_contract.events.kinds import FeatureNames, Kind
from bidloop_contract.events.scalars import NumberStyle
from bidloop_contract.events.time_styles import TimeStyle

OUTCOMES = {"clicked_at": ("clicked", Kind.CLICK), "converted_at": ("converted", Kind.CONVERSION)}
"""Each time of an outcome on the same row, with its flag and the kind of event that it is."""
NO_ID_COLUMN = "\0no id"
"""Stands for the id of a table that has none, and whose rows are attributed by user."""
TIME_FIELDS = ("time", "received", *OUTCOMES)
_LOGGED = ("price", "dwell_ms", "incumbent_p_click", "incumbent_p_conversion", "canary", "version")
NUMBER_FIELDS = ("value", "converted_after", *_LOGGED)
DISPENSABLE = ("user", *_LOGGED)
"""Learning can do without these, so a value that cannot be read is unknown and its event stays."""

_SHARED = ("time", "received", "campaign", "user", "consent", "currency")
_SCORED = (*_LOGGED, "observable")
_BY_OWN_NAME = {
    Kind.IMPRESSION: _SHARED + _SCORED,
    Kind.CLICK: _SHARED + _SCORED,
    Kind.CONVERSION: (*_SHARED, "event_id", "event", "value"),
}
_ONLY_IF_NAMED = (*OUTCOME_FIELDS, "value")


@dataclass(frozen=True)
class ColumnMapping:
    source: Source
    id: tuple[str, ...]
    columns: Mapping[str, str]
    """The column of each field of the event, apart from the id."""
    names: FeatureNames
    features: Mapping[str, str]
    """The column of each feature."""
    required: frozenset[str]
    """The columns that the config names. The others are read if they are there."""
    stands_alone: bool
    """There are no impressions, so no click waits for one."""
    currencies: Mapping[str, float]
    exact: tuple[str, ...]
    """The features whose values are kept as text, and so are limited in length."""
    missing: tuple[str, ...] = ()
    """What stands for no value in a feature or a campaign."""
    by_user: bool = False
    """A row with a user needs no id."""
    identity: IdentitySettings | None = None
    times: TimeStyle = field(default_factory=TimeStyle)
    numbers: NumberStyle = field(default_factory=NumberStyle)

    @classmethod
    def of(cls, sources: Sources, kind: Kind) -> Self:
        """The layout that the config gives this kind's table."""
        source = sources.table(kind)
        preset = preset_of(source.preset, kind)
        if (event := preset.filtered_by_goal) and source.only[event] == preset.settings["only"][
            event
        ]:
            only = source.only | {event: (*source.only[event], *sources.goal_events())}
            source = source.model_copy(update={"only": only})
        settings = {
            name: getattr(source, name, None) for name in _ONLY_IF_NAMED + _BY_OWN_NAME[kind]
        }
        named = {name: column for name, column in settings.items() if column}
        defaults = {name: name for name in _BY_OWN_NAME[kind] if settings[name] is None}
        ids = ("id",) if source.id is None else tuple(filter(None, source.id))
        required = {*named.values(), *source.only, *source.skip, *(ids if source.id else ())}
        features = {}
        if isinstance(source, FeatureSource):
            listed = (*source.features, *source.numeric, *source.multi_valued)
            listed += sources.logged_history() if listed or kind is Kind.IMPRESSION else ()
            features = {name: source.feature_columns.get(name, name) for name in listed}
            if "campaign" in features:
                named.setdefault("campaign", features.pop("campaign"))
                required.add(named["campaign"])
            required |= set(features.values())
        if sources.identity:  # each is a field under its own name, and may be absent
            defaults |= {"signals": "signals"} | {
                f"signals.{c}": c for c in sources.identity.columns
            }
        return cls(
            source=source,
            id=ids,
            columns=defaults | named,
            names=sources.feature_names(),
            features=features,
            required=frozenset(required - set(preset.optional)),
            stands_alone=Kind.IMPRESSION not in sources.kinds(),
            currencies=sources.currencies,
            exact=sources.exact_features(),
            missing=sources.missing_words(),
            by_user=kind is Kind.CONVERSION and sources.attributes_by_user(),
            identity=sources.identity,
            times=TimeStyle(source.time_format, source.timezone, source.repeated_hour),
            numbers=NumberStyle(source.decimal),
        )

    @classmethod
    def canonical(cls, sources: Sources, kind: Kind) -> Self:
        """The layout of events that use their own field names, whatever the config's table says."""
        plain = cls.of(Sources(currencies=sources.currencies, identity=sources.identity), kind)
        names = sources.feature_names()
        listed = (*names.categorical, *names.numeric, *names.multi_valued)
        return replace(
            plain,
            names=names,
            exact=sources.exact_features(),
            missing=sources.missing_words(),
            by_user=kind is Kind.CONVERSION and sources.attributes_by_user(),
            features={} if kind is Kind.CONVERSION else {n: f"features.{n}" for n in listed},
            stands_alone=Kind.IMPRESSION not in sources.kinds(),
        )

    @property
    def kind(self) -> Kind:
        return self.source.kind

    @property
    def preset(self) -> Preset:
        return preset_of(self.source.preset, self.kind)

    def wanted(self) -> list[str]:
        """Every column that is read."""
        filters = (*self.source.only, *self.source.skip)
        columns = [*self.id, *self.columns.values(), *self.features.values(), *filters]
        columns += [other for own, other in self.preset.otherwise.items() if own in columns]
        return list(dict.fromkeys(columns))

    def columns_of(self, fields: tuple[str, ...], features: tuple[str, ...] = ()) -> list[str]:
        """The columns that hold these fields and features."""
        return [self.columns[name] for name in fields if name in self.columns] + [
            self.features[name] for name in features if name in self.features
        ]

    def conversion_times(self) -> tuple[str, ...]:
        """The fields that date a conversion, the time at which it happened first."""
        return ("time", "received") if self.kind is Kind.CONVERSION else ("converted_at",)

    def number_columns(self) -> list[str]:
        return self.columns_of(NUMBER_FIELDS, self.names.numeric)
