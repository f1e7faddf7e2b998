"""The catalogue's creatives in a funnel: their rows, and when each head's priors are fitted."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from bidloop_contract.arrays import Array
from bidloop_contract.durations import DAY
from online_models.content.published import Content
from online_models.heads import KalmanHead
from online_models.slot_table import SlotTable
from streams.creatives.vectors import CreativeVectors

_FEWEST_EVENTS, _OPERATIONS_PER_EVENT = 16_384, 10_000
"""Between two fits, so that they take a small share of the time however large they are. Thin
traffic has one a day."""


class KnownCreatives:
    def __init__(self, field: str, table: SlotTable, heads: Sequence[KalmanHead]) -> None:
        self._field, self._table = field, table
        self._column = table.layout.column_of(field)
        self._heads = [(head, head.learn_content(self._column)) for head in heads]
        self.vectors = CreativeVectors()
        self._rows = self._places = np.empty(0, np.int64)
        """Their rows of weights, rising, and the place of each among the vectors."""
        self._campaigns = np.empty(0, np.uint64)
        """For each row, the key of the campaign that last showed it."""
        self._fitted_at = self._fitted_on = 0
        """After how many events, and on which day."""

    def know(self, catalogue: CreativeVectors) -> bool:
        """Returns whether anything has changed."""
        if (vectors := catalogue.after(self.vectors)).equals(self.vectors):
            return False
        if vectors.blocks.keys() != self.vectors.blocks.keys():
            self._fitted_at = 0
        self._take(vectors)
        self._update(fit=not self._fitted_at)
        return True

    def note(self, rows: Array) -> None:
        """The rows [n, W] of new traffic."""
        if len(self._rows):
            own = rows[:, self._column]
            places = self._rows.searchsorted(own).clip(max=len(self._rows) - 1)
            known = self._rows[places] == own
            self._campaigns[places[known]] = self._table.key_of[rows[known, 0]]

    def upkeep(self, events: int, clock: int) -> None:
        campaigns = self._table.rows_with(self._campaigns)
        for head, priors in self._heads:
            priors.observe(head.model.weights, campaigns)
        width = sum(block.shape[1] for block in self.vectors.blocks.values())
        cost = (len(self._rows) + 10 * width) * width**2 // _OPERATIONS_PER_EVENT
        wait = max(cost * (clock // DAY == self._fitted_on), _FEWEST_EVENTS)
        if events - self._fitted_at >= min(events // 8, wait):
            self._fitted_at, self._fitted_on = events, clock // DAY
            self._update(fit=True)

    def keep(self) -> None:
        """From being forgotten, shown or not."""
        self._table.ages[self._rows] = 0

    def published(self, heads: Mapping[str, KalmanHead]) -> Content:
        listed = self._places < self.vectors.listed
        priors = {name: head.content for name, head in heads.items() if head.content}
        return Content(
            *(self._field, self.vectors.models, list(self.vectors.blocks)),
            slots=self._table.slot_of[self._rows[listed]],
            means={
                name: own.notes.means[listed].astype(np.float16) for name, own in priors.items()
            },
            regressions={name: own.regression for name, own in priors.items()},
        )

    def summary(self, heads: Mapping[str, KalmanHead]) -> dict[str, Any]:
        """`spread` is the standard deviation of the scores that content gives the catalogue."""
        listed = self._places < self.vectors.listed
        found = {
            name: {
                "labelled": own.labelled,
                "spread": float(own.notes.means[listed, 0].std()) if listed.any() else 0.0,
                "foretold": own.foretold,
            }
            for name, head in heads.items()
            if (own := head.content)
        }
        return {"listed": int(listed.sum()), "heads": found}

    def problems(self) -> Iterator[str]:
        names = self._table.names[self._field]
        if len(self._rows) and not any(own.notes.precisions.any() for _, own in self._heads):
            others = sorted({*names.values()} - {*self.vectors.ids})
            if others and self._fitted_at > _FEWEST_EVENTS:
                yield (
                    "No creative of the catalogue has run. It has ids such as "
                    f'"{self.vectors.ids[0]}", and the logs have ids such as "{others[0]}".'
                )

    def state(self) -> dict[str, Any]:
        return {
            "field": self._field,
            "vectors": vars(self.vectors),
            "campaigns": [self._rows, self._campaigns],
            "fitted": [self._fitted_at, self._fitted_on],
        }

    def restore(self, state: Mapping[str, Any] | None) -> None:
        """After the table and the heads."""
        if state and state["field"] == self._field:
            self._rows, self._campaigns = state["campaigns"]
            self._fitted_at, self._fitted_on = state["fitted"]
            self.vectors = CreativeVectors(**state["vectors"])
        self._take(self.vectors)

    def _take(self, vectors: CreativeVectors) -> None:
        names = self._table.names[self._field]
        if new := sorted({*vectors.ids} - {*names.values()}):
            self._table.admit(self._field, new)
        row_of = {name: row for row, name in names.items()}
        rows = np.array([row_of.get(name, 0) for name in vectors.ids], np.int64)
        places = np.argsort(rows)[np.count_nonzero(rows == 0) :]  # 0 where the field is full
        campaigns = np.zeros(len(places), np.uint64)
        _, now, before = np.intersect1d(rows[places], self._rows, return_indices=True)
        campaigns[now] = self._campaigns[before]
        self.vectors, self._rows, self._places = vectors, rows[places], places
        self._campaigns = campaigns
        for head, priors in self._heads:
            head.reserve(len(self._table.slot_of))
            priors.follow(head.model.weights, self._rows)

    def _update(self, *, fit: bool) -> None:
        blocks = {name: own[self._places] for name, own in self.vectors.blocks.items()}
        # One thread, since sums in another order would give other weights.
        with _threads().limit(limits=1, user_api="blas"):
            for head, priors in self._heads:
                if fit:
                    priors.fit(head.model.weights, blocks, self._campaigns)
                priors.apply(head.model.weights, blocks)


_threads = cache(ThreadpoolController)
