"""What an `event` name means to the join: a conversion, a refund, or only browsing."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum

import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import Goal, GoalHead, Goals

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
FOLDERS_BY_EVENT = (
    "Where each event has a file of its own, put those in folders such as event=install/."
)
VIEW_THROUGH = (
    "view-through: they have their impression, and it had no click. To count them, give their "
    "goal a view_window under [goals]."
)


class Role(IntEnum):
    """What an event is to one goal."""

    NONE = 0
    """Nothing, or no longer anything: it has been joined."""
    OTHER_GOAL = 1
    """It reaches another goal, and its value may be this one's revenue."""
    ASIDE = 2
    """No goal names it. It may be a refund, or revenue."""
    GOAL = 3


def converts(events: pl.Series, wanted: Sequence[str]) -> Array:
    """Which events are among a goal's. If it names none, all are but browsing and refunds.

    >>> converts(pl.Series(["Purchase", "PageView", "", "order refunded"]), []).tolist()
    [True, False, True, False]
    >>> converts(pl.Series(["Page View", "purchase"]), ["page_view"]).tolist()
    [True, False]
    """
    if not wanted:
        return ~(is_browsing(events) | is_refund(events))
    return _plain(events).is_in(_plain(pl.Series(wanted)).to_list()).to_numpy(writable=True)


def is_browsing(events: pl.Series) -> Array:
    return _plain(events).str.contains(_BROWSING).to_numpy()


def is_refund(events: pl.Series) -> Array:
    """Some vendors name a refund as such, and give its amount without a sign."""
    return _plain(events).str.contains(_REFUND).to_numpy()


def count_names(names: Counter[str], events: pl.Series, goals: Goals) -> None:
    """Add events to a tally by name. It is bounded, but has room for those that convert."""
    found = events.fill_null("").rename("event").value_counts().sort("event")
    named = [event for head in goals.heads for event in head.events]
    for (name, count), wanted in zip(found.rows(), converts(found["event"], named), strict=True):
        if name in names or len(names) < _MOST_NAMES + wanted * (_MOST_NAMES + len(named)):
            names[name] += count


def unmet_goal(names: Mapping[str, int], head: GoalHead) -> str | None:
    """Why none of these events reaches the head's goal, if that is so."""
    if not names or converts(pl.Series(list(names)), head.events).any():
        return None
    seen = ", ".join(f'"{name}"' for name, _ in Counter(names).most_common(10) if name)
    if not head.events:
        return (
            f"The conversions are all browsing or refunds ({seen}), which do not convert. Send "
            "the orders too, or name one of these as goal under [join]."
        )
    key, wanted = "events" if head.goal else "goal", " or ".join(f'"{e}"' for e in head.events)
    remedy = (
        f"They have: {seen}. Set {key} to one of these."
        if seen
        else "They have none: name its column as event under [conversions], or remove the goal. "
        + FOLDERS_BY_EVENT
    )
    setting = f"[goals.{head.goal}] needs" if head.goal else "[join] goal is"
    return f"{setting} {wanted}, which no conversion has as its event. {remedy}"


def unmet_goals(names: Mapping[str, int], goals: Goals) -> tuple[list[str], bool]:
    """A sentence for each goal that no event reaches, and whether that leaves nothing to learn."""
    found = {goal: unmet_goal(names, head) for goal, head in goals.steps.items()}
    fatal = all(found[goal] for goal, head in goals.steps.items() if not head.after)
    return list(filter(None, found.values())), fatal


def absent_events(names: Mapping[str, int], tables: Mapping[str, Goal]) -> Iterator[str]:
    """A goal can be reached by one of its events while another is misspelt."""
    seen = pl.Series(list(names), dtype=pl.String)
    for name, goal in tables.items():
        absent = [event for event in goal.events if not converts(seen, [event]).any()]
        if 0 < len(absent) < len(goal.events):
            yield f'[goals.{name}] lists "{absent[0]}", which no conversion has as its event.'


def _plain(events: pl.Series) -> pl.Series:
    return events.str.strip_chars().str.to_lowercase().str.replace_all(r"[\s-]+", "_")
