"""All that a joiner knows: which events there are, how long they wait, and what to keep of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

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
    has_signals: bool = False
    other_goals: tuple[Goals, ...] = ()
    """Those that held before or will hold. An event gets its roles for them too."""

    def including(self, others: Iterable["JoinPlan"]) -> "JoinPlan":
        """This plan, keeping also what the others need of an event."""
        plans = [*others, self]
        if len(plans) == 1:
            return self

        def largest(sizes: Iterable[Mapping[str, int]]) -> dict[str, int]:
            found: dict[str, int] = {}
            for name, size in chain.from_iterable(own.items() for own in sizes):
                found[name] = max(size, found.get(name, 0))
            return found

        return replace(
            self,
            categorical=largest(plan.categorical for plan in reversed(plans)),
            numeric=tuple(dict.fromkeys(name for plan in plans[::-1] for name in plan.numeric)),
            exact=tuple(dict.fromkeys(name for plan in plans[::-1] for name in plan.exact)),
            texts=largest(plan.texts for plan in reversed(plans)),
            personal={name: blur for plan in plans for name, blur in plan.personal.items()},
            other_goals=tuple(plan.goals for plan in plans if plan.goals != self.goals),
        )

    def blurs_otherwise(self, other: "JoinPlan") -> str | None:
        """A feature of both that is personal in only one, or blurred in two ways."""
        shared = {*self.categorical, *self.numeric} & {*other.categorical, *other.numeric}
        return min(
            (n for n in shared if self.personal.get(n) != other.personal.get(n)), default=None
        )

    @cached_property
    def record(self) -> Dtype:
        return feature_record(self.categorical, self.numeric, self.exact)

    @cached_property
    def no_examples(self) -> Examples:
        return Examples.none(self.record, list(self.texts))
