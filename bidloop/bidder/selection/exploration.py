"""How a campaign that wins too little to be learned gets its chance.

On one request in four, one such campaign is valued as highly as its evidence would still allow.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bidloop.bidder.scoring.rows import Array
from bidloop.bidder.selection.creatives import Evidence, uniform
from bidloop_contract.config.campaigns import Campaign

_SHARE = 0.25
_BOLDEST = 8.0  # the greatest factor, for a campaign of which nothing is known
_KNOWN = 300  # conversions. It takes many, since the model has to learn where they come from


class Hope(NamedTuple):
    position: int
    """Of the campaign."""
    factor: float


def is_learning_turn(auction: str) -> bool:
    return uniform(auction, b"learning") < _SHARE


def draw_hope(
    auction: str, learners: Array, campaigns: Sequence[Campaign], evidence: Evidence, explore: float
) -> Hope | None:
    if not len(positions := np.flatnonzero(learners)):
        return None
    turn, boldness = divmod(uniform(auction, b"hope") * len(positions), 1)
    at = int(positions[int(turn)])
    doubt = 1 - evidence.total(campaigns[at].name) / explore / _KNOWN
    return Hope(at, _BOLDEST ** (boldness * doubt)) if doubt > 0 else None
