"""How well uplift ranks users that it has not seen."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from bidloop.experiments.findings import Json
from bidloop.experiments.sequential import Estimate
from bidloop_contract.arrays import Array
from bidloop_contract.models.uplift import Uplift
from online_models.uplift import UpliftLearner

FEWEST_USERS = 100
"""In each arm."""
_BLOCKS = 10
_POINTS = 20
_FIELDS_SHOWN = 8


def top_shares(scores: Array) -> tuple[Array, Array]:
    """For each user, the share of users who score higher, and who score at least as high."""
    ordered = np.sort(-scores)
    above, reached = (ordered.searchsorted(-scores, side) for side in ("left", "right"))
    return above / len(scores), reached / len(scores)


def qini(above: Array, reached: Array, treated: Array, outcome: Array) -> tuple[Estimate, Array]:
    """The curve is the gain per user of the whole, from treating only the best share of users.

    The estimate is its mean height over the straight line of random targeting.
    """
    share = treated.mean()
    weights = np.where(treated, 1 / share, -1 / (1 - share))
    gains = (outcome - outcome.mean()) * weights
    parts = gains * (0.5 - (above + reached) / 2)
    users = 4 * len(gains) * share * (1 - share)
    area = Estimate(float(parts.mean()), float(parts.std() / np.sqrt(len(parts))), users)
    chosen = (  # users who tie are treated in equal part
        np.clip((point - above) / (reached - above), 0, 1)
        for point in np.linspace(0, 1, _POINTS + 1)
    )
    return area, np.array([(gains * part).mean() for part in chosen])


def uplift_of(
    users: pl.DataFrame,
    categorical: Sequence[str],
    numeric: Sequence[str],
    treated: Array,
    outcome: Array,
    alpha: float,
) -> Json | None:
    """Each tenth of the users is ranked by what the tenths before it taught. None if too few."""
    if min(treated.sum(), (~treated).sum()) < FEWEST_USERS:
        return None
    learner, ranks = UpliftLearner(categorical, numeric), np.zeros((2, len(users)))
    order = np.random.default_rng(0).permutation(len(users))
    order = order[np.argsort(treated[order], kind="stable")]  # so each block has both arms
    blocks = [order[start::_BLOCKS] for start in range(_BLOCKS)]
    for block in blocks:
        columns = {name: users[name].gather(block).to_list() for name in (*categorical, *numeric)}
        if block is not blocks[0]:
            ranks[:, block] = top_shares(learner.model().effects(columns))
        learner.learn_many(columns, treated[block], outcome[block])
    held_out = np.concatenate(blocks[1:])
    above, reached = ranks[:, held_out]
    area, curve = qini(above, reached, treated[held_out], outcome[held_out])
    return {
        "qini": area.figure(alpha),
        "verdict": area.verdict(alpha),
        "curve": curve.tolist(),
        "drivers": _drivers(learner.model()),
    }


def _drivers(model: Uplift) -> dict[str, float]:
    """How far each field spreads the effect. Values are left out, since they may be personal."""
    spreads = {
        name: float(np.ptp([effect for effect, _ in levels.values()]))
        for name, levels in model.weights.items()
    }
    largest = sorted(spreads, key=lambda name: -spreads[name])[:_FIELDS_SHOWN]
    return {name: spreads[name] for name in largest}
