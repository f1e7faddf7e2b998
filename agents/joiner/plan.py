"""All that a joiner knows: which events there are, how long they wait, and what to keep of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from bidloop_contract.config.goals import Goals
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.events.kinds import Kind
from bidloop_contract.profiles.pseudonyms import Pseudonyms
from streams.examples import Examples
from streams.features import CAMPAIGN, feature_record
from streams.named_columns import Dtype


@dataclass(frozen=True)
class JoinPlan:
    kinds: tuple[Kind, ...]
    join: JoinSettings
    goals: Goals
    categorical: Mapping[str, int] = field(default_factory=dict)
    """The features that are hashed, and how many values of each are kept."""
    numeric: tuple[str, ...] = ()
    exact: tuple[str, ...] = ()
    """Those that get a second hash."""
    texts: Mapping[str, int] = field(default_factory=dict)
    """Those whose text goes along with a scored row, and how many bytes of it."""
    personal: Mapping[str, int | tuple[float, ...]] = field(default_factory=dict)
    """Those that are blurred first: to a hash modulo this size, or a bucket between these edges."""
    pseudonyms: Pseudonyms | None = None
    """None where users are not followed."""
    vertical: str = CAMPAIGN
    """The feature by which profiles keep their counts."""

    @cached_property
    def record(self) -> Dtype:
        return feature_record(self.categorical, self.numeric, self.exact)

    @cached_property
    def no_examples(self) -> Examples:
        return Examples.none(self.record, list(self.texts))
