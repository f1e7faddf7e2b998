"""What a version notes of content. Scoring needs none of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from bidloop_contract.arrays import Array, Int32s
from online_models.content.regression import Regression


@dataclass(frozen=True)
class Content:
    field: str
    models: Mapping[str, str]
    blocks: Sequence[str]
    """The settings that name the encoders, and the names of their blocks."""
    slots: Int32s
    """[n]: those of the catalogue's creatives."""
    means: Mapping[str, Array]
    """[n, 1 + k], by head: the weight and the factors that its content gives each."""
    regressions: Mapping[str, Regression]
    """By head. They give the same for a draft."""

    def to_tree(self) -> dict[str, Any]:
        return vars(self) | {"regressions": {n: vars(own) for n, own in self.regressions.items()}}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        tree["regressions"] = {name: Regression(**own) for name, own in tree["regressions"].items()}
        return cls(**tree)
