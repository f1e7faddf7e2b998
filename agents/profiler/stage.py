"""The profiler: activity in, profiles out."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from agents.profiler.identity.links import Links
from agents.profiler.updates import merged, update
from bidloop_contract.arrays import Array
from bidloop_contract.config.history import HistorySettings
from bidloop_contract.profiles.record import decode, encode, record_type
from state.profiles import LINKS, PROFILES, ProfileStore, user_keys
from streams.activity import Activity

_ROWS_AT_ONCE = 1 << 14


class Profiler:
    """A profile is a pure function of its user's activity, however that was batched."""

    def __init__(
        self, settings: HistorySettings, store: ProfileStore, links: Links | None = None
    ) -> None:
        """With `links`, what is read of a device is the sum over its person's devices."""
        self._settings, self._store, self._links = settings, store, links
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
        owners, others = self._others(users, times)
        both = self._own_as_of(np.append(users, others), np.append(times, times[owners]), coming)
        own, theirs = np.split(both, [len(users)])
        return merged(self._settings, own, theirs, owners) if len(owners) else own

    def shared(self, users: Array, time: int) -> dict[bytes, bytes | None]:
        """The profiles that bidders are to have of these users, by their keys."""
        records = self.as_of(users, np.full(len(users), time), Activity.none())
        found = zip(user_keys(users), encode(records), records["updated"], strict=True)
        return {key: profile if updated else None for key, profile, updated in found}

    def all_shared(self, time: int) -> Iterator[tuple[bytes, bytes]]:
        """Those of all users that are committed."""
        unprofiled = (u for u in self._store.pseudonyms(LINKS) if not self._store.read(PROFILES, u))
        users = chain(self._store.pseudonyms(PROFILES), unprofiled)
        while len(batch := np.fromiter(islice(users, _ROWS_AT_ONCE), np.uint64)):
            yield from ((key, own) for key, own in self.shared(batch, time).items() if own)

    def _others(self, users: Array, times: Array) -> tuple[Array, Array]:
        pairs = [*self._links.others(users.tolist(), times.tolist())] if self._links else []
        positions, others = np.array(pairs, np.uint64).reshape(-1, 2).T
        return positions.astype(np.int64), others

    def _own_as_of(self, users: Array, times: Array, coming: Activity) -> Array:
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
