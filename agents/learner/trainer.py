"""One set of settings at work: the model in service, or a challenger."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from agents.learner.cross_search import CrossSearch
from agents.learner.feedback import Labels, draws_of, is_scored, sample_of
from agents.learner.first_chances import FirstChances
from agents.learner.horizon import Horizon
from agents.learner.samples import Samples
from agents.learner.snapshots import Snapshot, Traffic
from agents.plan import Plan
from bidloop_contract.arrays import Float32s, Int32s
from bidloop_contract.events.kinds import Kind
from bidloop_contract.models.outputs import P_CLICK, P_CONVERSION
from online_models.carry_over import carry_over
from online_models.delay import Feedback
from online_models.distillation.slimming import pruned
from online_models.funnel import Funnel, Outcome
from online_models.heads import Batch, HeadScores
from online_models.shards.server import Servers
from streams.examples import Examples, RowType

_FITTED_ROWS = 16_384


@dataclass(frozen=True)
class Forecasts:
    """What the models said of a stretch of rows."""

    predictions: Float32s
    """For the scored rows, a column for each of the goals' `predicted`."""
    hazards: Mapping[str, Float32s]
    """For those rows, by goal head, the hazard in each bucket."""
    slots: Int32s
    chance: Float32s
    """For every row. On a label, the chance of a positive before it was learned, or NaN."""
    chance_next: Float32s
    """On a bucket, the same for the next one."""
    values: Mapping[str, HeadScores]


class Trainer:
    def __init__(self, plan: Plan, servers: Servers, trainers: int) -> None:
        self.plan = plan
        self.funnel = Funnel(
            *(plan.layout, plan.model, plan.features.min_count, plan.goals),
            clicks=Kind.IMPRESSION in plan.kinds and Kind.CLICK in plan.kinds,
            conversions=Kind.CONVERSION in plan.kinds,
            servers=servers,
            trainers=trainers,
            creative=plan.creative,
        )
        self.horizons = {head.name: Horizon(head) for head in plan.goals.heads}
        self.samples, self.first_chances = Samples(plan), FirstChances(plan)
        self.crosses = CrossSearch(plan, self.funnel)

    def look_up(self, rows: Examples) -> Batch:
        draws = draws_of(rows, self.plan)
        return self.funnel.look_up(
            rows.features, rows.time, rows.opened, is_scored(rows), rows.texts, draws
        )

    def handle(self, rows: Examples, batch: Batch, said: Feedback, labels: Labels) -> Forecasts:
        """Score and learn."""
        for name, closing in labels.buckets.items():
            self.horizons[name].close(rows.bucket[closing], rows.due[closing])
        outcome, asked = self.learn(rows, batch, said), np.flatnonzero(said.asked)
        new = np.flatnonzero(is_scored(rows)[asked])
        scored, scores = asked[new], outcome.scores.take(new, axis=0)
        slots = self.funnel.slots_of(batch, scored)
        self.samples.traffic.add(Traffic(rows.due[scored], slots, scores))
        predictions = self.funnel.predictions(scores, batch.segments[scored] - 1)

        shown = rows.row_type[scored] == RowType.IMPRESSION
        self.first_chances.add(P_CLICK, rows, scored[shown], predictions[shown, 0])
        chance, chance_next = np.full((2, len(rows)), np.nan, np.float32)
        chance[labels.clicks] = self.first_chances.recall(P_CLICK, rows, labels.clicks)
        for name, own in outcome.goals.items():
            if len(parents := labels.parents[name]):
                firsts = own.hazards[asked.searchsorted(parents), 0]
                self.first_chances.add(name, rows, parents, -np.expm1(-firsts))
            if len(own.at_risk):
                closing = labels.buckets[name][said.at_risk[labels.buckets[name]]]
                chances, bucket = -np.expm1(-own.at_risk), rows.bucket[closing]
                each, last = np.arange(len(closing)), chances.shape[1] - 1
                chance[closing] = chances[each, bucket]
                # The models absorb a drift so fast that only an earlier prediction still shows it.
                first = closing[bucket == 0]
                chance[first] = self.first_chances.recall(name, rows, first)
                chance_next[closing] = chances[each, np.minimum(bucket + 1, last)] * (bucket < last)
        chance[chance == 0] = np.nan  # that bucket had never closed
        self.first_chances.expire(int(rows.due[-1]))
        hazards = {name: own.hazards.take(new, axis=0) for name, own in outcome.goals.items()}
        values = {name: own for name, own in outcome.heads.items() if own.weights is not None}
        return Forecasts(predictions, hazards, slots, chance, chance_next, values)

    def learn(self, rows: Examples, batch: Batch, said: Feedback) -> Outcome:
        outcome = self.funnel.run(batch, said)
        for number, horizon in enumerate(self.horizons.values()):
            if horizon.guesses:
                horizon.add(rows, said.of_head(number))
        for head, scores in outcome.heads.items():
            self.crosses.add(head, batch, scores)
        is_biased = self.plan.model.delay != "buckets"
        for head, scores in outcome.heads.items() if self.plan.publish.every else ():
            if len(scores.learned) and not (is_biased and head == P_CONVERSION):
                slots = self.funnel.slots_of(batch, scores.learned)
                self.samples.add(head, sample_of(head, rows, slots, scores, self.plan))
        return outcome

    def upkeep(self, clock: int) -> None:
        for name, horizon in self.horizons.items():
            if guess := horizon.guess(clock):
                self.funnel.models[name].guess_buckets(*guess)
            elif horizon.is_whole and (head := self.funnel.models[name].kalman):
                head.knows_all_buckets = True
        if self.plan.timed:
            self.funnel.follow_time(clock)
        self.funnel.upkeep(clock)
        self.crosses.upkeep(clock)

    def snapshot(self, clock: int, cause: str) -> Snapshot:
        samples = self.samples
        samples.open_gate()
        edges = {name: own.edge for name, own in self.horizons.items() if self.plan.timed}
        rows = samples.traffic.rows(), samples.seen(), samples.unseen()
        net, most = self.plan.net, self.plan.publish.max_size
        teacher = pruned(self.funnel.teacher(net.max_embeddings), net.slimming, most)
        return Snapshot(clock, cause, edges, teacher, *rows)

    def take_over(self, old: "Trainer") -> None:
        """Go on from other settings. Models of another sort have nothing to hand over."""
        plan, earlier = self.plan, old.plan
        if (
            "river" in (plan.model.kind, earlier.model.kind)
            or plan.model.delay != earlier.model.delay
        ):
            return
        traffic = old.samples.traffic.rows().slots[-_FITTED_ROWS:]
        traffic = old.funnel.table.layout.translated(traffic, earlier.layout)
        carry_over(old.funnel, self.funnel, traffic, self.crosses.allowed(old.funnel))
        self.crosses.take_over(old.crosses)
        self.samples.take_over(old.samples)
        chances = old.first_chances.state()
        kept = {P_CLICK: chances[P_CLICK]}
        for was, head in plan.goals.kept_from(earlier.goals):
            self.horizons[head.name].take_over(old.horizons[was.name])
            kept |= {head.name: chances[was.name]} if was.edges[0] == head.edges[0] else {}
        self.first_chances.restore(kept)

    def parts(self) -> dict[str, Any]:
        """Each has `state` and `restore`."""
        parts = {"funnel": self.funnel, "samples": self.samples, "chances": self.first_chances}
        parts["crosses"] = self.crosses
        return parts | {f"horizon.{name}": horizon for name, horizon in self.horizons.items()}
