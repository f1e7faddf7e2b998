"""Each device's person, now and lately. Whoever asks about a time gets what was known by then."""

from collections.abc import Iterable, Iterator

from msgspec import Struct, msgpack

from bidloop_contract.durations import DAY
from state.profiles import LINKS, ProfileStore

CERTAIN = 1.0
_MOST_ENTRIES = 64


class Member(Struct, array_like=True):
    confidence: float
    until: int


class Person(Struct, array_like=True):
    members: dict[int, Member] = {}
    """By device. One with a login can be alone."""
    login: int = 0
    since: int = 0

    def at(self, time: int) -> dict[int, Member]:
        return {device: own for device, own in self.members.items() if own.until > time}


_HISTORY = msgpack.Decoder(list[Person])


class Links:
    def __init__(self, store: ProfileStore) -> None:
        self._store = store
        self.changed: set[int] = set()
        """The devices whose person has been written, for the caller to clear."""
        self.asked_from = 0
        """No question will be about a time much before this."""

    def person(self, device: int, time: int) -> Person:
        """Without the members that have expired by then. It is empty if this one has."""
        return person_at(self._history(device), device, time)

    def others(self, devices: Iterable[int], times: Iterable[int]) -> Iterator[tuple[int, int]]:
        """For each device at its time: its position, with each other device of its person."""
        histories: dict[int, list[Person]] = {}
        for position, (device, time) in enumerate(zip(devices, times, strict=True)):
            if device not in histories:
                histories[device] = self._history(device)
            for other in (
                person_at(histories[device], device, time).members if histories[device] else ()
            ):
                if other != device:
                    yield position, other

    def put(self, person: Person, now: int) -> None:
        for device in person.members:
            self._append(device, person, now)

    def remove(self, device: int, now: int) -> None:
        """With a device that has a login go those that were only guessed to be its person's."""
        person = self.person(device, now)
        if not (own := person.members.get(device)):
            return
        gone = [device]
        if own.confidence == CERTAIN or not person.login:
            gone += [d for d, m in person.members.items() if m.confidence < CERTAIN and d != device]
        for each in gone:
            del person.members[each]
            self._append(each, Person(), now)
        self.put(person, now)

    def erase(self, device: int, now: int) -> None:
        self.remove(device, now)
        for other in {d for past in self._history(device) for d in past.members} - {device}:
            history = self._history(other)
            for past in history:
                past.members.pop(device, None)
            self._write(other, history)
        self._write(device, [])

    def sweep(self, now: int, count: int) -> None:
        """Look at the next `count` devices, and drop what has expired."""
        for device in self._store.next_keys(LINKS, count):
            history = self._history(device)
            if history and len(history[-1].at(now)) < len(history[-1].members):
                self._append(device, self.person(device, now), now)
            elif len(kept := self._still_asked(history)) < len(history):
                self._write(device, kept)

    def _append(self, device: int, person: Person, now: int) -> None:
        history, since = self._history(device), now
        if history and history[-1].members.keys() == history[-1].at(now).keys() == {
            *person.members
        }:
            since = history.pop().since
        history.append(Person(person.members, person.login, since))
        self._write(device, self._still_asked(history)[-_MOST_ENTRIES:])

    def _still_asked(self, history: list[Person]) -> list[Person]:
        ended = sum(own.since < self.asked_from - DAY for own in history[1:])
        kept = history[ended:]
        return kept if any(own.members for own in kept) else []

    def _history(self, device: int) -> list[Person]:
        stored = self._store.read(LINKS, device)
        return _HISTORY.decode(stored) if stored else []

    def _write(self, device: int, history: list[Person]) -> None:
        self._store.write(LINKS, device, msgpack.encode(history) if history else None)
        self.changed.add(device)


def person_at(history: list[Person], device: int, time: int) -> Person:
    for person in reversed(history):
        if person.since <= time:
            members = person.at(time)
            return Person(members, person.login) if device in members else Person()
    return Person()
