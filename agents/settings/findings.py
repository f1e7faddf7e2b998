"""The [findings] table."""

from pydantic import Field

from bidloop_contract.config.section import Section

_USUAL = {
    "creative": ("creative", "creative_id", "crid"),
    "publisher": ("publisher", "publisher_id", "site", "site_id", "domain", "property", "channel"),
}


class FindingsSettings(Section):
    """With this table or any `[[campaigns]]`, a backtest's report has findings."""

    creative: str | None = None
    """The feature that names the creative. By default creative, creative_id or crid."""
    publisher: str | None = None
    """The feature that names the publisher. By default the first of publisher, publisher_id, site,
    site_id, domain, property and channel."""
    days: int = Field(default=14, ge=2, le=90)
    """How far back creatives and publishers are judged. Goals are judged on half of that."""

    def fields(self, categorical: tuple[str, ...]) -> dict[str, str | None]:
        """The feature that plays each part, if any does."""
        found = {}
        for part, usual in _USUAL.items():
            if (named := getattr(self, part)) is not None and named not in categorical:
                raise ValueError(
                    f'[findings] {part} names "{named}", which is not among the categorical '
                    f"features that are not personal: {', '.join(categorical) or 'there are none'}"
                )
            found[part] = named or next((name for name in usual if name in categorical), None)
        return found
