"""The linker on Kafka: sightings wait for the slowest joiner, and links go out beside profiles."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np

from agents.profiler.identity.links import Links
from bidloop_contract.store import Store
from streams.activity import Activity

LINK_KEY = b"link"
"""On the profiles topic, it and a device's pseudonym are the key of that device's person."""
_WAITING = b"sightings/"


class WaitingSightings:
    """Stored as they came, until the clock has passed them all."""

    def __init__(self, store: Store, clock: int) -> None:
        self._store, self._clock = store, clock
        stored = ((key, Activity.from_bytes(value)) for key, value in store.scan(_WAITING))
        self._waiting = {key: own[own.due > clock] for key, own in stored}

    def add(self, sightings: Activity, offset: int) -> None:
        """One that is behind the clock is due just after it."""
        if len(sightings):
            np.maximum(sightings.due, self._clock + 1, out=sightings.due)
            self._waiting[key := _WAITING + offset.to_bytes(8)] = sightings
            self._store.put(key, sightings.to_bytes())

    def release(self, clock: int) -> Activity:
        due, self._clock = [Activity.none()], clock
        for key, own in list(self._waiting.items()):
            due.append(own[own.due <= clock])
            self._waiting[key] = own[own.due > clock]
            if not len(self._waiting[key]):
                del self._waiting[key]
                self._store.delete(key)
        return Activity.concat(due)


def link_records(
    links: Links, devices: Iterable[int], clock: int
) -> Iterator[tuple[bytes, bytes | None]]:
    for device in devices:
        person = links.person(device, clock)
        yield LINK_KEY + device.to_bytes(8), msgspec.json.encode(person) if person.members else None
