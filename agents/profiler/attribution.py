"""Gives a conversion that has a user and no id the auction of that user's last click or view."""

from itertools import pairwise

import numpy as np
import polars as pl

from agents.joiner.activity import tags_of
from bidloop_contract.arrays import Array
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.profiles.acts import Act
from state.profiles import TOUCH, ProfileStore
from streams.activity import Activity, Credit
from streams.hashing import mix

_MOST_TOUCHES = 1000
"""Of one user and campaign. Only a robot has more within a window."""


class Attributor:
    """What it says of a claim depends only on the activity that was due by the claim's arrival."""

    def __init__(self, join: JoinSettings, store: ProfileStore) -> None:
        self._store = store
        self._windows = {Act.CLICK: (join.conversion_window, Credit.CLICK)}
        if join.attribution == "view":
            self._windows[Act.VIEW] = join.view_window, Credit.VIEW
        self._grace = join.grace
        self._kept = max(window for window, _ in self._windows.values()) + join.grace

    def add(self, activity: Activity, settled: int) -> None:
        """No claim that arrived before `settled` is still to come."""
        met = activity[np.isin(activity.act, list(self._windows)) & (activity.campaign > 0)]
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
        rows = zip(
            users.tolist(), campaigns.tolist(), claims["time"], claims["received"], strict=True
        )
        for row, (user, campaign, time, received) in enumerate(rows):
            if found := self._last(self._store.touches(user, campaign), time, received):
                keys[row], credits[row] = found
        attributed = claims.with_columns(key=pl.Series(keys), credit=pl.Series(credits))
        return attributed.with_columns(id=pl.lit("attributed"))

    def expire(self, settled: int, count: int) -> None:
        self._store.sweep_touches(settled - self._kept, count)

    def _last(self, touches: Array, time: int, received: int) -> tuple[int, Credit] | None:
        for act, (window, credit) in self._windows.items() if len(touches) else ():
            age, waited = time - touches["time"], received - touches["due"]
            inside = (age >= 0) & (age <= window) & (waited >= 0) & (waited <= window + self._grace)
            if len(fitting := touches[inside & (touches["act"] == act)]):
                return int(np.sort(fitting, order=["time", "key"])["key"][-1]), credit
        return None
