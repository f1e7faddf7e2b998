"""The kinds of event, and the kinds of feature that they carry."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    """The kinds of event, in the order in which those of one instant are handled."""

    IMPRESSION = "impression"
    CLICK = "click"
    CONVERSION = "conversion"


@dataclass(frozen=True)
class FeatureNames:
    """The features that events carry, apart from `campaign`, which is a field of the event."""

    categorical: tuple[str, ...] = ()
    """String columns. Null and "" are both missing."""
    numeric: tuple[str, ...] = ()
    """Float32 columns. Null and NaN are both missing."""
    multi_valued: tuple[str, ...] = ()
    """List(String) columns, such as tags."""


def feature_column(name: str) -> str:
    """The frame column of a feature. The prefix keeps it apart from the event's own fields."""
    return f"features.{name}"
