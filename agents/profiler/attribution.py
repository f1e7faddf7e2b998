"""Gives a conversion that has a user and no id the auction of that user's last click or view."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import polars as pl

from agents.joiner.activity import tags_of
from agents.joiner.goals import converts
from agents.profiler.identity.links import Links
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import GoalHead, Goals
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.profiles.acts import Act
from state.profiles import TOUCH, ProfileStore
from streams.activity import Activity, Credit
from streams.hashing import mix

_MOST_TOUCHES = 1000
"""Of one user and campaign. Only a robot has more within a window."""


class Attributor:
    """What it says of a claim depends only on the activity that was due by the claim's arrival."""

    def __init__(
        self, join: JoinSettings, goals: Goals, store: ProfileStore, links: Links | None = None
    ) -> None:
        self._join, self._goals, self._store, self._links = join, goals, store, links
        self._has_steps = any(head.after for head in goals.heads)
        every = self._windows(goals.steps.values())
        self._acts = list(every)
        self._kept = max(every.values()) + join.grace

    def add(self, activity: Activity, settled: int) -> None:
        """No claim that arrived before `settled` is still to come."""
        met = activity[np.isin(activity.act, self._acts) & (activity.campaign > 0)]
        met = met[(met.act != Act.CONVERSION) | (met.key != 0)]
        met = met[np.lexsort((met.campaign, met.user))]
        touches = np.empty(len(met), TOUCH)
        for name in TOUCH.names or ():
            touches[name] = getattr(met, name)
        changes = (np.diff(met.user) != 0) | (np.diff(met.campaign) != 0)
        bounds = [0, *(np.flatnonzero(changes) + 1).tolist(), len(met)] if len(met) else []
        for start, end in pairwise(bounds):
            pair = int(met.user[start]), int(met.campaign[start])
            earlier = self._store.touches(*pair)
            earlier = earlier[earlier["due"] >= settled - self._kept][-_MOST_TOUCHES:]
            both = np.frombuffer(earlier.tobytes() + touches[start:end].tobytes(), TOUCH)
            self._store.put_touches(*pair, both)

    def attribute(self, claims: pl.DataFrame) -> pl.DataFrame:
        """The conversions, which have a `pseudonym`, with an `id`, `key` and `credit`."""
        users, campaigns = claims["pseudonym"].to_numpy(), tags_of(claims, "campaign")
        keys = mix(users)  # without an auction, repeats are told by the user
        credits = np.where(campaigns > 0, Credit.NOTHING, Credit.ORGANIC).astype(np.int8)
        events = claims.get_column("event", default=pl.repeat("", len(claims), eager=True))
        windows = {event: self._windows_of(event or "") for event in events.unique()}
        rows = zip(
            users.tolist(), campaigns.tolist(), claims["time"], claims["received"], strict=True
        )
        for row, (user, campaign, time, received) in enumerate(rows):
            touches, own = self._store.touches(user, campaign), windows[events[row]]
            others = self._links.others([user], [received]) if self._links else ()
            met = np.concatenate([touches, *(self._store.touches(o, campaign) for _, o in others)])
            if found := self._last(met, own, time, received):
                keys[row], act = found
                credits[row] = Credit.VIEW if act == Act.VIEW else Credit.CLICK
                if self._has_steps and Act.CONVERSION not in own:
                    reached = np.zeros(1, TOUCH)
                    reached["due"], reached["time"] = received, time
                    reached["key"], reached["act"] = keys[row], Act.CONVERSION
                    self._store.put_touches(user, campaign, np.concatenate([touches, reached]))
        attributed = claims.with_columns(key=pl.Series(keys), credit=pl.Series(credits))
        return attributed.with_columns(id=pl.lit("attributed"))

    def expire(self, settled: int, count: int) -> None:
        self._store.sweep_touches(settled - self._kept, count)

    def _windows_of(self, event: str) -> dict[Act, int]:
        steps = self._goals.steps.values()
        named = [head for head in steps if converts(pl.Series([event]), head.events)[0]]
        return self._windows(named or steps)

    def _windows(self, heads: Iterable[GoalHead]) -> dict[Act, int]:
        """What an event of these goals can go back to, in order of precedence, and how far.

        A later step goes where the step before it went, whatever the user has clicked since.
        """
        spans: dict[Act, list[int]] = {Act.CONVERSION: [], Act.CLICK: [], Act.VIEW: []}
        spans[Act.VIEW] += [self._join.view_window] if self._join.attribution == "view" else []
        for head in heads:
            first, *later = self._goals.chain(head.goal)
            since = sum(step.window for step in later)
            spans[Act.CONVERSION] += [since] if later else []
            spans[Act.CLICK].append(first.window + since)
            if views := self._goals.views.get(first.goal):
                spans[Act.VIEW].append(views.window + since)
        return {act: max(own) for act, own in spans.items() if own}

    def _last(
        self, touches: Array, windows: dict[Act, int], time: int, received: int
    ) -> tuple[int, Act] | None:
        for act, window in windows.items() if len(touches) else ():
            age, waited = time - touches["time"], received - touches["due"]
            inside = (age >= 0) & (age <= window) & (waited >= 0)
            inside &= waited <= window + self._join.grace
            if len(fitting := touches[inside & (touches["act"] == act)]):
                return int(np.sort(fitting, order=["time", "key"])["key"][-1]), act
        return None
