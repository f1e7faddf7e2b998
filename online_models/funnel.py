"""The online models together: the click, each goal's heads and its value, over shared features."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array, Float32s
from bidloop_contract.config.goals import GoalHead, Goals
from bidloop_contract.models.outputs import P_CLICK
from online_models.campaign_outputs import campaign_outputs
from online_models.content.creatives import KnownCreatives
from online_models.delay import Feedback
from online_models.goal_model import GoalModel, GoalScores
from online_models.goal_outputs import GoalOutputs
from online_models.heads import Batch, Head, HeadScores, KalmanHead
from online_models.layout import Field, IndexSource, Layout
from online_models.settings import ModelSettings
from online_models.shards.evicted import Bounds, EvictedRows
from online_models.shards.server import ParameterServer, Servers
from online_models.slot_table import SlotTable
from online_models.stock import StockHead
from online_models.teacher import Link, Teacher
from online_models.value import ValueModel
from online_models.value.revenue import RevenueModel
from online_models.worth import least_needed, worth_in_a_version
from streams.features import CAMPAIGN

_EVENTS_PER_UPKEEP = 4096
_UNPROVEN = 10


@dataclass(frozen=True)
class Outcome:
    scores: Float32s
    """[m, H]: the asked events' scores, in the order of the goals' `head_names`. NaN for none."""
    goals: Mapping[str, GoalScores]
    heads: Mapping[str, HeadScores]


class Funnel:
    def __init__(
        self,
        layout: Layout,
        settings: ModelSettings,
        min_count: int,
        goals: Goals,
        *,
        clicks: bool,
        conversions: bool,
        servers: Servers | None = None,
        trainers: int = 1,
        creative: str | None = None,
    ) -> None:
        """Without `clicks` there is no click model, and without `conversions` no other.

        `creative` is the field whose values have content.
        """
        self._creative = creative
        self._configured, self._settings, self.goals = layout, settings, goals
        self._min_count, self._clicks, self._conversions = min_count, clicks, conversions
        self._servers, self._trainers = servers or ParameterServer(), trainers
        self.lay_out(())

    def lay_out(self, found: Sequence[Field]) -> None:
        """Start afresh, with these crosses after the config's fields."""
        settings, goals, count = self._settings, self.goals, len(self._configured.fields)
        self._layout = Layout.of([*self._configured.fields, *found])
        self.table, self.found = (
            SlotTable(self._layout, self._min_count),
            self._layout.fields[count:],
        )
        self.heads: list[Head] = []
        self.click = self._add_head(settings, Link.LOGISTIC) if self._clicks else None
        if isinstance(self.click, KalmanHead):  # nearly all labels are its
            self.click.trainers = self._trainers
        self.models: dict[str, GoalModel] = {}
        self.values: dict[str, ValueModel | RevenueModel] = {}
        """By the name of the goal's head, and by the goal."""
        for head in goals.heads if self._conversions else ():
            self._add_goal(head)
        self._events = self._kept_up = 0
        self._tag_heads()
        self.evicted = EvictedRows(self._servers, self.table, self._own_heads())
        self.creatives = None
        if self._creative:
            self.creatives = KnownCreatives(self._creative, self.table, self._own_heads())
        self._links = dict.fromkeys(goals.head_names, Link.LOG) | {P_CLICK: Link.LOGISTIC}
        self._links |= {name: model.link for name, model in self.models.items()}
        self._admit_campaigns()
        self._outputs = self._goal_outputs()

    def look_up(
        self,
        features: Array,
        times: Array,
        opened: Array,
        sighted: Array,
        texts: Array,
        draws: Array,
    ) -> Batch:
        """Find events' rows. Those `sighted` are new traffic, and bring their `texts`."""
        table = self.table
        rows = table.look_up(features, times, sighted, texts, self.evicted.asking())
        self._reserve()
        self.evicted.bring_back()
        if self.creatives:
            self.creatives.note(rows[sighted])
        segments = table.slot_of.take(rows[:, 0]) + 1
        return Batch(rows, segments, opened, features, table.key_of, draws, self._events)

    def slots_of(self, batch: Batch, events: Array) -> Array:
        """In the config's fields. The slots of found crosses follow from those."""
        slots = self.table.slots_of(batch.rows, events)
        return np.ascontiguousarray(slots[:, : len(self._configured.columns)])

    def own_chances(self) -> dict[str, KalmanHead]:
        """The heads that predict a chance, unless they are stock models or learn false labels."""
        models = {} if self._settings.delay in ("fnw", "es-dfm") else self.models
        heads = {P_CLICK: self.click} | {name: own.kalman for name, own in models.items()}
        return {name: head for name, head in heads.items() if isinstance(head, KalmanHead)}

    def start_cross(self, name: str, slots: Array, weights: Array, variance: float) -> None:
        """One head has weights for the latest cross already. For the others it must earn some."""
        rows = self.table.admit_slots(self.found[-1], slots)
        self._reserve()
        for head in self._own_heads():
            head.priors.variance[-1, 0] /= _UNPROVEN
        self.own_chances()[name].start_last_field(rows, weights, variance)

    def run(self, batch: Batch, said: Feedback) -> Outcome:
        self._events += len(said.asked)
        goals, heads, found = self.goals, {}, {}
        if self.click:
            heads[P_CLICK] = self.click.run(batch, said.asked, said.clicked)
        for number, (name, model) in enumerate(self.models.items()):
            head, own = goals.heads[number], said if goals.is_plain else said.of_head(number)
            found[name] = model.run(batch, own)
            heads[name] = found[name].head
            if not head.of_views:
                if not goals.is_plain:
                    own = said.of_revenue(number, number + 1 if head.goal in goals.views else None)
                heads[head.value] = self.values[head.goal].run(batch, own)
        scores = np.full((np.count_nonzero(said.asked), len(self._links)), np.nan, np.float32)
        for name, result in heads.items():
            own_scores = found[name].asked if name in found else result.asked[:, 0]
            scores[:, goals.head_names.index(name)] = own_scores
        return Outcome(scores, found, heads)

    def predictions(self, scores: Array, campaigns: Array) -> Array:
        """A column for each of the goals' `predicted`. `campaigns` has each row's slot."""
        columns = dict(zip(self._links, np.ascontiguousarray(scores.T), strict=True))
        found = {name: link.predict(columns[name]) for name, link in self._links.items()}
        if self._outputs:
            heads = {name: own for name, own in found.items() if name != P_CLICK or self.click}
            found |= self._outputs.predict(heads, columns, campaigns)
        return np.stack([found[name] for name in self.goals.predicted], axis=1)

    def follow_time(self, clock: int) -> None:
        for head in self.own_chances().values():
            head.follow_time(clock, self.table.slot_of)

    def upkeep(self, clock: int) -> None:
        """What is done on the clock's grid and not per event. On thin traffic it sits out."""
        if self._events - self._kept_up < min(self._events // 16, _EVENTS_PER_UPKEEP):
            return
        self._kept_up = self._events
        segments = self._segments()
        if self.creatives:
            self.creatives.upkeep(self._events, clock)
        for head in self._own_heads():
            head.adapt_priors(self.table.slot_of)
        shares = {name: model.refresh(segments) for name, model in self.models.items()}
        for goal, value in self.values.items():
            value.refresh(segments, shares[self.goals.steps[goal].name])
        self._outputs = self._goal_outputs()

    def forget_stale(self) -> Array:
        """One sweep for values that are no longer seen. Returns the rows that it freed."""
        if self._settings.kind == "river":  # its weights would stay, and pass to other values
            return np.empty(0, np.int32)
        self._admit_campaigns()
        if self.creatives:
            self.creatives.keep()
        self._forget(rows := self.table.sweep())
        self.evicted.sweep()
        return rows

    def make_room(self, bounds: Bounds) -> Array:
        """Beyond the working set's bound, evict all but half of that. Returns the rows freed."""
        self.table.bound_counts(bounds.working_set)
        if self._settings.kind == "river" or len(self.table) <= bounds.working_set:
            return np.empty(0, np.int32)
        rows, worth = least_needed(self.table, self._own_heads(), bounds.working_set)
        if len(rows):
            self.evicted.add(rows, worth, bounds)
            self.table.evict(rows)
            self._forget(rows)
        return rows

    def expect_change(self, name: str, row: int | None, change: float) -> None:
        """A head's rate has moved by the log `change`: for one row's value, or for all traffic."""
        head = self.click if name == P_CLICK else self.models[name].kalman
        if isinstance(head, KalmanHead):
            head.unsettle(row, change)

    def expect_uploads(self, name: str, clock: int) -> None:
        """Where conversions are uploaded at night, today's clicks have had none all day long.
        The head would blame that on the weekday, or take it for a fall."""
        if head := self.models[name].kalman:
            head.level.start_afresh(clock)
            for field in self._layout.having(IndexSource.WEEKDAY):
                head.clear(self.table.rows_of(field))

    def teacher(self, embedded: int = 0) -> Teacher:
        """Of the working set. So many of the most frequent values are kept for the net."""
        rows = self.table.rows_in_use()
        slots = self.table.slot_of[rows]
        segments = slots[slots <= self._layout.fields[0].rare_slot] + 1
        heads = {P_CLICK: self.click.scorer(rows)} if self.click else {}
        heads |= {name: model.scorer(rows, segments) for name, model in self.models.items()}
        for goal, value in self.values.items():
            scorer = value.head.scorer(rows).shifted(value.common_shift + value.shifts[segments])
            if not np.isnan(scorer.bias):
                heads[self.goals.steps[goal].value] = scorer
        order, outputs = self.goals.head_names, self._goal_outputs()
        copied = None if self._settings.kind == "river" else self._own_heads()
        uses, worth = worth_in_a_version(self.table, copied, rows, embedded)
        vocabulary = self.table.vocabulary()
        content = self.creatives.published(self.named_heads()) if self.creatives else None
        if content:
            worth[np.isin(slots, content.slots)] = np.inf
        return Teacher(self._layout, slots, vocabulary, heads, order, outputs, uses, worth, content)

    def named_heads(self) -> dict[str, KalmanHead]:
        """Those whose weights a version has, by its names for them."""
        heads = {P_CLICK: self.click} | {name: own.kalman for name, own in self.models.items()}
        heads |= {self.goals.steps[goal].value: own.head for goal, own in self.values.items()}
        return {name: head for name, head in heads.items() if isinstance(head, KalmanHead)}

    def weights_sha256(self) -> str:
        digest = hashlib.sha256(self.evicted.digest)
        for head in self.heads:
            if isinstance(head, StockHead):
                digest.update(head.digest)
                continue
            state = head.state()
            state["rows"] = self.table.slot_of[state["rows"]]
            for name in ("rows", "table", "shared", "segments", "offsets"):
                digest.update(state[name].tobytes())
            for name in ("priors", "evidence", "precision"):  # lateness shows in the weights
                digest.update(state[name][:, :2].tobytes())
        for value in self.values.values():
            digest.update(np.float64(value.common_shift).tobytes())
            digest.update(value.shifts.data)
        return digest.hexdigest()

    def state(self) -> dict[str, Any]:
        segments = self._all_segments()
        return {
            "fields": [vars(field) for field in self._layout.fields],
            "found": [vars(field) for field in self.found],
            "table": self.table.state(),
            "heads": [head.state() for head in self.heads],
            "models": {name: model.state() for name, model in self.models.items()},
            "values": {goal: value.state(segments) for goal, value in self.values.items()},
            "outputs": self._outputs and vars(self._outputs),
            "evicted": self.evicted.state(),
            "events": [self._events, self._kept_up],
            "creatives": self.creatives and self.creatives.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Fields and goals go by name. One that the state lacks starts afresh."""
        earlier = Layout(tuple(map(Field.from_json, state["fields"])))
        found = tuple(map(Field.from_json, state["found"]))
        if [cross.parts for cross in found] != [cross.parts for cross in self.found]:
            self.lay_out(found)
        gone = self.table.restore(state["table"], earlier)
        self._reserve()
        self._events, self._kept_up = state["events"]
        self._tag_heads()
        if state["evicted"]:
            self.evicted.restore(state["evicted"])
        for head, saved in zip(self.heads, state["heads"], strict=True):
            if saved is not None:
                head.restore(saved, earlier)
        for name in self.models.keys() & state["models"].keys():
            self.models[name].restore(state["models"][name])
        for goal in self.values.keys() & state["values"].keys():
            self.values[goal].restore(state["values"][goal], self._all_segments())
        if self._settings.kind != "river":
            self._forget(gone)
        if self.creatives:
            self.creatives.restore(state.get("creatives"))
        if self.goals.campaigns.keys() - self.table.names[CAMPAIGN].values():
            self._admit_campaigns()
        self._outputs = (
            GoalOutputs(**state["outputs"]) if state["outputs"] else self._goal_outputs()
        )

    def _add_goal(self, head: GoalHead) -> None:
        settings, goals = self._settings, self.goals
        if head.of_views:
            settings = settings.model_copy(update={"keep_negatives": 1 / head.negative_weight})
        after_views = bool(head.after and goals.views_before(head.goal))
        make_head = partial(self._add_head, settings, goal=head)
        self.models[head.name] = GoalModel(head, settings.delay, make_head, after_views)
        if not head.of_views:
            kind = ValueModel if goals.is_plain else RevenueModel
            self.values[head.goal] = value = kind(self._layout, settings, len(head.edges))
            self.heads.append(value.head)

    def _admit_campaigns(self) -> None:
        """A version must know a campaign's goal before the campaign has had any traffic."""
        if self.goals.campaigns:
            self.table.admit(CAMPAIGN, list(self.goals.campaigns))
        self._reserve()

    def _goal_outputs(self) -> GoalOutputs | None:
        if self.goals.is_plain:
            return None
        return campaign_outputs(self.goals, self.table, self.models, self.values)

    def _forget(self, rows: Array) -> None:
        slots: Array = self.table.slot_of[rows]
        segments = slots[self._layout.fields[0].holds(slots)] + 1
        for head in self._own_heads():
            head.forget(rows, segments)
        for value in self.values.values():
            value.forget(segments)
        self.table.release(rows)

    def _add_head(
        self,
        settings: ModelSettings,
        link: Link,
        buckets: int = 1,
        fake_negatives: bool = False,
        goal: GoalHead | None = None,
    ) -> Head:
        head: Head
        if settings.kind == "river":
            head = StockHead(settings, self.table, link, buckets)
        else:
            window = goal.window if goal else 0
            # A version cuts a window short by the campaign's delays, so no feature may hold those.
            cuts = (
                goal and name == goal.goal and own < window
                for name, own in self.goals.campaigns.values()
            )
            head = KalmanHead(
                self._layout,
                settings,
                link,
                buckets,
                fake_negatives=fake_negatives,
                window=window,
                lateness=not any(cuts),
            )
        self.heads.append(head)
        return head

    def _tag_heads(self) -> None:
        for number, head in enumerate(self._own_heads()):
            head.tag = f"{number}@{self._events}"

    def _reserve(self) -> None:
        for head in self.heads:
            head.reserve(len(self.table.slot_of))

    def _own_heads(self) -> list[KalmanHead]:
        return [head for head in self.heads if isinstance(head, KalmanHead)]

    def _segments(self) -> Array:
        """0 for no campaign, and then those of the campaigns in use."""
        campaigns = self.table.rows_of(self._layout.fields[0])
        return np.concatenate([[0], self.table.slot_of[campaigns] + 1])

    def _all_segments(self) -> Array:
        return np.append(self._segments(), self._layout.fields[0].rare_slot + 1)
