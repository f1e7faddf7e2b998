"""What users did, as the joiners tell it to the profilers: without repeats, and by pseudonym."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from bidloop_contract.arrays import Array, Float32s, Int8s, Int64s, UInt32s, UInt64s
from bidloop_contract.profiles.acts import Act
from streams.columns import Columns

ACTIVITY_KEY, CLAIMS_KEY, CLOCK_KEY = b"activity", b"claims", b"clock"
"""The keys of the activity topic. A claim is a conversion that has a user and no id."""


class Credit(IntEnum):
    """What a conversion goes back to."""

    CLICK = 0
    VIEW = 1
    ORGANIC = 2
    """It names no campaign."""
    NOTHING = 3
    """It names a campaign whose ads the user has not met."""


@dataclass(frozen=True)
class Activity(Columns):
    due: Int64s
    """When the joiner accepted it."""
    time: Int64s
    act: Int8s
    user: UInt64s
    campaign: UInt32s
    vertical: UInt32s
    amount: Float32s
    """Seconds of dwell, or an order's value. 0 if unknown."""
    key: UInt64s
    """The hash of the auction's id."""

    @classmethod
    def of(cls, user: Array, act: Act | Array, due: Array | int, **known: Array | int) -> Self:
        """What is left out is 0."""
        given = {"user": user, "act": act, "due": due, "time": due} | known
        columns = {name: np.zeros(len(user), dtype) for name, dtype in _TYPES.items()}
        for name, values in given.items():
            columns[name][:] = values
        return cls(**columns)

    @classmethod
    def none(cls) -> Self:
        return cls.of(np.empty(0, np.uint64), Act.VIEW, 0)

    def split(self, forgotten: Array) -> tuple[Self, Self]:
        """What is for profiles, and the sightings. Neither has forgotten users or logins."""
        is_sighting = self.act >= Act.LOGIN
        kept = ~np.isin(self.user, forgotten)
        kept[is_sighting] &= ~np.isin(self.key[is_sighting], forgotten)
        return self[kept & ~is_sighting], self[kept & is_sighting]

    def sorted(self) -> Self:
        """In an order that depends neither on the partitioning nor on the pseudonyms' key."""
        return self[np.lexsort((self.key, self.act, self.due))]


_TYPES = {
    "due": np.int64,
    "time": np.int64,
    "act": np.int8,
    "user": np.uint64,
    "campaign": np.uint32,
    "vertical": np.uint32,
    "amount": np.float32,
    "key": np.uint64,
}
