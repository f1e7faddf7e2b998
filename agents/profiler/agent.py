"""The profiler of one partition, on Kafka. It also attributes the claims of its users.

Its state is a pure function of its partition of the activity, less the users who are forgotten.
Each step sends its output and its offset in one transaction, and only then writes its state. What
lies below the last offset sent is read again in silence, so bidders never see a profile go back.
"""

import logging
from bisect import bisect_left
from collections.abc import AsyncIterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import polars as pl

from agents.joiner.activity import persons_of, sightings_of
from agents.profiler.attribution import Attributor
from agents.profiler.identity.linker import Linker
from agents.profiler.identity.live import WaitingSightings, link_records
from agents.profiler.stage import Profiler
from agents.runtime.faust_hooks import Fetch
from agents.runtime.fetches import Slices
from agents.runtime.role_app import RoleApp
from agents.runtime.service import Service, read_backtest
from agents.runtime.stored_task import StoredProgress, StoredTask
from agents.runtime.task import TaskContext
from agents.runtime.task_manager import Role
from bidloop_contract.events.kinds import FeatureNames, Kind
from bidloop_contract.profiles.pseudonyms import REFUSED, share_of
from bidloop_contract.profiles.topic import ABOUT_KEY, SHARED_SETTINGS, About
from state.profiles import CALIBRATION, LINKS, PROFILES, SIGNALS, TOUCHES, ProfileStore
from streams.activity import ACTIVITY_KEY, CLAIMS_KEY, CLOCK_KEY, Activity
from streams.decoding.packing import send_packed
from streams.decoding.unpacking import column_types, unpacked
from streams.examples import NEVER
from streams.kafka.control import Control, control_partition
from streams.kafka.reports import ProfilerReport, known_time

_CLAIMS = b"claims/"
_CLAIM_TYPES = column_types(FeatureNames())
_CHORES_S = 1.0
_SWEPT_AT_ONCE = 2000
_SENT_AT_ONCE = 20_000

_log = logging.getLogger(__name__)


def role(service: Service) -> Role:
    topics = {service.kafka.topic("activity"): service.kafka.partitions}
    return Role("profiler", topics, ProfilerTask, ProfilerReport, shared=True)


def add_agent(app: RoleApp) -> None:
    @app.agent(app.inputs)
    async def profiler(fetches: AsyncIterable[Fetch]) -> None:
        """Activity in, profiles out. Workers share the partitions."""
        async for fetch in fetches:
            await app.step_tasks(fetch)

    app.on_partitions_revoked.connect(app.checkpoint_tasks)


class ProfilerProgress(StoredProgress):
    offset: int = 0
    clocks: dict[int, int] = {}
    """By joiner."""
    adopted: int = NEVER
    """The end of the backtest that it started from."""
    forgotten: int = 0
    """How many of the control topic's forgotten users have been erased."""

    @property
    def rank(self) -> tuple[int, ...]:
        return self.offset, self.forgotten


