"""A start for a service that has no logs yet. Without a bid there would never be any."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bidloop.bidder.scoring.model import NoVersionError
from bidloop.bidder.scoring.rows import Row
from bidloop.bidder.scoring.scorer import Scores
from bidloop.bidder.selection.retrieval import Scoring
from bidloop_contract.models.outputs import (
    EXPECTED_VALUE,
    P_CLICK,
    P_CONVERSION,
    VALUE,
    expected_value,
    of_goal,
)


class FirstGuess:
    """Scores with a model, and fills in each output that it cannot predict yet.

    Parameters
    ----------
    model
        A `Model`, which may have no version yet.
    p_click, p_conversion, value
        What to predict for every row meanwhile.
    goals
        For campaigns that name a goal: its `p_conversion` and `value`, by the goal's name.

    Examples
    --------
    >>> from bidloop.bidder import Model
    >>> scores = FirstGuess(Model(), p_click=0.5, p_conversion=0.25, value=40).score([{}])
    >>> scores.version, scores.expected_value.tolist()
    (0, [5.0])
    """

    def __init__(
        self,
        model: Scoring,
        p_click: float,
        p_conversion: float,
        value: float,
        goals: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        self._model, self._guess = model, {P_CLICK: p_click}
        for goal, (rate, worth) in {"": (p_conversion, value), **(goals or {})}.items():
            if not (0 < p_click <= 1 and 0 < rate <= 1 and 0 < worth < math.inf):
                raise ValueError("the rates lie from above 0 to 1, and the value above 0")
            self._guess |= {of_goal(P_CONVERSION, goal): rate, of_goal(VALUE, goal): worth}

    def score(self, rows: Sequence[Row], *, shared: Row | None = None) -> Scores:
        try:
            scores = self._model.score(rows, shared=shared)
        except NoVersionError:
            scores = Scores(0, {})
        if self._guess.keys() <= scores.outputs.keys():
            return scores
        guesses = {name: np.full(len(rows), own, np.float32) for name, own in self._guess.items()}
        outputs = guesses | scores.outputs
        outputs[EXPECTED_VALUE] = expected_value(outputs)
        return Scores(scores.version, outputs, scores.manifest)
