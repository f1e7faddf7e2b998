"""Vendors' layouts, as the settings that a config would otherwise spell out."""

from dataclasses import dataclass
from typing import Any

from bidloop_contract.events.json_values import Reshape
from bidloop_contract.events.kinds import Kind
from bidloop_contract.openrtb import requests as openrtb


@dataclass(frozen=True)
class Preset:
    kind: Kind
    settings: dict[str, Any]
    optional: tuple[str, ...] = ()
    """Columns that are read only where an export has them."""
    reshape: Reshape | None = None
    activity: str | None = None
    """The column that says what a conversion without a name is. Without one, it is an install."""


_OPENRTB_FEATURES = (*openrtb.CATEGORICAL, *openrtb.NUMERIC, *openrtb.MULTI_VALUED)

PRESETS = {
    "openrtb": Preset(
        Kind.IMPRESSION,
        {
            "features": openrtb.CATEGORICAL,
            "numeric": openrtb.NUMERIC,
            "multi_valued": openrtb.MULTI_VALUED,
            "price_scale": 0.001,  # CPM
            "skip": {"price": "AUDIT"},  # the exchange is checking the ad, not showing it
        },
        optional=(*_OPENRTB_FEATURES, "price"),
        reshape=openrtb.as_impression,
    ),
    # An export calls these "Event Time" and so on, which is the same name to the readers.
    "appsflyer": Preset(
        Kind.CONVERSION,
        {
            "id": "clickid",
            "time": "event_time",
            "event": "event_name",
            "value": "event_revenue_usd",
            "currency": "",
            "campaign": "",
            "skip": {"is_primary_attribution": ["false", "0"], "blocked_reason": "*"},
            "missing": ["null"],
        },
        optional=("event_name", "event_revenue_usd", "is_primary_attribution", "blocked_reason"),
    ),
    # An export calls these "{created_at}" and so on. `revenue` is in cents, `revenue_float` not.
    "adjust": Preset(
        Kind.CONVERSION,
        {
            "id": "click_id",
            "time": "created_at",
            "event": "event_name",
            "value": "revenue_float",
            "campaign": "",
            "only": {"activity_kind": ["install", "reattribution", "event"]},
            "skip": {"environment": "sandbox"},
        },
        optional=("event_name", "environment"),
        activity="activity_kind",
    ),
}


def with_preset(table: dict[str, Any], kind: Kind) -> dict[str, Any]:
    """The table, with its preset's settings wherever it has none. Filters add up."""
    name = table.get("preset")
    if not isinstance(name, str):
        return table
    if name not in PRESETS or PRESETS[name].kind is not kind:
        known = ", ".join(f'"{name}" for [{preset.kind}s]' for name, preset in PRESETS.items())
        raise ValueError(f'there is no preset "{name}" for this table. There are: {known}')
    settings = PRESETS[name].settings
    filters = {
        key: settings[key] | table[key]
        for key in ("only", "skip")
        if key in settings and isinstance(table.get(key), dict)
    }
    return settings | table | filters


def preset_of(name: str | None) -> Preset:
    """The preset, or one that changes nothing."""
    return PRESETS[name] if name else Preset(Kind.IMPRESSION, {})
