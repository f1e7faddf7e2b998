"""The vectors of creatives, by their ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bidloop_contract.arrays import Array

MAX_CREATIVES = 50_000


@dataclass(frozen=True, eq=False)
class CreativeVectors:
    ids: Sequence[str] = ()
    listed: int = 0
    """The first so many are in the catalogue. The others have left it, the latest first."""
    blocks: Mapping[str, Array] = field(default_factory=dict)
    """[n, d] from each encoder, by its fingerprint. NaN for a creative without such content."""
    models: Mapping[str, str] = field(default_factory=dict)
    """The settings that name those encoders."""

    def after(self, earlier: Self) -> Self:
        """With the creatives that have left the catalogue, since they still teach."""
        listed = set(self.ids)
        left = [at for at, name in enumerate(earlier.ids) if name not in listed]
        left = left[: MAX_CREATIVES - len(listed)]
        blocks = {}
        for name, own in self.blocks.items():
            unknown = np.full((len(left), own.shape[1]), np.nan, own.dtype)
            theirs = earlier.blocks[name][left] if name in earlier.blocks else unknown
            blocks[name] = np.concatenate([own, theirs])
        ids = [*self.ids, *(earlier.ids[at] for at in left)]
        return type(self)(ids, self.listed, blocks, self.models)

    def equals(self, other: Self) -> bool:
        return (
            (list(self.ids), self.listed, self.models)
            == (list(other.ids), other.listed, other.models)
            and self.blocks.keys() == other.blocks.keys()
            and all(np.array_equal(own, other.blocks[n], True) for n, own in self.blocks.items())
        )
