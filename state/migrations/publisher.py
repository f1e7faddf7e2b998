"""A publisher's state of format 1, whose net always had the config's fields."""

from collections.abc import Mapping, Sequence
from typing import Any


def upgrade_publisher(facts: dict[str, Any], fields: Sequence[Mapping[str, Any]]) -> None:
    """In place."""
    if facts["format"] == 1:
        facts["distiller"]["fields"] = fields
