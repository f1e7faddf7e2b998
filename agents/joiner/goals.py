"""What an `event` name means to the join: a conversion, a refund, or only browsing."""

from collections import Counter
from collections.abc import Mapping

import polars as pl

from bidloop_contract.arrays import Array

_BROWSING = (
    r"^(?:af|fb|fb_mobile)?_?(?:(?:page|screen|content|list|product|item|cart)_?view(?:ed)?"
    r"|view(?:ed)?(?:_?(?:page|content|item|item_list|product|cart|category|promotion))?"
    r"|view_search_results|select_(?:item|content|promotion)|search|scroll|click|impression"
    r"|session(?:_?start)?|first_visit|visit|user_engagement|app_opened"
    r"|add(?:ed)?_?to_?(?:cart|basket|wishlist)|remove_?from_?cart|product_added"
    r"|(?:begin|initiated?|start)_?checkout|checkout_started|add_?(?:payment|shipping)_?info)$"
)
_REFUND = r"(?:^|_)(?:refund(?:ed)?|chargeback)$"
_MOST_NAMES = 50


def converts(events: pl.Series, goal: str | None) -> Array:
    """Which events are the goal. Without one, all are but browsing and refunds.

    >>> converts(pl.Series(["Purchase", "PageView", "", "order refunded"]), None).tolist()
    [True, False, True, False]
    >>> converts(pl.Series(["Page View", "purchase"]), "page_view").tolist()
    [True, False]
    """
    if goal is None:
        return ~(is_browsing(events) | is_refund(events))
    return _plain(events).is_in(_plain(pl.Series([goal])).to_list()).to_numpy(writable=True)


def is_browsing(events: pl.Series) -> Array:
    return _plain(events).str.contains(_BROWSING).to_numpy()


def is_refund(events: pl.Series) -> Array:
    """Some vendors name a refund as such, and give its amount without a sign."""
    return _plain(events).str.contains(_REFUND).to_numpy()


def count_names(names: Counter[str], events: pl.Series, goal: str | None) -> None:
    """Add events to a tally by name. It is bounded, but has room for one that converts."""
    found = events.fill_null("").rename("event").value_counts().sort("event")
    for (name, count), wanted in zip(found.rows(), converts(found["event"], goal), strict=True):
        if name in names or len(names) < _MOST_NAMES * (1 + wanted):
            names[name] += count


def unmet_goal(names: Mapping[str, int], goal: str | None) -> str | None:
    """Why none of these events is a conversion, if that is so.

    >>> unmet_goal({"af_purchase": 3}, "purchase")  # doctest: +ELLIPSIS
    '[join] goal is "purchase", which no conversion has as its event. They have: "af_purchase"...'
    """
    if not names or converts(pl.Series(list(names)), goal).any():
        return None
    seen = ", ".join(f'"{name}"' for name, _ in Counter(names).most_common(10) if name)
    if goal is None:
        return (
            f"The conversions are all browsing or refunds ({seen}), which do not convert. Send "
            "the orders too, or name one of these as goal under [join]."
        )
    remedy = (
        f"They have: {seen}. Set goal to one of these."
        if seen
        else "They have none: name its column as event under [conversions], or remove goal."
    )
    return f'[join] goal is "{goal}", which no conversion has as its event. {remedy}'


def _plain(events: pl.Series) -> pl.Series:
    return events.str.strip_chars().str.to_lowercase().str.replace_all(r"[\s-]+", "_")
