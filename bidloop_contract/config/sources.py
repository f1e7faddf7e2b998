"""The tables about logs taken together: which kinds of event and which features there are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from pydantic import (
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from bidloop_contract.config.identity import IdentitySettings
from bidloop_contract.config.section import Section
from bidloop_contract.config.source_tables import Clicks, Conversions, Factor, Impressions, Source
from bidloop_contract.events.kinds import FeatureNames, Kind


class Sources(Section):
    """The tables about logs. With none of the three, events of every kind are expected."""

    impressions: Impressions | None = None
    clicks: Clicks | None = None
    conversions: Conversions | None = None
    currencies: dict[str, Factor] = Field(default_factory=dict)
    """What one unit of each currency is worth in the one that you bid in."""
    identity: IdentitySettings | None = None

    _folder: Path = PrivateAttr(default=Path())

    @field_validator("currencies")
    @classmethod
    def _upper_case(cls, rates: dict[str, float]) -> dict[str, float]:
        return {code.upper(): rate for code, rate in rates.items()}

    @model_validator(mode="after")
    def _tables_fit_together(self, info: ValidationInfo) -> Self:
        if info.context:
            self._folder = info.context["folder"]
        kinds, names = self.kinds(), self.feature_names()
        if Kind.CLICK not in kinds:
            raise ValueError(
                "there are no clicks to learn from. "
                'Add a [clicks] table, or clicked = "COLUMN" under [impressions]'
            )
        if len(kinds) == 1:
            raise ValueError(
                "clicks alone have no outcome to learn. Add [conversions] or [impressions], "
                'or converted_at = "COLUMN" under [clicks]'
            )
        listed = Counter((*names.categorical, *names.numeric, *names.multi_valued))
        if twice := [name for name, count in listed.items() if count > 1]:
            raise ValueError(f'"{twice[0]}" has one type under [impressions], another in [clicks]')
        for table in filter(None, (self.impressions, self.clicks)) if self.identity else ():
            for name in (*table.features, *table.numeric, *table.multi_valued):
                if self.identity and table.feature_columns.get(name, name) in self.identity.columns:
                    raise ValueError(f'"{name}" is under [identity], so it cannot be a feature')
        return self

    @property
    def folder(self) -> Path:
        """What `files` are relative to."""
        return self._folder

    def tables(self) -> Mapping[Kind, Source]:
        """The tables that the config has."""
        tables = self.impressions, self.clicks, self.conversions
        return {table.kind: table for table in tables if table}

    def table(self, kind: Kind) -> Source:
        """This kind's table, or an empty one, which reads events by their own field names."""
        empty = {table.kind: table for table in (Impressions, Clicks, Conversions)}
        return self.tables().get(kind) or empty[kind]()

    def including(self, others: Sequence["Sources"]) -> Self:
        """These tables, reading the others' features too."""
        tables, own = {}, self.feature_names()
        listed = {*own.categorical, *own.numeric, *own.multi_valued}
        for name in ("impressions", "clicks") if others else ():
            if table := getattr(self, name):
                theirs = [found for other in others if (found := getattr(other, name))]
                for key in ("features", "numeric", "multi_valued"):
                    more = (n for other in theirs for n in getattr(other, key) if n not in listed)
                    names = tuple(dict.fromkeys((*getattr(table, key), *more)))
                    tables[name] = table = table.model_copy(update={key: names})
        return self.model_copy(update=tables)

    def kinds(self) -> tuple[Kind, ...]:
        """The kinds of event that can occur, with those that stand on other rows as outcomes."""
        found = {kind for t in self.tables().values() for kind in (t.kind, *t.outcome_kinds())}
        return tuple(kind for kind in Kind if kind in found or not found)

    def exact_features(self) -> tuple[str, ...]:
        """The features whose values the models keep as text. The whole config knows which."""
        return ()

    def attributes_by_user(self) -> bool:
        """Whether a conversion with a user needs no id. The whole config knows."""
        return False

    def attributes_live(self) -> bool:
        """Whether that holds on the topics too, which takes a rekeyer and profilers."""
        return False

    def profilers(self, partitions: int) -> int:
        """Over how many the users are shared out. Links need all of them in one place."""
        return 1 if self.identity else partitions

    def goal_events(self) -> tuple[str, ...]:
        """The events that the config names as goals. The whole config knows which."""
        return ()

    def logged_history(self) -> tuple[str, ...]:
        """The history features that the logs hold. The whole config knows which."""
        return ()

    def missing_words(self) -> tuple[str, ...]:
        """What stands for no value in a feature. A bidder's row belongs to neither table."""
        tables = [table for table in (self.impressions, self.clicks) if table]
        return tuple(dict.fromkeys(word for table in tables for word in table.missing))

    def feature_names(self) -> FeatureNames:
        """The features of impressions and clicks together, apart from `campaign`."""
        tables = [table for table in (self.impressions, self.clicks) if table]

        def listed(key: str) -> tuple[str, ...]:
            names = (name for table in tables for name in getattr(table, key))
            return tuple(dict.fromkeys(name for name in names if name != "campaign"))

        return FeatureNames(listed("features"), listed("numeric"), listed("multi_valued"))
