"""AdamW, with a moving average of the weights that is served in their place."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bidloop_contract.arrays import Array
from online_models.distillation.network import Parameters

_MOMENTUM = 0.9
_SQUARE_MEMORY = 0.999
_AVERAGE_MEMORY = 0.99
_EPSILON = 1e-8
_TINY = np.float32(1e-20)


@dataclass
class AdamW:
    weights: Parameters
    average: Parameters
    momentum: Parameters
    squares: Parameters
    steps: int = 0

    @classmethod
    def starting_at(cls, weights: Parameters) -> Self:
        average = {name: array.copy() for name, array in weights.items()}
        momentum, squares = ({n: np.zeros_like(a) for n, a in weights.items()} for _ in range(2))
        return cls(weights, average, momentum, squares)

    def tables(self) -> dict[str, Parameters]:
        return {name: table for name, table in vars(self).items() if name != "steps"}

    def step(self, gradients: Parameters, rate: float, decay: float) -> None:
        """w −= rate × (m / √v + decay × w), with Adam's corrected moments. Biases do not decay."""
        self.steps += 1
        size = rate * (1 - _SQUARE_MEMORY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        share = max(1 - _AVERAGE_MEMORY, 4 / (self.steps + 3))
        for name, gradient in gradients.items():
            weights, momentum, squares = self.weights[name], self.momentum[name], self.squares[name]
            momentum += (1 - _MOMENTUM) * (gradient - momentum)
            squares += (1 - _SQUARE_MEMORY) * (gradient * gradient - squares)
            if weights.ndim > 1:
                weights *= 1 - rate * decay
            weights -= size * momentum / (np.sqrt(squares) + _EPSILON)
            self.average[name] += share * (weights - self.average[name])
        if self.steps % 128 == 0:
            self._flush()

    def keep_rows(self, name: str, kept: Array, new: Array) -> None:
        """Keep some rows of one parameter, with their history, and add new ones after them."""
        for table in (self.weights, self.average):
            table[name] = np.concatenate([table[name][kept], new])
        for table in (self.momentum, self.squares):
            table[name] = np.concatenate([table[name][kept], np.zeros_like(new)])

    def _flush(self) -> None:
        """What gets no gradient decays into subnormal numbers, which are many times slower."""
        for table in self.tables().values():
            for array in table.values():
                array[np.abs(array) < _TINY] = 0