class ProfilerTask(StoredTask[ProfilerProgress]):
    random_reads = True

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, "profiler", ProfilerProgress)
        assert self.plan.history and self.plan.pseudonyms
        self._activity = self.kafka.topic("activity"), self.number
        self._output = self.kafka.topic("profiles"), self.number
        self.offsets = {self._activity: self.progress.offset}
        self._profiles = ProfileStore(self.store)
        self._control, self._forgotten = Control(), np.empty(0, np.uint64)
        self._read_commands()
        backtest = self.is_new and self.service.backtest()
        if backtest:
            self._adopt(backtest / "state" / "profiles")
        self._linker = Linker(self.plan.identity, self._profiles) if self.plan.identity else None
        self._sightings = WaitingSightings(self.store, self._clock)
        links = self._linker.links if self._linker else None
        self._profiler = Profiler(self.plan.history, self._profiles, links)
        self._attributor = Attributor(self.plan.join, self.plan.goals, self._profiles, links)
        self._claims = {key: unpacked(v, _CLAIM_TYPES) for key, v in self.store.scan(_CLAIMS)}
        last = self.cluster.last([self._output]).get(self._output)
        self._about = About(
            key=self.plan.pseudonyms.check,
            history=self.plan.history.model_dump(mode="json", include=SHARED_SETTINGS),
        )
        if last and last.key == ABOUT_KEY:
            sent = About.model_validate_json(last.value)
            self._about.offset, self._about.clock = sent.offset, sent.clock
        if backtest:
            self.progress.adopted = read_backtest(backtest, self.service.revisions[0].plan)[1]
            self._erase(self._control.forgotten)
            self.store.commit()
            if not self._about.offset:
                self._send_all()
        self.commit(partial(self._send, {}))  # bidders need the settings, which may have changed
        self._forget()
        self._next_chores = 0.0

    @property
    def _clock(self) -> int:
        return min(self.progress.clocks.get(n, NEVER) for n in range(self.kafka.partitions))

    @property
    def _links_time(self) -> int:
        return max(self._clock, self.progress.adopted)

    def step(self, slices: Slices) -> None:
        piece, sent = slices.get(self._activity), self._about.offset
        if piece and piece.end > piece.start:
            fresh = bisect_left(piece.records, sent, key=lambda record: record.offset)
            self._take(piece.records[:fresh])
            changed, conversions = self._take(piece.records[fresh:])
            self.offsets[self._activity] = self.progress.offset = piece.end
            if piece.records[fresh:]:
                self._about.offset, self._about.clock = piece.end, known_time(self._clock)
            self.commit(
                partial(self._send, changed, conversions) if piece.records[fresh:] else None
            )
        if monotonic() >= self._next_chores:
            self._read_commands()
            self._forget()
            self._expire()
            self._next_chores = monotonic() + _CHORES_S

    def describe(self) -> ProfilerReport:
        waiting = sum(map(len, self._claims.values()))
        clock, forgotten = known_time(self._clock), self.progress.forgotten
        return ProfilerReport(
            clock=clock,
            waiting_claims=waiting,
            forgotten=forgotten,
            identity=self._linker.summary() if self._linker else None,
        )

    def _take(
        self, records: Sequence[Any]
    ) -> tuple[Mapping[bytes, bytes | None], list[pl.DataFrame]]:
        """Returns the profiles that changed, and the conversions that could now be attributed."""
        if not records:
            return {}, []
        settled, parts = self._clock, [Activity.none()]
        for record in records:
            if record.key == ACTIVITY_KEY:
                parts.append(Activity.from_bytes(record.value))
            elif record.key == CLOCK_KEY:
                joiner, clock = map(int, record.value.split())
                self.progress.clocks[joiner] = clock
            elif record.key == CLAIMS_KEY:
                key = _CLAIMS + record.offset.to_bytes(8)
                self._claims[key] = unpacked(record.value, _CLAIM_TYPES)
                self.store.put(key, record.value)
                claims = self._claims[key]
                persons = persons_of(self.plan.joining, claims)
                parts.append(sightings_of(persons, claims["received"].to_numpy()))
        activity, sightings = Activity.concat(parts).split(self._forgotten)
        if self.service.attributes:
            self._attributor.add(activity, settled)
        if self._linker:
            self._sightings.add(sightings, records[-1].offset)
            self._linker.add(self._sightings.release(self._clock).split(self._forgotten)[1])
        return self._with_links(self._profiler.add(activity)), self._ripe_claims()

    def _with_links(self, changed: Mapping[bytes, bytes | None]) -> Mapping[bytes, bytes | None]:
        """What bidders need when these users' own profiles have changed, and maybe some links."""
        if not self._linker:
            return changed
        links, time = self._linker.links, self._links_time
        users, relinked, links.changed = [*map(int.from_bytes, changed)], links.changed, set()
        others = (other for _, other in links.others(users, [time] * len(users)))
        affected = np.array(sorted({*users, *others, *relinked}), np.uint64)
        return self._profiler.shared(affected, time) | dict(link_records(links, relinked, time))

    def _ripe_claims(self) -> list[pl.DataFrame]:
        """Those for which every joiner has reported what came before."""
        ripe = [k for k, c in self._claims.items() if c["received"].to_numpy().max() <= self._clock]
        conversions = []
        for key in ripe:
            claims = self._claims.pop(key)
            self.store.delete(key)
            users = claims["pseudonym"].to_numpy()
            users = np.where(np.isin(users, self._forgotten), REFUSED, users).astype(np.uint64)
            attributed = self._attributor.attribute(claims.with_columns(pseudonym=users))
            # It arrives now. With its first arrival it would be behind its joiner's clock.
            arrival = pl.lit(self._clock + self.plan.join.reorder, pl.Int64)
            conversions.append(
                attributed.with_columns(received=arrival).drop("signals", strict=False)
            )
        return conversions

    def _send(
        self, profiles: Mapping[bytes, bytes | None], conversions: Sequence[pl.DataFrame] = ()
    ) -> None:
        topic, outbox, kafka = self._output[0], self.outbox, self.kafka
        for frame in conversions:
            send_packed(outbox, kafka.keyed_topic(Kind.CONVERSION), frame, kafka.partitions)
        for key, value in profiles.items():
            home = share_of(int.from_bytes(key[-8:]), kafka.partitions)
            outbox.send(topic, value, key, partition=home)
        about = self._about.model_dump_json().encode()
        outbox.send(topic, about, ABOUT_KEY, partition=self.number)

    def _read_commands(self) -> None:
        """The control topic has one partition, so the group cannot share it out."""
        partition, known = control_partition(self.kafka), len(self._control.forgotten)
        end = self.cluster.ends([partition])[partition]
        self._control.apply(self.cluster.read({partition: range(self._control.end, end)}))
        if len(self._control.forgotten) > known:
            self._forgotten = np.array(self._control.forgotten, np.uint64)

    def _forget(self) -> None:
        if not (new := self._control.forgotten[self.progress.forgotten :]):
            return
        if users := self._erase(new):
            self.commit(partial(self._send, self._with_links(dict.fromkeys(users))))
            if self._linker:  # a device is also named in others' records
                self.store.purge(CALIBRATION, SIGNALS)
            for prefix in (PROFILES, TOUCHES):
                self.store.purge(prefix + min(users), prefix + max(users))
            _log.info("The %s has forgotten %d users", self.name, len(users))
        self.progress.forgotten = len(self._control.forgotten)
        self.commit()

    def _erase(self, forgotten: Sequence[int]) -> list[bytes]:
        """Returns the keys of those that are this profiler's."""
        users = [user for user in forgotten if self._is_mine(user)]
        for user in users:
            self._profiles.erase(user.to_bytes(8))
            if self._linker:
                self._linker.erase(user, self._links_time)
        return [user.to_bytes(8) for user in users]

    def _expire(self) -> None:
        if self.progress.offset >= self._about.offset and self._clock > NEVER:
            self._attributor.expire(self._clock, _SWEPT_AT_ONCE)
            if self._linker:
                self._linker.expire(self._clock, _SWEPT_AT_ONCE // 4)
            gone = self._with_links(
                dict.fromkeys(self._profiler.expire(self._clock, _SWEPT_AT_ONCE))
            )
            self.commit(partial(self._send, gone) if gone else None)

    def _is_mine(self, user: int) -> bool:
        return share_of(user, self.service.profilers) == self.number

    def _adopt(self, folder: Path) -> None:
        """This partition's share of a backtest's profiles, touches and links."""
        with self.copies_of(folder) as (other,):
            own = (pair for pair in other.scan(b"") if self._is_mine(int.from_bytes(pair[0][1:9])))
            while batch := dict(islice(own, _SENT_AT_ONCE)):
                for key, value in batch.items():
                    self.store.put(key, value)
                self.store.commit()

    def _send_all(self) -> None:
        """What it has adopted, less the users who are forgotten."""
        records: Iterator[tuple[bytes, bytes | None]] = self._profiler.all_shared(self._links_time)
        if self._linker:
            devices = self._profiles.pseudonyms(LINKS)
            records = chain(records, link_records(self._linker.links, devices, self._links_time))
        while batch := dict(islice(records, _SENT_AT_ONCE)):
            with self.outbox.transaction():
                self._send(batch)
