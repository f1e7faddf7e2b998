"""Vendors' layouts, as the settings that a config would otherwise spell out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bidloop_contract.events.json_values import Reshape
from bidloop_contract.events.kinds import Kind
from bidloop_contract.openrtb import requests as openrtb


@dataclass(frozen=True)
class Preset:
    settings: dict[str, Any]
    optional: tuple[str, ...] = ()
    """Columns that are read only where an export has them."""
    reshape: Reshape | None = None
    unnamed_is_install: bool = False
    activity: str | None = None
    """The column that says what a conversion without a name is, if it need not be an install."""
    otherwise: Mapping[str, str] = field(default_factory=dict)
    """For a column, another that is read where it is empty."""
    filtered_by_goal: str | None = None
    """A column of `only`, which also lets the config's goals through."""
    event_prefix: str = ""
    """A goal that lists no events is also reached by its name with this in front."""


_OPENRTB_FEATURES = (*openrtb.CATEGORICAL, *openrtb.NUMERIC, *openrtb.MULTI_VALUED)
_GA4 = {
    "id": ["user_pseudo_id", "event_params.ga_session_id"],
    "time": "event_timestamp",
    "user": "user_pseudo_id",
    "consent": "privacy_info.ads_storage",
    "missing": ["(not set)"],
}
_GA4_OPTIONAL = ("user_pseudo_id", "privacy_info.ads_storage", "traffic_source.name")
_GA4_OTHERWISE = {
    "ecommerce.transaction_id": "event_params.transaction_id",
    "ecommerce.purchase_revenue_in_usd": "event_value_in_usd",
}
_GA4_FEATURES = (
    *("traffic_source.source", "traffic_source.medium", "event_params.page_title"),
    *("device.category", "device.operating_system", "device.web_info.browser", "device.language"),
    *("geo.country", "geo.region"),
)

PRESETS = {
    ("openrtb", Kind.IMPRESSION): Preset(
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
    ("appsflyer", Kind.CONVERSION): Preset(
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
        unnamed_is_install=True,
        event_prefix="af_",
    ),
    # An export calls these "{created_at}" and so on. `revenue` is in cents, `revenue_float` not.
    ("adjust", Kind.CONVERSION): Preset(
        {
            "id": "click_id",
            "time": "created_at",
            "event": "event_name",
            "value": "revenue_float",
            "campaign": "",
            "only": {"activity_kind": ("install", "reattribution", "event")},
            "skip": {"environment": "sandbox"},
        },
        optional=("event_name", "environment"),
        unnamed_is_install=True,
        activity="activity_kind",
        filtered_by_goal="activity_kind",  # ad revenue and subscriptions are activities
    ),
    # A session stands for the click that began it.
    ("ga4", Kind.CLICK): Preset(
        _GA4
        | {
            "only": {"event_name": ("session_start",)},
            "campaign": "traffic_source.name",
            "features": _GA4_FEATURES,
            "numeric": ["event_params.ga_session_number"],
        },
        optional=(*_GA4_OPTIONAL, *_GA4_FEATURES, "event_params.ga_session_number"),
    ),
    ("ga4", Kind.CONVERSION): Preset(
        _GA4
        | {
            "only": {"event_name": ("purchase", "refund")},
            "event": "event_name",
            "event_id": "ecommerce.transaction_id",
            "value": "ecommerce.purchase_revenue_in_usd",
            "currency": "",
            "campaign": "",
        },
        optional=(*_GA4_OPTIONAL, *_GA4_OTHERWISE),
        otherwise=_GA4_OTHERWISE,
        filtered_by_goal="event_name",
    ),
}


def with_preset(table: dict[str, Any], kind: Kind) -> dict[str, Any]:
    """The table, with its preset's settings wherever it has none. Filters add up."""
    name = table.get("preset")
    if not isinstance(name, str):
        return table
    if (name, kind) not in PRESETS:
        known = ", ".join(f'"{name}" for [{kind}s]' for name, kind in PRESETS)
        raise ValueError(f'there is no preset "{name}" for this table. There are: {known}')
    settings = PRESETS[name, kind].settings
    filters = {
        key: settings[key] | table[key]
        for key in ("only", "skip")
        if key in settings and isinstance(table.get(key), dict)
    }
    return settings | table | filters


def preset_of(name: str | None, kind: Kind) -> Preset:
    """The preset, or one that changes nothing."""
    return PRESETS[name, kind] if name else Preset({})
