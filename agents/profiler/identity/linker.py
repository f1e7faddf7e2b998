"""Makes and ends links as devices are sighted."""

from itertools import groupby
from typing import Any

import numpy as np

from agents.profiler.identity.calibration import Calibration, grade_of
from agents.profiler.identity.evidence import MAX_DEVICES, Device, Evidence, Match
from agents.profiler.identity.links import CERTAIN, Links, Member, Person
from bidloop_contract.config.identity import IdentitySettings
from bidloop_contract.durations import DAY, HOUR
from bidloop_contract.profiles.acts import Act
from state.profiles import LOGINS, SIGNALS, ProfileStore
from streams.activity import Activity


class Linker:
    """Its links are a pure function of the sightings, however those were batched.

    A person is the devices of one login, with any that have no login and match one of those. Or it
    is two devices that match, and have no login. So matches never form chains.
    """

    def __init__(self, settings: IdentitySettings, store: ProfileStore) -> None:
        self._settings, self._life = settings, settings.expire_after
        self._evidence, self._calibration = Evidence(store, self._life), Calibration(store)
        self.links = Links(store)

    def add(self, sightings: Activity) -> None:
        """None may be due before one that was added earlier."""
        own = sightings[np.lexsort((sightings.key, sightings.act, sightings.user, sightings.due))]
        hourly = np.stack([own.user, own.key, (own.due // HOUR * 256 + own.act).astype(np.uint64)])
        own = own[np.sort(np.unique(hourly, axis=1, return_index=True)[1])]
        rows = zip(*(a.tolist() for a in (own.due, own.user, own.act, own.key)), strict=True)
        for (now, device), uses in groupby(rows, lambda row: row[:2]):
            record, is_news = self._evidence.device(device, now), False
            for *_, act, key in uses:
                prefix = LOGINS if act == Act.LOGIN else SIGNALS
                if self._evidence.note(device, record, prefix, key, now):
                    is_news = True
                    if prefix == LOGINS:
                        self._log_in(device, record, key, now)
                    else:
                        self._evidence.join(device, SIGNALS, key, record.signals[key])
            if is_news:
                self._match(device, record, now)
                self._evidence.save(device, record)

    def erase(self, device: int, now: int) -> None:
        self._evidence.erase(device)
        self.links.erase(device, now)

    def expire(self, now: int, count: int) -> None:
        """Look at the next `count` records of each kind. No sighting before `now` is to come."""
        self.links.asked_from = now
        self._evidence.sweep(now, count)
        self.links.sweep(now, count)

    def summary(self) -> dict[str, Any]:
        return self._calibration.summary(self._settings.confidence)

    def _log_in(self, device: int, record: Device, login: int, now: int) -> None:
        links, before = self.links, self._evidence.users(LOGINS, login, now).devices
        if len(record.logins) > 1:  # it is shared, so it is nobody's
            for own in record.logins:
                self._evidence.leave(device, LOGINS, own)
            links.remove(device, now)
            return
        devices = self._evidence.join(device, LOGINS, login, record.logins[login]).devices
        if device not in before or not devices:
            for own in (device, *([] if devices else before)):
                links.remove(own, now)
        members = links.person(next(iter(before), device), now).members if devices else {}
        guessed = {own: member for own, member in members.items() if own not in devices}
        members = {own: Member(CERTAIN, use.last + self._life) for own, use in devices.items()}
        for own in [*guessed][MAX_DEVICES - len(members) :]:
            links.remove(own, now)
            del guessed[own]
        links.put(Person(members | guessed, login), now)

    def _match(self, device: int, record: Device, now: int) -> None:
        match = self._evidence.best_match(device, record, now)
        confidence = self._confidence(record, match, now) if match else 0.0
        if match and confidence >= self._settings.confidence:
            member = Member(confidence, match.last + self._life)
            if not record.logins:
                self._attach(device, match.device, match.has_login, member, now)
            elif not match.has_login:
                self._attach(match.device, device, True, member, now)
        elif not record.logins and record.hours > 1:
            self.links.remove(device, now)

    def _confidence(self, record: Device, match: Match, now: int) -> float:
        if (grade := grade_of(match.score)) < 0:
            return 0.0
        if self._settings.login and record.tallied_on < now // DAY:
            theirs = self._evidence.device(match.device, now).logins if record.logins else {}
            wrong = bool(theirs) and not theirs.keys() & record.logins.keys()
            self._calibration.add(grade, with_login=bool(record.logins), wrong=wrong)
            record.tallied_on = now // DAY
        return self._calibration.confidence(grade)

    def _attach(self, device: int, to: int, has_login: bool, member: Member, now: int) -> None:
        """`device` has no login. A link that is there gives way only to a surer one."""
        links = self.links
        if to not in links.person(device, now).members:
            loose = [device] if has_login else [device, to]
            held = (links.person(own, now).members.get(own) for own in loose)
            if any(own and own.confidence >= member.confidence for own in held):
                return
            for own in loose:
                links.remove(own, now)
        person = links.person(to, now)
        if not person.login and not has_login:
            links.put(Person({to: member, device: member}), now)
        elif person.login and len({*person.members, device}) <= MAX_DEVICES:
            links.put(Person(person.members | {device: member}, person.login), now)
