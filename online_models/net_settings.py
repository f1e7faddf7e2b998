"""The [net] table."""

from pydantic import Field

from online_models.settings import Settings


class NetSettings(Settings):
    """The distilled net."""

    sample: int = Field(default=65_536, ge=256, le=4_000_000)
    """How many of the latest examples of each kind a cut carries."""
