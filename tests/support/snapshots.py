"""Cuts from a toy market whose truth is known, and whose teacher is fixed."""

from dataclasses import replace

import numpy as np

from agents.learner.snapshots import Labelled, Snapshot, Traffic
from agents.plan import Plan
from agents.settings.features import FeatureSettings
from bidloop_contract.durations import DAY, HOUR
from bidloop_contract.events.kinds import FeatureNames, Kind
from online_models.distillation.calibration import KNOTS
from online_models.distillation.contributions import AverageRow
from online_models.distillation.distiller import Distiller
from online_models.distillation.settings import NetSettings
from online_models.distillation.training_batches import training_batches_of
from online_models.export.model import ModelFile
from online_models.export.raw_rows import slots_of
from online_models.layout import NO_SLOT, IndexSource
from online_models.slot_index import SlotIndex
from online_models.teacher import HEADS, Link, Teacher, TeacherHead

SHARES = np.array([0.5, 0.3, 0.2], np.float32)
CAMPAIGNS = ["spring", "夏", "autumn", "winter"]
NAMES = FeatureNames(categorical=("a", "b", "c", "site"), multi_valued=("tags",), numeric=("age",))
FEATURES = FeatureSettings(size=4096, max_values=3, crosses=(("campaign", "a"),))


class Toy:
    """The truth is the teacher, plus `triple` times an effect of three fields together, plus
    `bias`. Columns 1 to 3 have two values each, and every other hashed one has `values`."""

    def __init__(
        self,
        *,
        triple=0.0,
        bias=0.0,
        seed=0,
        heads=HEADS,
        names=NAMES,
        features=FEATURES,
        values=300,
        copied=True,
        factors=4,
        **net,
    ):
        self.plan = Plan.of(tuple(Kind), names, features=features, net=NetSettings(**net))
        self.triple, self.bias, self.copied = triple, bias, copied
        self.rng, self.time = np.random.default_rng(seed), 20_000 * DAY
        layout = self.plan.layout
        vocabulary = {"campaign": {name: slot for slot, name in enumerate(CAMPAIGNS)}}
        self.rows = self._raw_rows(4000, values)
        self.slots = slots_of(layout, vocabulary, self.rows)
        special = [slot for f in layout.fields for slot in (f.missing_slot, f.rare_slot)]
        in_use = np.unique([NO_SLOT, *special, *np.unique(self.slots)]).astype(np.int32)
        scorers = {name: self._scorer(name, in_use, factors) for name in heads}
        shares = np.tile(SHARES, (np.searchsorted(in_use, layout.fields[0].rare_slot) + 1, 1))
        if "p_conversion" in scorers:
            scorers["p_conversion"] = replace(scorers["p_conversion"], hazard_shares=shares)
        self.teacher = Teacher(layout, in_use, vocabulary, scorers)
        self._index = SlotIndex(in_use)
        self._rare = np.searchsorted(in_use, [field.rare_slot for field in layout.columns])
        self._kept = {}

    def score(self, head, slots):
        """The teacher's."""
        if head not in self.teacher.heads:
            return np.full(len(slots), np.nan, np.float32)
        return (
            self.teacher.heads[head].score(self._index.find(slots, self._rare)).astype(np.float32)
        )

    def true_score(self, head, slots):
        signs = np.where(slots[:, 1:4] == self.slots[0, 1:4], 1, -1).prod(axis=1)
        return (
            self.score(head, slots) + self.triple * signs - np.log(np.cosh(self.triple)) + self.bias
        )

    def snapshot(self, rows=4000, gate_rows=4000, cause="schedule"):
        self.time += 2 * HOUR
        slots, due = self._draw(rows)
        scores = np.stack([self.score(head, slots) for head in HEADS], axis=1)
        new = {
            "traffic": Traffic(due, slots, scores),
            "p_click": self._labelled("p_click", rows),
            "p_conversion": self._labelled("p_conversion", rows // 2),
            "value": self._labelled("value", rows // 20),
        }
        for name, sample in new.items():
            both = type(sample).concat([self._kept.get(name, sample[:0]), sample])
            self._kept[name] = both[-self.plan.net.sample :]
        return Snapshot(
            time=self.time,
            cause=cause,
            horizons={"p_conversion": 7 * DAY},
            teacher=self.teacher if self.copied else self._uncopied(),
            traffic=self._kept["traffic"],
            seen={head: self._kept[head] for head in HEADS},
            unseen={head: self._labelled(head, gate_rows) for head in HEADS[:2]},
        )

    def _raw_rows(self, count, values):
        rng, layout = self.rng, self.plan.layout
        texts = np.empty((count, len(layout.categorical)), object)
        for column, field in enumerate(layout.columns[: texts.shape[1]]):
            ranks = rng.integers(2, size=count) if column < 4 else values ** rng.random(count) - 1
            texts[:, column] = [f"v{rank}" for rank in ranks.astype(int).tolist()]
            if field.width > 1:
                texts[rng.random(count) < 0.5, column] = ""
        texts[:, 0] = rng.choice(np.array(CAMPAIGNS, object), count)
        numbers = rng.lognormal(1, 1, (count, len(layout.having(IndexSource.NUMBER))))
        time = rng.integers(1_700_000_000, 1_800_000_000, count)
        rows = {"categorical": texts, "numeric": numbers.astype(np.float32), "time": time}
        return {name: array for name, array in rows.items() if array.size}

    def _scorer(self, head, in_use, factors):
        link, bias = {
            "p_click": (Link.LOGISTIC, -2.2),
            "p_conversion": (Link.HAZARD, -1.5),
            "value": (Link.LOG, 3.0),
        }[head]
        width = 0 if head == "value" else factors
        weights = self.rng.normal(0, 0.15, len(in_use)).astype(np.float32)
        vectors = self.rng.normal(0, 0.1, (len(in_use), width)).astype(np.float32)
        weights[0], vectors[0] = 0, 0
        return TeacherHead(link, bias, weights, vectors)

    def _uncopied(self):
        heads = {
            name: replace(
                head, bias=0.0, weights=0 * head.weights, factors=head.factors[:, :0], copied=False
            )
            for name, head in self.teacher.heads.items()
            if name != "value"
        }
        return replace(self.teacher, heads={**self.teacher.heads, **heads})

    def _draw(self, count):
        due = self.time - np.sort(self.rng.integers(2 * HOUR, size=count))[::-1]
        return self.slots[self.rng.integers(len(self.slots), size=count)], due

    def _labelled(self, head, count):
        count *= head in self.teacher.heads
        slots, due = self._draw(count)
        bucket = self.rng.integers(len(SHARES), size=count).astype(np.int8)
        offset = np.log(SHARES[bucket]) if head == "p_conversion" else np.float32(0)
        truth = Link(HEADS.index(head)).predict(self.true_score(head, slots) + offset)
        label = self.rng.gamma(2, truth / 2) if head == "value" else self.rng.random(count) < truth
        score, weight = self.score(head, slots) + offset, np.ones(count, np.float32)
        return Labelled(due, slots, score, label.astype(np.float32), weight, bucket)


def spoiled(snapshot, head, change):
    """The cut, with `change(weights)` in place of the weights of one head of its teacher."""
    scorer = snapshot.teacher.heads[head]
    heads = {**snapshot.teacher.heads, head: replace(scorer, weights=change(scorer.weights.copy()))}
    return replace(snapshot, teacher=replace(snapshot.teacher, heads=heads))


def distil(distiller, snapshot):
    return distiller.distil(
        snapshot.teacher, training_batches_of(snapshot.teacher, snapshot.traffic, snapshot.seen)
    )


def busy_student(toy):
    """A student in which the net and the calibration both matter."""
    student = distil(Distiller(toy.plan.net, 0, HEADS), toy.snapshot(rows=600, gate_rows=0))
    *hidden, last = student.layers
    last = tuple(toy.rng.normal(0, 0.3, array.shape).astype(np.float32) for array in last)
    shifts = toy.rng.uniform(-0.3, 0.3, (len(student.links), len(KNOTS))).astype(np.float32)
    return replace(student, layers=[*hidden, last], shifts=shifts)


def exported(student, slots):
    return ModelFile.of(student, AverageRow.of(student, slots))
