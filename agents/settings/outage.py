"""The [outage] table."""

from pydantic import Field

from bidloop_contract.config.section import Section
from bidloop_contract.durations import Duration


class OutageSettings(Section):
    """When clicks or conversions that stray from what was predicted are taken for an accident."""

    detect: bool = True
    """Look for accidents at all."""
    missing: float = Field(default=15, ge=6, le=1e6)
    """An alarm takes as much evidence as so many expected events of which none came."""
    field: str | None = None
    """The exact field that stands for the advertiser. By default the campaign's parent in the
    hierarchy, else "advertiser" if that is a feature, else campaign."""
    publisher: str | None = None
    """The feature that stands for the publisher. By default the first that is called publisher,
    site, app, domain or the like."""
    longest: Duration = Field(default="3d", gt=0)  # type: ignore[assignment]
    """Any change that lasts for so long is believed, and learning resumes."""
