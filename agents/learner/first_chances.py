"""What was predicted for the labels that close within minutes, which the guard needs beforehand."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.models.outputs import P_CLICK
from state.open_index import OpenIndex
from streams.examples import Examples


class FirstChances:
    """By head, the chance of a click, or of a conversion in the first bucket, until that closes."""

    def __init__(self, plan: Plan) -> None:
        self._lives = {P_CLICK: plan.join.click_window}
        self._lives |= {head.name: head.closes[0] for head in plan.goals.heads}
        self._open = {name: OpenIndex(np.dtype(np.float32)) for name in self._lives}

    def add(self, head: str, rows: Examples, positions: Array, chances: Array) -> None:
        self._add(head, rows.key[positions], rows.due[positions], chances)

    def recall(self, head: str, rows: Examples, labels: Array) -> Array:
        """NaN for one that was never scored, as after an operator has accepted a loss."""
        index, opened = self._open[head], rows.opened[labels]
        found = index.find(rows.key[labels], opened, opened)
        return np.where(found < 0, np.float32(np.nan), index.notes.take(found))

    def expire(self, clock: int) -> None:
        for name, index in self._open.items():
            index.expire(clock - self._lives[name])

    def state(self) -> dict[str, Any]:
        return {n: [own.keys, own.opened, own.notes[: len(own)]] for n, own in self._open.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name in self._open.keys() & state.keys():
            self._add(name, *state[name])

    def _add(self, head: str, keys: Array, opened: Array, chances: Array) -> None:
        index = self._open[head]
        index.add(keys, opened)
        index.notes[len(index) - len(keys) : len(index)] = chances
