"""Turns each snapshot of the online models into a student, and carries the net on to the next.

Every label first tests the net and only then trains it. The tests decide how far each head's
residual is trusted, and how its score is calibrated.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from bidloop_contract.arrays import Array
from bidloop_contract.models.outputs import P_CLICK, VALUE, kind_of
from online_models.distillation.adamw import AdamW
from online_models.distillation.calibration import KNOTS, Calibrator
from online_models.distillation.losses import SCORE_LIMIT, curvature, loss, score_of, slope
from online_models.distillation.residual import BATCH, ResidualNet
from online_models.distillation.settings import NetSettings
from online_models.distillation.student import Student
from online_models.distillation.training_batches import TrainingBatch
from online_models.layout import Field, Layout
from online_models.teacher import Link, Teacher

_EARLIEST, _LATEST = -(2**62), 2**62
_LEAST_COUNT = 100
_LEAST_COUNT_UNCOPIED = 3
_PASSES_UNCOPIED = 4
_FIRST_STEPS_UNCOPIED = 300
_FRESH_SHARE, _FRESH_SHARE_UNCOPIED = 0.3, 0.85
"""The rest is replayed from older labels. A net that imitates its teacher must keep up with it."""
_TRUST_MEMORY = 2000.0
"""In units of curvature, which for a rare event is about the number of positives."""
_SHARES = np.linspace(0, 1, 6)
_DOUBT = 3.0
"""The log-likelihood that the whole residual must have gained before it is served."""
_CENTRED_ROWS = 4096


class Distiller:
    def __init__(self, settings: NetSettings, seed: int, heads: Sequence[str]) -> None:
        self._settings, self._seed, self._heads = settings, seed, heads
        self._snapshots = 0
        self.restart()

    def restart(self) -> None:
        """Forget the net and its calibration. The next student is learned afresh."""
        self._net: ResidualNet | None = None
        self._until = _EARLIEST
        self._gains = np.zeros((len(self._heads), len(_SHARES)))
        self._calibrators = [Calibrator() for _ in self._heads]
        self._names: dict[int, str] = {}

    def follow(self, heads: Sequence[str], names: Mapping[str, str]) -> None:
        """Go on with other heads. `names` has the old name of each head that is kept."""
        places = [self._heads.index(names[head]) if head in names else -1 for head in heads]
        self._gains = np.pad(self._gains, [(0, 1), (0, 0)])[places]
        self._calibrators = [self._calibrators[at] if at >= 0 else Calibrator() for at in places]
        self._heads = heads
        if self._net:
            self._net.rearrange(self._net.layout, heads, places)

    def distil(self, teacher: Teacher, batches: Sequence[TrainingBatch]) -> Student:
        self._snapshots += 1
        rng = np.random.default_rng([self._seed, self._snapshots])
        batches = [batch for batch in batches if self._task_weight(teacher, batch.head)]
        if self._net is None or not self._net.suits(self._settings):
            self.restart()
            self._net = ResidualNet.new(teacher, self._settings, rng)
        net = self._net
        if net.layout != teacher.layout:
            net.rearrange(teacher.layout, self._heads, range(len(self._heads)))
            self._names = {}
        if batches and not net.optimizer.steps:
            _start_at_base_rates(net, batches)
            # A new net is tested on the last quarter, so that even a first version can use it.
            due = max(batches, key=len).due
            self._learn(net, teacher, batches, int(due[len(due) * 3 // 4]), rng)
        self._learn(net, teacher, batches, _LATEST, rng)
        return self.student(teacher, batches)

    def trust(self, teacher: Teacher) -> dict[str, float]:
        """The share of each head's residual that is served: what would have done best so far."""
        shares = _SHARES[np.argmax(self._gains - _DOUBT * _SHARES, axis=1)]
        return {
            name: float(share) * bool(self._task_weight(teacher, name)) if head.copied else 1.0
            for name, share in zip(self._heads, shares, strict=True)
            if (head := teacher.heads.get(name))
        }

    def state(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """Arrays and JSON for `restore`."""
        arrays: dict[str, Array] = {"gains": self._gains}
        arrays["tallies"] = np.stack([calibrator.tallies for calibrator in self._calibrators])
        facts = {"cuts": self._snapshots, "until": self._until, "names": list(self._names.items())}
        if net := self._net:
            arrays |= {"slots": net.slots, "factors": net.factors}
            for table, parameters in net.optimizer.tables().items():
                arrays |= {f"{table}.{name}": array for name, array in parameters.items()}
            facts |= {"steps": net.optimizer.steps, "fields": [*map(vars, net.layout.fields)]}
        return arrays, facts

    def restore(self, arrays: Mapping[str, Array], facts: dict[str, Any]) -> None:
        self._snapshots, self._until, self._names = (
            facts["cuts"],
            facts["until"],
            dict(facts["names"]),
        )
        self._gains = arrays["gains"]
        self._calibrators = [Calibrator(tallies) for tallies in arrays["tallies"]]
        if "steps" in facts:
            tables: dict[str, Any] = {}
            for key, array in arrays.items():
                table, _, name = key.partition(".")
                if name:
                    tables.setdefault(table, {})[name] = array
            optimizer = AdamW(**tables, steps=facts["steps"])
            layout = Layout(tuple(map(Field.from_json, facts["fields"])))
            self._net = ResidualNet(
                layout, self._heads, arrays["slots"], arrays["factors"], optimizer
            )

    def _task_weight(self, teacher: Teacher, head: str) -> float:
        settings = self._settings
        weights = {P_CLICK: settings.click_weight, VALUE: settings.value_weight}
        weight = weights.get(kind_of(head), settings.conversion_weight)
        # Without a copy of its teacher, a head has nothing but the net.
        return weight or float(not teacher.heads[head].copied)

    def _learn(
        self,
        net: ResidualNet,
        teacher: Teacher,
        batches: Sequence[TrainingBatch],
        until: int,
        rng: Generator,
    ) -> None:
        copied = all(head.copied for head in teacher.heads.values())
        batches = [part for batch in batches if len(part := batch.between(_EARLIEST, until))]
        fresh = [batch.between(self._until, until) for batch in batches]
        if net.optimizer.steps:
            for batch in fresh:
                self._test(net, teacher, batch)
        self._forget_renamed(net, teacher)
        least = _LEAST_COUNT if copied else _LEAST_COUNT_UNCOPIED
        net.follow(teacher, batches, least, self._settings.max_embeddings, rng)
        self._names = _names_of(teacher, net.slots)
        if not (total := sum(map(len, fresh))):
            return
        steps = math.ceil(total * self._settings.passes / BATCH)
        if not copied:
            steps = max(steps * _PASSES_UNCOPIED, _FIRST_STEPS_UNCOPIED - net.optimizer.steps)
        drawn = []
        for batch, new in zip(batches, fresh, strict=True):
            count = math.ceil(steps * BATCH * len(new) / total)
            mass = self._task_weight(teacher, batch.head) * len(new) / total * steps
            if count:
                drawn.append(_draw(batch, len(new), count, mass, teacher, rng))
        net.train(drawn, steps, self._settings, rng)
        self._until = max(int(batch.due[-1]) for batch in batches)

    def _test(self, net: ResidualNet, teacher: Teacher, batch: TrainingBatch) -> None:
        if batch.label is None or batch.log_share is None or not len(batch):
            return
        head, link = self._heads.index(batch.head), batch.link
        residual = net.residuals(batch.slots)[:, head].astype(np.float64)
        if not (np.abs(residual) < SCORE_LIMIT).all():  # one NaN would stay in the tallies
            self._gains[head] = 0
            return
        served = self.trust(teacher)[batch.head] * residual
        if teacher.heads[batch.head].copied:
            served -= _level(batch, served)
        scores = batch.offset + served
        if link is not Link.LOG:
            weight = batch.weight / batch.weight.min()
            self._calibrators[head].observe(
                scores - batch.log_share, link.predict(scores), batch.label, weight
            )
        tried = batch.offset + np.outer(_SHARES, residual)
        tried -= [[_level(batch, share * residual)] for share in _SHARES]
        losses = loss(link, tried, batch.label) @ batch.weight
        fading = np.exp(-(batch.weight @ curvature(link, batch.offset)) / _TRUST_MEMORY)
        self._gains[head] = fading * self._gains[head] + losses[0] - losses

    def _forget_renamed(self, net: ResidualNet, teacher: Teacher) -> None:
        """An exact field gives a forgotten value's slot to another, maybe between two snapshots."""
        names = _names_of(teacher, net.slots)
        net.forget(np.array([s for s, name in self._names.items() if names.get(s) != name], int))

    def student(self, teacher: Teacher, batches: Sequence[TrainingBatch]) -> Student:
        """After `distil`, with the net as it is. The teacher must have the net's slots."""
        assert self._net
        net, trust = self._net, self.trust(teacher)
        heads = {name: teacher.heads[name] for name in trust}
        rare = np.array([field.rare_slot for field in teacher.layout.fields], np.int32)
        first = np.concatenate([rare, net.slots[1:]])
        slots = np.concatenate([first, teacher.slots[~np.isin(teacher.slots, first)]])
        rows = np.searchsorted(teacher.slots, slots)
        table, (*hidden, (last, bias)) = net.served()
        columns = [self._heads.index(name) for name in heads]
        shares = np.array(list(trust.values()), np.float32)
        layers = [(weights.copy(), bias.copy()) for weights, bias in hidden]
        last, bias = last[:, columns] * shares, bias[columns] * shares
        for batch in batches:
            if heads[batch.head].copied and trust[batch.head]:
                latest, position = batch[-_CENTRED_ROWS:], list(heads).index(batch.head)
                residual = net.residuals(latest.slots)[:, columns[position]]
                bias[position] -= _level(latest, shares[position] * residual)
        layers.append((last, bias))
        widths = [head.factors.shape[1] for head in heads.values()]
        shifts = np.zeros((len(heads), len(KNOTS)), np.float32)
        for position, (name, head) in enumerate(heads.items()):
            if self._settings.calibrate and head.link is not Link.LOG:
                shifts[position] = self._calibrators[self._heads.index(name)].shifts(head.link)
        return Student(
            layout=teacher.layout,
            vocabulary=teacher.vocabulary,
            links={name: head.link for name, head in heads.items()},
            slots=slots,
            bias=np.array([head.bias * head.copied for head in heads.values()], np.float32),
            weights=np.stack([head.weights[rows] for head in heads.values()], axis=1),
            factors=np.hstack([head.factors[rows] for head in heads.values()]),
            factor_heads=np.repeat(np.eye(len(heads), dtype=np.float32), widths, axis=0),
            embeddings=np.pad(table[1:], [(len(rare), 1), (0, 0)]),
            layers=layers,
            shifts=shifts,
            outputs=teacher.outputs,
        )


def _level(batch: TrainingBatch, residual: Array) -> float:
    """What to take from a residual so that it leaves the mean prediction as it is.

    The online models follow the level from minute to minute, and the net would only lag them.
    """
    link, level = batch.link, 0.0
    wanted = batch.weight @ link.predict(batch.offset)
    for _ in range(3):
        found = batch.weight @ link.predict(batch.offset + residual - level)
        level += float(np.log(found / wanted))
    return level


def _names_of(teacher: Teacher, slots: Array) -> dict[int, str]:
    wanted = set(slots.tolist())
    values = (pair for vocabulary in teacher.vocabulary.values() for pair in vocabulary.items())
    return {slot: text for text, slot in values if slot in wanted}


def _start_at_base_rates(net: ResidualNet, batches: Sequence[TrainingBatch]) -> None:
    for batch in batches:
        if batch.label is None:
            for weights in (net.optimizer.weights, net.optimizer.average):
                bias = weights[f"b{len(weights) // 2 - 1}"]
                bias[net.heads.index(batch.head)] = score_of(batch.link, batch.target.mean())


def _draw(
    batch: TrainingBatch, fresh: int, count: int, mass: float, teacher: Teacher, rng: Generator
) -> TrainingBatch:
    """`count` examples in random order, with weights that add up to about `mass`.

    The last `fresh` examples get more than their share. Surprising ones are drawn more often and
    weigh less, so that a batch holds positives even at a base rate of 0.1%.
    """
    share = _FRESH_SHARE if teacher.heads[batch.head].copied else _FRESH_SHARE_UNCOPIED
    importance = np.full(len(batch), (1 - share) / len(batch))
    importance[-fresh:] += share / fresh
    importance *= batch.weight
    surprise = np.ones(len(batch))
    if teacher.heads[batch.head].copied:
        surprise = np.abs(slope(batch.link, batch.offset, batch.target)).astype(np.float64)
        surprise += surprise.mean() / 2 + 1e-12
    bounds = np.cumsum(importance * surprise)
    evenly = (np.arange(count) + rng.random()) / count * bounds[-1]
    picks = rng.permutation(np.minimum(np.searchsorted(bounds, evenly), len(batch) - 1))
    weight = mass * bounds[-1] / (count * surprise[picks])
    return replace(batch[picks], weight=weight.astype(np.float32))
