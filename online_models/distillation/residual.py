"""The net in training: which slots have embeddings, and the steps that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator

from bidloop_contract.arrays import Array, Float32s, Int32s
from online_models.distillation import network
from online_models.distillation.adamw import AdamW
from online_models.distillation.losses import slope
from online_models.distillation.settings import NetSettings
from online_models.distillation.training_batches import TrainingBatch
from online_models.layout import NO_SLOT, Layout
from online_models.slot_index import SlotIndex
from online_models.teacher import Teacher

BATCH = 256
_EMBEDDING_SCALE = 0.02
_FACTOR_GAIN = 6.0
"""Brings factors near the unit scale that the first layer's initial weights expect."""
_COUNTED_ROWS = 16_384
_SCORED_AT_ONCE = 2048


@dataclass
class ResidualNet:
    layout: Layout
    heads: Sequence[str]
    slots: Int32s
    """[E] The slots that have embeddings, after NO_SLOT, whose row all others share."""
    factors: Float32s
    """[E, width] Their factors in the first online model. The learned embeddings add to these."""
    optimizer: AdamW

    @classmethod
    def new(cls, teacher: Teacher, settings: NetSettings, rng: Generator) -> Self:
        factors = np.zeros((1, settings.embedding), np.float32)
        inputs = len(teacher.layout.fields) * settings.embedding
        weights = network.new_layers([inputs, *settings.hidden, len(teacher.order)], rng)
        weights["embeddings"] = np.zeros((1, settings.embedding), np.float32)
        slots = np.array([NO_SLOT], np.int32)
        return cls(teacher.layout, teacher.order, slots, factors, AdamW.starting_at(weights))

    def suits(self, settings: NetSettings) -> bool:
        weights = self.optimizer.weights
        hidden = tuple(len(bias) for _, bias in network.layers_of(weights)[:-1])
        return (hidden, self.factors.shape[1]) == (settings.hidden, settings.embedding)

    def rearrange(self, layout: Layout, heads: Sequence[str], places: Sequence[int]) -> None:
        """For other fields and heads. `places` has each head's old column, or −1.

        A new field or head starts with weights of zero, so no residual jumps for it.
        """
        slots, fields = np.full_like(self.slots, NO_SLOT), [-1] * len(layout.fields)
        for old, field in layout.kept_from(self.layout):
            own = (old.offset <= self.slots) & (self.slots <= old.rare_slot)
            slots[own] = self.slots[own] - old.offset + field.offset
            fields[layout.fields.index(field)] = self.layout.fields.index(old)
        last = len(self.optimizer.weights) // 2 - 1
        for table in self.optimizer.tables().values():
            first = table["w0"].reshape(len(self.layout.fields), -1, table["w0"].shape[1])
            first = np.pad(first, [(0, 1), (0, 0), (0, 0)])[fields]
            table["w0"] = first.reshape(-1, first.shape[2])
            table[f"w{last}"] = np.pad(table[f"w{last}"], [(0, 0), (0, 1)]).take(places, axis=1)
            table[f"b{last}"] = np.pad(table[f"b{last}"], (0, 1))[list(places)]
        self.layout, self.heads, self.slots = layout, heads, slots
        kept = np.append(0, np.flatnonzero(slots != NO_SLOT))
        self._keep(kept, slots[:0], self.optimizer.weights["embeddings"][:0])

    def served(self) -> tuple[Array, network.Layers]:
        """The input of each of `slots`, and the layers, from the moving average."""
        average = self.optimizer.average
        return average["embeddings"] + self.factors, network.layers_of(average)

    def residuals(self, slots: Array) -> Array:
        """[n, H]"""
        table, layers = self.served()
        rows = SlotIndex(self.slots).find(slots, absent=0)
        parts = np.array_split(rows, len(rows) // _SCORED_AT_ONCE + 1)
        return np.concatenate(
            [network.forward(layers, network.pool(self.layout, table, part))[-1] for part in parts]
        )

    def forget(self, slots: Array) -> None:
        kept = np.flatnonzero(~np.isin(self.slots, slots))
        self._keep(kept, self.slots[:0], self.optimizer.weights["embeddings"][:0])

    def follow(
        self,
        teacher: Teacher,
        batches: Sequence[TrainingBatch],
        least: int,
        most: int,
        rng: Generator,
    ) -> None:
        """Embed the slots in use that the latest rows hold `least` times, and copy their factors.
        So are creatives, shown or not: their factors bring their content into the net.

        Past `most` embeddings, those of the least frequent slots go.
        """
        seen = [batch.slots[-_COUNTED_ROWS:].reshape(-1) for batch in batches]
        creatives = teacher.content.slots if teacher.content else self.slots[:0]
        slots = np.concatenate([self.slots, creatives, *seen])
        slots, counts = np.unique(slots, return_counts=True)
        known = np.isin(slots, self.slots)
        special = [NO_SLOT, *(field.rare_slot for field in self.layout.fields)]
        wanted = (known | (counts >= least) | np.isin(slots, creatives)) & ~np.isin(slots, special)
        wanted[wanted] = np.isin(slots[wanted], teacher.slots)
        # What has been learned counts double, so that two slots do not keep trading places.
        ranks = np.argsort(-(counts * (1 + known))[wanted], kind="stable")
        chosen = slots[wanted][ranks[:most]]
        new = chosen[~np.isin(chosen, self.slots)]
        width = self.optimizer.weights["embeddings"].shape[1]
        start = rng.normal(0, _EMBEDDING_SCALE, (len(new), width)).astype(np.float32)
        self._keep(np.flatnonzero(np.isin(self.slots, [NO_SLOT, *chosen])), new, start)
        first = teacher.heads[min(teacher.heads, key=self.heads.index)]
        self.factors = as_input(first.factors[np.searchsorted(teacher.slots, self.slots)], width)

    def train(
        self, drawn: Sequence[TrainingBatch], steps: int, settings: NetSettings, rng: Generator
    ) -> None:
        """Take `steps` steps, each over an equal part of every batch."""
        index = SlotIndex(self.slots)
        all_rows = [index.find(batch.slots, absent=0) for batch in drawn]
        weights = self.optimizer.weights
        layers = network.layers_of(weights)
        for step in range(steps):
            part = slice(step, None, steps)
            rows = np.concatenate([batch_rows[part] for batch_rows in all_rows])
            table = weights["embeddings"] + self.factors
            masks = network.dropout_masks(layers, len(rows), settings.dropout, rng)
            flow = network.forward(layers, network.pool(self.layout, table, rows), masks)
            slopes = loss_slopes([batch[part] for batch in drawn], flow[-1], self.heads)
            gradients = network.backward(self.layout, weights, rows, flow, slopes, masks)
            self.optimizer.step(gradients, settings.rate, settings.l2)

    def _keep(self, kept: Array, new: Array, start: Array) -> None:
        self.optimizer.keep_rows("embeddings", kept, start)
        self.slots, self.factors = np.concatenate([self.slots[kept], new]), self.factors[kept]


def as_input(factors: Array, width: int) -> Array:
    """What the first online model's factors add to an embedding."""
    kept = factors[:, :width]
    return np.pad(kept * _FACTOR_GAIN, [(0, 0), (0, width - kept.shape[1])])


def loss_slopes(batches: Sequence[TrainingBatch], residuals: Array, heads: Sequence[str]) -> Array:
    """The weighted loss's slope in each residual. The batches' rows stand end to end."""
    slopes, start = np.zeros_like(residuals), 0
    for batch in batches:
        cells = slice(start, start + len(batch)), heads.index(batch.head)
        scores = batch.offset + residuals[cells]
        slopes[cells] = batch.weight * slope(batch.link, scores, batch.target)
        start += len(batch)
    return slopes
