"""The [goals] tables, and the heads that follow from them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.config.join import MAX_BUCKETS, JoinSettings, bucket_edges
from bidloop_contract.config.section import Section, listed
from bidloop_contract.durations import Duration, format_duration
from bidloop_contract.models.outputs import (
    EXPECTED_VALUE,
    P_CLICK,
    P_CONVERSION,
    P_STEP,
    P_VIEW_CONVERSION,
    VALUE,
    of_goal,
)

MAX_GOALS = 60
VIEW_SAMPLE = 16
"""One impression in so many stands for those that lead to nothing."""

_Span = Annotated[Duration, Field(gt=0)]


class Goal(Section):
    """One thing that campaigns buy. Write a table for each, such as `[goals.install]`."""

    events: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(listed)] = ()
    """The values of `event` that reach it. By default, the goal's own name."""
    window: _Span = Field(default="7d")  # type: ignore[assignment]
    """How long after the click, or after the step before, it counts."""
    after: str | None = None
    """The goal that is the step before it in a funnel."""
    view_window: _Span | None = None
    """How long after an impression without a click it counts. The later steps then count too."""
    buckets: tuple[Duration, ...] | None = Field(default=None, max_length=MAX_BUCKETS - 1)
    """The edges of its delay buckets. By default they follow from the window."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.after and self.view_window:
            raise ValueError(
                f'it follows "{self.after}", so it has no view_window. Give one to the first step'
            )
        if any(a >= b for a, b in pairwise((0, *bucket_edges(self.window, self.buckets)))):
            raise ValueError("buckets must rise, from above zero to at most window")
        return self


@dataclass(frozen=True)
class GoalHead:
    """The chance of reaching a goal from its parent event: a click, a view or the step before."""

    goal: str
    """Empty in a config without [goals]."""
    events: tuple[str, ...]
    """With none, any event counts but browsing and refunds."""
    edges: tuple[int, ...]
    """Where each delay bucket ends. The last is the window."""
    closes: tuple[int, ...]
    """How long after the parent event each bucket closes."""
    after: str | None = None
    of_views: bool = False

    @cached_property
    def name(self) -> str:
        kind = P_VIEW_CONVERSION if self.of_views else P_STEP if self.after else P_CONVERSION
        return of_goal(kind, self.goal)

    @property
    def value(self) -> str:
        """The name of the head for its goal's revenue."""
        return of_goal(VALUE, self.goal)

    @property
    def window(self) -> int:
        return self.edges[-1]

    @property
    def starts(self) -> tuple[int, ...]:
        """How long after the parent event each bucket opens."""
        return (0, *self.closes[:-1])

    @property
    def negative_weight(self) -> int:
        """For how many a negative view that is learned stands.

        A sampled impression is learned in only one of its buckets. In all of them, it would
        foretell its own later labels, and the head would fit the sample and predict too much.
        """
        return VIEW_SAMPLE * len(self.edges)


