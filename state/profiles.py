"""The profiler's state: profiles, the ads that a conversion can go back to, and links."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.durations import SECOND
from bidloop_contract.profiles.record import updated_of
from bidloop_contract.store import Store

PROFILES, TOUCHES = b"p", b"t"
CALIBRATION, DEVICES, LINKS, LOGINS, SIGNALS = b"C", b"D", b"K", b"L", b"S"
TOUCH = np.dtype([("due", "<i8"), ("time", "<i8"), ("key", "<u8"), ("act", "<i8")])


def user_keys(users: Array) -> list[bytes]:
    """Each pseudonym as 8 bytes, big-endian: its key in Kafka, and after a prefix in RocksDB."""
    keys: list[bytes] = users.astype(">u8").view("V8").tolist()
    return keys


class ProfileStore:
    """Changes are staged in the store, for its owner to commit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._swept_to: dict[bytes, bytes] = {}

    def get(self, users: Iterable[bytes]) -> list[bytes | None]:
        return self._store.get_many([PROFILES + user for user in users])

    def put(self, profiles: Iterable[tuple[bytes, bytes]]) -> None:
        for user, profile in profiles:
            self._store.put(PROFILES + user, profile)

    def read(self, prefix: bytes, pseudonym: int) -> bytes | None:
        return self._store.get(prefix + pseudonym.to_bytes(8))

    def write(self, prefix: bytes, pseudonym: int, value: bytes | None) -> None:
        if value is None:
            self._store.delete(prefix + pseudonym.to_bytes(8))
        else:
            self._store.put(prefix + pseudonym.to_bytes(8), value)

    def pseudonyms(self, prefix: bytes) -> Iterator[int]:
        """Those that are committed."""
        return (int.from_bytes(key[1:]) for key, _ in self._store.scan(prefix))

    def next_keys(self, prefix: bytes, count: int) -> list[int]:
        """Those of a sweep's next turn."""
        return [int.from_bytes(key[1:]) for key, _ in self._next(prefix, count)]

    def touches(self, user: int, campaign: int) -> Array:
        return np.frombuffer(self._store.get(_touch_key(user, campaign)) or b"", TOUCH)

    def put_touches(self, user: int, campaign: int, touches: Array) -> None:
        self._store.put(_touch_key(user, campaign), touches.tobytes())

    def erase(self, user: bytes) -> None:
        """Nothing may be staged of this user."""
        self._store.delete(PROFILES + user)
        for key, _ in self._store.scan(TOUCHES + user):
            self._store.delete(key)

    def sweep_profiles(self, before: int, horizons: int, count: int) -> list[bytes]:
        """Look at the next `count` profiles, and delete those last changed before a time."""
        gone = self.sweep(PROFILES, count, lambda p: updated_of(p, horizons) * SECOND < before)
        return [key[1:] for key in gone]

    def sweep_touches(self, before: int, count: int) -> None:
        def is_stale(touches: bytes) -> bool:
            return bool(np.frombuffer(touches, TOUCH)["due"].max(initial=before - 1) < before)

        self.sweep(TOUCHES, count, is_stale)

    def sweep(self, prefix: bytes, count: int, is_stale: Callable[[bytes], bool]) -> list[bytes]:
        # Asked again, since a newer value may be staged.
        stale = (key for key, value in self._next(prefix, count) if is_stale(value))
        gone = [key for key in stale if (value := self._store.get(key)) and is_stale(value)]
        for key in gone:
            self._store.delete(key)
        return gone

    def _next(self, prefix: bytes, count: int) -> list[tuple[bytes, bytes]]:
        seen = list(islice(self._store.scan(prefix, self._swept_to.get(prefix, b"")), count))
        self._swept_to[prefix] = seen[-1][0] + b"\0" if len(seen) == count else b""
        return seen


def _touch_key(user: int, campaign: int) -> bytes:
    return TOUCHES + user.to_bytes(8) + campaign.to_bytes(4)
