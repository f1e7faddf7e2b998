"""A start for a service that has no logs yet. Without a bid there would never be any."""

import math
from collections.abc import Sequence

import numpy as np

from bidloop.bidder.scoring.model import NoVersionError
from bidloop.bidder.scoring.rows import Row
from bidloop.bidder.scoring.scorer import Scores
from bidloop.bidder.selection.retrieval import Scoring


class FirstGuess:
    """Scores with a model, and fills in each output that it cannot predict yet.

    Parameters
    ----------
    model
        A `Model`, which may have no version yet.
    p_click, p_conversion, value
        What to predict for every row meanwhile.

    Examples
    --------
    >>> from bidloop.bidder import Model
    >>> scores = FirstGuess(Model(), p_click=0.5, p_conversion=0.25, value=40).score([{}])
    >>> scores.version, scores.expected_value.tolist()
    (0, [5.0])
    """

    def __init__(self, model: Scoring, p_click: float, p_conversion: float, value: float) -> None:
        if not (0 < p_click <= 1 and 0 < p_conversion <= 1 and 0 < value < math.inf):
            raise ValueError("the rates lie from above 0 to 1, and the value above 0")
        self._model = model
        self._guess = {"p_click": p_click, "p_conversion": p_conversion, "value": value}

    def score(self, rows: Sequence[Row], *, shared: Row | None = None) -> Scores:
        try:
            scores = self._model.score(rows, shared=shared)
        except NoVersionError:
            scores = Scores(0, {})
        if self._guess.keys() <= scores.outputs.keys():
            return scores
        outputs = {
            name: scores.outputs.get(name, np.full(len(rows), guess, np.float32))
            for name, guess in self._guess.items()
        }
        return Scores(scores.version, outputs | {"expected_value": np.prod([*outputs.values()], 0)})