@dataclass(frozen=True)
class Goals:
    """What a service predicts beyond the click."""

    heads: tuple[GoalHead, ...]
    """A goal's head comes before that of its views, and before its later steps."""
    default: str = ""
    """The goal of a campaign that names none."""
    campaigns: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """The goal and window of each campaign that differs from the default in either."""

    @classmethod
    def of(
        cls,
        join: JoinSettings,
        tables: Mapping[str, Goal] | None = None,
        campaigns: Iterable[Campaign] = (),
        event_prefix: str = "",
    ) -> Self:
        """A vendor may put `event_prefix` before its events' names.

        >>> tables = {"install": Goal(view_window="1d"), "buy": Goal(after="install")}
        >>> [head.name for head in Goals.of(JoinSettings(), tables).heads]
        ['p_conversion.install', 'p_view_conversion.install', 'p_step.buy']
        """
        campaigns = list(campaigns)
        if tables:
            goals, default = _in_order(tables, event_prefix), next(iter(tables))
        else:  # it needs a name once its outputs differ by campaign
            differ = any(c.window not in (None, join.conversion_window) for c in campaigns)
            default = _checked(join.goal_name) if differ else ""
            goals = {default: _only_goal(join)}
        chosen = {c.name: _choice(c, goals, default, join) for c in campaigns}
        heads = []
        for name, goal in goals.items():
            shorter = {window for own, window in chosen.values() if own == name}
            edges = tuple(sorted({*bucket_edges(goal.window, goal.buckets), *shorter}))
            if len(edges) > MAX_BUCKETS:
                raise ValueError(
                    f"the campaigns' windows give a goal {len(edges)} delay buckets, and the limit "
                    f"is {MAX_BUCKETS}. Let more campaigns share a window"
                )
            closes = (*edges[:-1], edges[-1] + join.grace)
            heads.append(GoalHead(name, goal.events, edges, closes, goal.after))
            if goal.view_window:  # such a conversion first waits for a click, as long as `grace`
                edges = bucket_edges(goal.view_window)
                closes = tuple(c + join.grace for c in (*edges[:-1], edges[-1] + join.grace))
                heads.append(GoalHead(name, goal.events, edges, closes, of_views=True))
        usual = default, goals[default].window
        return cls(tuple(heads), default, {c: own for c, own in chosen.items() if own != usual})

    @cached_property
    def steps(self) -> Mapping[str, GoalHead]:
        """By goal, its head from a click or from the step before."""
        return {head.goal: head for head in self.heads if not head.of_views}

    @cached_property
    def views(self) -> Mapping[str, GoalHead]:
        """By goal, its head from an impression without a click."""
        return {head.goal: head for head in self.heads if head.of_views}

    @cached_property
    def head_names(self) -> tuple[str, ...]:
        """All heads, with those for clicks and revenue, in the order of their scores."""
        values = (head.value for head in self.steps.values())
        return (P_CLICK, *(head.name for head in self.heads), *values)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """What a version predicts once all heads have learned, less a product of plain heads."""
        names = [P_CLICK, P_CONVERSION, VALUE]
        if not self.is_plain:
            names += [P_VIEW_CONVERSION, EXPECTED_VALUE] if self.views else [EXPECTED_VALUE]
            for goal in self.steps:
                viewed = [P_VIEW_CONVERSION] if self.views_before(goal) else []
                names += [of_goal(kind, goal) for kind in (P_CONVERSION, *viewed, VALUE)]
        return tuple(names)

    @cached_property
    def predicted(self) -> tuple[str, ...]:
        """The outputs, and the heads that are none."""
        return tuple(dict.fromkeys((*self.outputs, *self.head_names)))

    @property
    def is_plain(self) -> bool:
        """Whether the heads are all the outputs: there is one goal, with no name."""
        return not self.default

    @cached_property
    def reach(self) -> int:
        """How long after a click or an impression the last bucket can close."""
        chains = (self.chain(goal) for goal in self.steps)
        return max(
            max(own.closes[-1] for own in (first, self.views.get(first.goal, first)))
            + sum(step.closes[-1] for step in later)
            for first, *later in chains
        )

    def without_time(self) -> Self:
        """For logs with no time: a row is scored and learned in the same instant."""
        heads = tuple(replace(head, edges=(0,), closes=(0,)) for head in self.heads)
        campaigns = {name: (goal, 0) for name, (goal, _) in self.campaigns.items()}
        return replace(self, heads=heads, campaigns=campaigns)

    def kept_from(self, earlier: "Goals") -> list[tuple[GoalHead, GoalHead]]:
        """The heads that mean the same in both, each as it was and as it is.

        A goal keeps its name, unless it had none or has none now. It shares an event with what it
        was, and follows the same step.
        """
        names: dict[str | None, str | None] = {None: None}
        for goal, head in self.steps.items():
            for old in earlier.steps.values():
                events = [{event.lower() for event in own.events} for own in (old, head)]
                if (
                    (old.goal == goal or not (old.goal and goal))
                    and old.after == names.get(head.after, "")
                    and (not all(events) or events[0] & events[1])
                    and old.goal not in names.values()
                ):
                    names.setdefault(goal, old.goal)
        was = {(head.goal, head.of_views): head for head in earlier.heads}
        pairs = ((was.get((names.get(h.goal) or "", h.of_views)), h) for h in self.heads)
        return [(old, head) for old, head in pairs if old and head.goal in names]

    def chain(self, goal: str) -> list[GoalHead]:
        """The steps from a click to this goal."""
        head = self.steps[goal]
        return [*self.chain(head.after), head] if head.after else [head]

    def views_before(self, goal: str) -> GoalHead | None:
        """The head by which an impression without a click can lead to this goal."""
        return self.views.get(self.chain(goal)[0].goal)

    def of_campaign(self, name: str) -> tuple[str, int]:
        """Its goal and window."""
        return self.campaigns.get(name) or (self.default, self.steps[self.default].window)


def _only_goal(join: JoinSettings) -> Goal:
    events = () if join.goal is None else (join.goal,)
    return Goal.model_construct(events=events, window=join.conversion_window, buckets=join.buckets)


def _in_order(tables: Mapping[str, Goal], event_prefix: str) -> dict[str, Goal]:
    """With their events filled in, and each after the step before it."""
    if len(tables) > MAX_GOALS:
        raise ValueError(f"there are {len(tables)} goals, and the limit is {MAX_GOALS}")
    ordered: dict[str, Goal] = {}

    def add(name: str, later: tuple[str, ...]) -> set[str]:
        """Returns the events of its steps so far."""
        goal = tables[_checked(name)]
        if goal.after is not None and goal.after not in tables:
            raise ValueError(f'[goals.{name}] after is "{goal.after}", {_unknown(tables)}')
        if name in later:
            raise ValueError(f"[goals.{name}] comes after itself. Begin its funnel with a click")
        earlier = add(goal.after, (*later, name)) if goal.after else set()
        events = goal.events or tuple(dict.fromkeys([name, event_prefix + name]))
        if shared := earlier & {event.lower() for event in events}:
            raise ValueError(
                f'[goals.{name}] and a step before it both have the event "{min(shared)}". '
                "Give each step its own"
            )
        ordered.setdefault(name, goal.model_copy(update={"events": events}))
        return earlier | {event.lower() for event in events}

    for name in tables:
        add(name, ())
    return ordered


def _choice(
    campaign: Campaign, goals: Mapping[str, Goal], default: str, join: JoinSettings
) -> tuple[str, int]:
    names = {name or join.goal_name: name for name in goals}
    if campaign.goal is not None and campaign.goal not in names:
        raise ValueError(f'the goal of "{campaign.name}" is "{campaign.goal}", {_unknown(names)}')
    goal = default if campaign.goal is None else names[campaign.goal]
    if (campaign.window or 0) > goals[goal].window:
        raise ValueError(
            f'the window of "{campaign.name}" is longer than its goal\'s, which is '
            f"{format_duration(goals[goal].window)}. Lengthen that one"
        )
    return goal, campaign.window or goals[goal].window


def _checked(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII):
        raise ValueError(
            f'the goal "{name}" needs a name of up to 64 letters, digits, _ and -. Write it as '
            f'[goals.NAME] with events = ["{name}"]'
        )
    return name


def _unknown(names: Iterable[str]) -> str:
    return f"and there is no such goal. There is: {', '.join(names)}"
