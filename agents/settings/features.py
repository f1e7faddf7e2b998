"""The [features] table, and the layout that follows from it."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import Field as Setting

from agents.settings.publishing import DurationOrNever
from bidloop_contract.config.history import PAIRS, PREFIX, RECENCIES, SEQUENCE
from bidloop_contract.config.section import Section
from bidloop_contract.durations import HOUR
from bidloop_contract.events.kinds import FeatureNames
from bidloop_contract.profiles.record import RECENT, RECENT_VIEWS
from online_models.layout import DEFAULT_EDGES, Field, IndexSource, Layout
from streams.features import CAMPAIGN

MAX_SLOTS = 2**30
MAX_COLUMNS = 1024

_Size = Annotated[int, Setting(ge=1, le=2**28)]
_Names = Annotated[tuple[str, ...], Setting(min_length=2)]
_CALENDAR = (
    Field("time.hour", IndexSource.HOUR, 24),
    Field("time.weekday", IndexSource.WEEKDAY, 7),
)
_COUNT_EDGES = (0.05, 0.3, *(0.75 * 2.0**power for power in range(16)))
_RECENCY_EDGES = tuple(300.0 * 3**power for power in range(9))


class FeatureSettings(Section):
    """How values become weights."""

    size: _Size = 2**18
    """The slots of each hashed or exact field."""
    sizes: dict[str, _Size] = {}
    """The slots of single fields. A cross is named "a*b"."""
    exact: tuple[str, ...] = ()
    """Fields whose values never share a slot. Campaign and the hierarchy's fields always are."""
    hierarchy: tuple[_Names, ...] = ()
    """Chains from child to ancestor, such as [["campaign", "advertiser", "vertical"]]. Their
    fields are exact, and the guard watches the campaign's parent."""
    crosses: tuple[_Names, ...] = ()
    """Fields to combine, such as [["campaign", "site"], ["country", "time.hour"]]."""
    found_crosses: int = Setting(default=4, ge=0, le=16)
    """How many more pairs the learner may cross on its own, where that lowers the loss."""
    min_count: int = Setting(default=1, ge=1, le=10_000)
    """How often a hashed value must be seen to get weights of its own."""
    forget_after: DurationOrNever = Setting(default="30d", ge=HOUR)  # type: ignore[assignment]
    """A value that is not seen for this long loses its weights. Or "never"."""
    working_set: int = Setting(default=1_000_000, ge=1000, le=2**27)
    """How many values' weights the learner keeps to itself. Beyond that it evicts the least useful
    to the parameter servers, until they are needed again."""
    capacity: int = Setting(default=20_000_000, ge=1000)
    """How many evicted values the parameter servers hold. Beyond that the least useful are shed."""
    max_values: int = Setting(default=16, ge=2, le=256)
    """How many values of a multi-valued field count: the first ones."""
    edges: dict[str, tuple[float, ...]] = {}
    """Bucket edges of single numbers. By default, powers of two."""
    personal: tuple[str, ...] = ()
    """Features of which nothing but the slot is kept. One that holds the user's id always is."""
    ignore: tuple[str, ...] = ()
    """Features that the model leaves out, with their crosses. A challenger can try them."""
    calendar: bool = True
    """Add "time.hour" and "time.weekday", in UTC."""

    def layout(self, names: FeatureNames, *, timed: bool, also_exact: Iterable[str] = ()) -> Layout:
        single = [CAMPAIGN, *names.categorical]
        exact = {CAMPAIGN, *self.exact, *also_exact, *(n for c in self.hierarchy for n in c)}
        _check_known("exact, hierarchy or [outage] field", exact, single)
        _check_known("edges", self.edges, names.numeric)
        listed = [*names.categorical, *names.numeric, *names.multi_valued]
        _check_known("personal", self.personal, listed)
        if both := sorted(exact & set(self.personal)):
            raise ValueError(
                f'[features] "{both[0]}" is personal, so it cannot be exact, in a hierarchy or '
                "watched for outages: those keep its values as text"
            )
        fields = [
            self._sized(n, IndexSource.EXACT if n in exact else IndexSource.HASHED) for n in single
        ]
        fields += [self._several(name) for name in names.multi_valued]
        fields += [self._number(name) for name in names.numeric]
        fields += _CALENDAR if timed and self.calendar else ()
        for parts in self.crosses:
            _check_known("crosses", parts, [f.name for f in fields if f.width == 1 and not f.parts])
            fields.append(self.cross(parts))
        sized = (IndexSource.HASHED, IndexSource.EXACT, IndexSource.CROSS)
        _check_known("sizes", self.sizes, [f.name for f in fields if f.source in sized])
        if repeated := [
            name for name, count in Counter(f.name for f in fields).items() if count > 1
        ]:
            raise ValueError(f'two features are called "{repeated[0]}". Rename or remove one')
        _check_known("ignore", self.ignore, [f.name for f in fields[1:]])
        layout = Layout.of([f for f in fields if not {f.name, *f.parts} & {*self.ignore}])
        if layout.slot_count > MAX_SLOTS or len(layout.columns) > MAX_COLUMNS:
            raise ValueError(
                f"the features take {layout.slot_count:,} slots in {len(layout.columns):,} "
                f"columns, and the limits are {MAX_SLOTS:,} and {MAX_COLUMNS:,}. Lower size or "
                "max_values under [features], or list fewer features"
            )
        return layout

    def cross(self, parts: tuple[str, ...]) -> Field:
        return self._sized("*".join(parts), IndexSource.CROSS, parts=parts)

    def _sized(
        self, name: str, source: IndexSource, width: int = 1, parts: tuple[str, ...] = ()
    ) -> Field:
        return Field(name, source, self.sizes.get(name, self.size), width, parts=parts)

    def _several(self, name: str) -> Field:
        widths = {SEQUENCE: RECENT, PAIRS: RECENT - RECENT_VIEWS}
        return self._sized(name, IndexSource.HASHED, widths.get(name, self.max_values))

    def _number(self, name: str) -> Field:
        usual = DEFAULT_EDGES
        if name.startswith(PREFIX):
            usual = _RECENCY_EDGES if name.removeprefix(PREFIX) in RECENCIES else _COUNT_EDGES
        edges = tuple(np.array(self.edges.get(name, usual), np.float32).tolist())
        if not edges or not all(a < b for a, b in pairwise((-np.inf, *edges, np.inf))):
            raise ValueError(f'[features] edges of "{name}" must be finite and rise')
        return Field(name, IndexSource.NUMBER, len(edges) + 1, edges=edges)


def _check_known(key: str, used: Iterable[str], known: Iterable[str]) -> None:
    choices = list(known)
    if unknown := sorted(set(used) - set(choices)):
        raise ValueError(
            f'[features] {key} names "{unknown[0]}", which is not among the features that it '
            f"can take: {', '.join(choices) or 'there are none'}"
        )
