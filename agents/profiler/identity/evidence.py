"""Where each device has been, who else was there, and what that says of two devices.

Activity counts in hours: a device that used an address in one hour has used it once.
"""

import math
from collections.abc import Iterator

from msgspec import Struct, msgpack

from bidloop_contract.durations import DAY, HOUR
from state.profiles import DEVICES, LOGINS, SIGNALS, ProfileStore

MAX_DEVICES = 10
"""A login or a signal that more devices use is crowded, and links nobody."""
MAX_USES = 32
_DOUBT_HOURS = 4.0
"""Added to a device's activity, so that a few visits prove little."""
_MOST_OTHERS = 3.0


class Use(Struct, array_like=True):
    first: int
    last: int
    hours: float


class Device(Struct, array_like=True):
    last: int = 0
    hours: float = 0.0
    signals: dict[int, Use] = {}
    logins: dict[int, Use] = {}
    tallied_on: int = 0
    """The last day on which its match counted in the calibration."""

    def share(self, signal: int) -> float:
        return self.signals[signal].hours / (self.hours + _DOUBT_HOURS)


class Users(Struct, array_like=True):
    """Of one login or signal."""

    last: int = 0
    devices: dict[int, Use] = {}
    is_crowded: bool = False


class Match(Struct):
    device: int
    has_login: bool
    score: float = 0.0
    """From 0 to about 1, where both have all their activity at an address of their own."""
    last: int = 0
    """When the less recent of the two last had a signal that they share."""


_DEVICE, _USERS = msgpack.Decoder(Device), msgpack.Decoder(Users)


class Evidence:
    """What has expired reads as if it had been swept, so the moment of a sweep changes nothing."""

    def __init__(self, store: ProfileStore, life: int) -> None:
        self._store, self._life = store, life

    def device(self, device: int, now: int) -> Device:
        stored = self._store.read(DEVICES, device)
        found = _DEVICE.decode(stored) if stored else Device()
        if found.last <= now - self._life:
            return Device()
        found.signals, found.logins = (
            self._fresh(found.signals, now),
            self._fresh(found.logins, now),
        )
        return found

    def save(self, device: int, record: Device) -> None:
        self._store.write(DEVICES, device, msgpack.encode(record))

    def users(self, prefix: bytes, key: int, now: int) -> Users:
        stored = self._store.read(prefix, key)
        found = _USERS.decode(stored) if stored else Users()
        if found.last <= now - self._life:
            return Users()
        found.devices = self._fresh(found.devices, now)
        return found

    def note(self, device: int, record: Device, prefix: bytes, key: int, now: int) -> bool:
        """Add a use to the device's own record. Returns whether it is the first in its hour."""
        uses, hour = record.logins if prefix == LOGINS else record.signals, now // HOUR
        if key not in uses and len(uses) >= MAX_USES:
            least = min(uses, key=lambda own: (uses[own].last // HOUR == hour, uses[own].hours))
            if uses[least].last // HOUR == hour:
                return False
            del uses[least]
            self.leave(device, prefix, least)
        elif key in uses and uses[key].last // HOUR == hour:
            return False
        if record.last // HOUR < hour:
            fading = 0.25 ** ((now - record.last) / self._life)
            record.hours = record.hours * fading + 1
            for own in record.signals.values():
                own.hours *= fading
        use = uses.setdefault(key, Use(now, now, 0.0))
        record.last, use.last, use.hours = now, now, use.hours + 1
        return True

    def join(self, device: int, prefix: bytes, key: int, use: Use) -> Users:
        """A crowded one stays so for as long as anybody uses it."""
        users = self.users(prefix, key, use.last)
        users.last, users.devices[device] = use.last, use
        if users.is_crowded or len(users.devices) > MAX_DEVICES:
            users.is_crowded, users.devices = True, {}
        self._store.write(prefix, key, msgpack.encode(users))
        return users

    def leave(self, device: int, prefix: bytes, key: int) -> None:
        stored = self._store.read(prefix, key)
        if stored and (users := _USERS.decode(stored)).devices.pop(device, None):
            self._store.write(prefix, key, msgpack.encode(users) if users.devices else None)

    def best_match(self, device: int, record: Device, now: int) -> Match | None:
        matches: dict[int, Match] = {}
        for signal, other, rarity in self._neighbours(device, record, now):
            theirs = self.device(other, now)
            if use := theirs.signals.get(signal):
                match = matches.setdefault(other, Match(other, bool(theirs.logins)))
                match.score += math.sqrt(record.share(signal) * theirs.share(signal)) * rarity
                match.last = max(match.last, min(use.last, record.signals[signal].last))
        return max(matches.values(), key=lambda own: own.score, default=None)

    def erase(self, device: int) -> None:
        if stored := self._store.read(DEVICES, device):
            record = _DEVICE.decode(stored)
            for prefix, uses in ((SIGNALS, record.signals), (LOGINS, record.logins)):
                for key in uses:
                    self.leave(device, prefix, key)
            self._store.write(DEVICES, device, None)

    def sweep(self, now: int, count: int) -> None:
        def is_stale(stored: bytes) -> bool:
            return bool(msgpack.decode(stored)[0] <= now - self._life)

        for prefix in (DEVICES, SIGNALS, LOGINS):
            self._store.sweep(prefix, count, is_stale)

    def _neighbours(
        self, device: int, record: Device, now: int
    ) -> Iterator[tuple[int, int, float]]:
        """Each signal and other device there, and a weight that falls with any further ones."""
        for signal, own in record.signals.items():
            devices = self.users(SIGNALS, signal, now).devices
            presence = {d: min(use.hours / _DOUBT_HOURS, 1) for d, use in devices.items()}
            crowd = sum(presence.values()) - presence.get(device, 0)
            for other, use in devices.items():
                # An address that has passed from one to the other says nothing.
                overlaps = max(use.first, own.first) < min(use.last, own.last) + DAY
                if (
                    other != device
                    and overlaps
                    and (rest := crowd - presence[other]) < _MOST_OTHERS
                ):
                    yield signal, other, (1 + rest) ** -2

    def _fresh(self, uses: dict[int, Use], now: int) -> dict[int, Use]:
        return {key: use for key, use in uses.items() if use.last > now - self._life}
