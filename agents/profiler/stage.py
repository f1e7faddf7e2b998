"""The profiler: activity in, profiles out."""

import numpy as np

from agents.profiler.updates import update
from bidloop_contract.arrays import Array
from bidloop_contract.config.history import HistorySettings
from bidloop_contract.profiles.record import decode, encode, record_type
from state.profiles import ProfileStore, user_keys
from streams.activity import Activity

_ROWS_AT_ONCE = 1 << 14


class Profiler:
    """A profile is a pure function of its user's activity, however that was batched."""

    def __init__(self, settings: HistorySettings, store: ProfileStore) -> None:
        self._settings, self._store = settings, store
        self._record = record_type(len(settings.horizons))

    def add(self, activity: Activity) -> dict[bytes, bytes]:
        """Stage the profiles that change, and return them by their keys."""
        changed: dict[bytes, bytes] = {}
        for start in range(0, len(activity), _ROWS_AT_ONCE):
            part = activity[start : start + _ROWS_AT_ONCE]
            users, owners = np.unique(part.user, return_inverse=True)
            keys = user_keys(users)
            records = decode(self._store.get(keys), self._record)
            update(self._settings, records, owners, part)
            profiles = dict(zip(keys, encode(records), strict=True))
            self._store.put(profiles.items())
            changed |= profiles
        return changed

    def as_of(self, users: Array, times: Array, coming: Activity) -> Array:
        """Each user's record at a time, with what of the `coming` activity was due by then.

        That activity is sorted, and is not kept.
        """
        distinct, asked = np.unique(users, return_inverse=True)
        coming = coming[np.isin(coming.user, distinct)]
        records = decode(self._store.get(user_keys(distinct)), self._record)
        order = np.argsort(times, kind="stable")
        after = coming.due.searchsorted(times[order], side="right")
        owners = distinct.searchsorted(coming.user)
        copies = update(self._settings, records, owners, coming, asked[order], after)
        return copies.take(np.argsort(order))

    def expire(self, clock: int, count: int) -> list[bytes]:
        """Look at the next `count` profiles, and return the keys of those that were deleted."""
        before = clock - self._settings.expire_after * 101 // 100  # surely past reading's limit
        return self._store.sweep_profiles(before, len(self._settings.horizons), count)
