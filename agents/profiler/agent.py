"""The profiler of one partition, on Kafka. It also attributes the claims of its users.

Its state is a pure function of its partition of the activity, less the users who are forgotten.
Each step sends its output and its offset in one transaction, and only then writes its state. What
lies below the last offset sent is read again in silence, so bidders never see a profile go back.
"""

import logging
from bisect import bisect_left
from collections.abc import AsyncIterable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import polars as pl

from agents.profiler.attribution import Attributor
from agents.profiler.stage import Profiler
from agents.runtime.faust_hooks import Fetch
from agents.runtime.fetches import Slices
from agents.runtime.role_app import RoleApp
from agents.runtime.service import Service
from agents.runtime.stored_task import StoredProgress, StoredTask
from agents.runtime.task import TaskContext
from agents.runtime.task_manager import Role
from bidloop_contract.events.kinds import FeatureNames, Kind
from bidloop_contract.profiles.pseudonyms import REFUSED, share_of
from bidloop_contract.profiles.topic import ABOUT_KEY, SHARED_SETTINGS, About
from state.profiles import PROFILES, TOUCHES, ProfileStore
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
        self._profiler = Profiler(self.plan.history, self._profiles)
        self._attributor = Attributor(self.plan.join, self.plan.goals, self._profiles)
        self._control, self._forgotten = Control(), np.empty(0, np.uint64)
        self._claims = {key: unpacked(v, _CLAIM_TYPES) for key, v in self.store.scan(_CLAIMS)}
        last = self.cluster.last([self._output]).get(self._output)
        self._about = About(
            key=self.plan.pseudonyms.check,
            history=self.plan.history.model_dump(mode="json", include=SHARED_SETTINGS),
        )
        if last and last.key == ABOUT_KEY:
            sent = About.model_validate_json(last.value)
            self._about.offset, self._about.clock = sent.offset, sent.clock
        self._read_commands()
        if self.is_new and (backtest := self.service.backtest()):
            self._adopt(backtest / "state" / "profiles")
        self.commit(partial(self._send, {}))  # bidders need the settings, which may have changed
        self._forget()
        self._next_chores = 0.0

    @property
    def _clock(self) -> int:
        return min(self.progress.clocks.get(n, NEVER) for n in range(self.kafka.partitions))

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
        return ProfilerReport(clock=clock, waiting_claims=waiting, forgotten=forgotten)

    def _take(self, records: Sequence[Any]) -> tuple[dict[bytes, bytes], list[pl.DataFrame]]:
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
        activity = Activity.concat(parts)
        activity = activity[~np.isin(activity.user, self._forgotten)]
        if self.service.attributes:
            self._attributor.add(activity, settled)
        return self._profiler.add(activity), self._ripe_claims()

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
            conversions.append(attributed.with_columns(received=arrival))
        return conversions

    def _send(
        self, profiles: Mapping[bytes, bytes | None], conversions: Sequence[pl.DataFrame] = ()
    ) -> None:
        topic, outbox, kafka = self._output[0], self.outbox, self.kafka
        for frame in conversions:
            send_packed(outbox, kafka.keyed_topic(Kind.CONVERSION), frame, kafka.partitions)
        for user, profile in profiles.items():
            outbox.send(topic, profile, user, partition=self.number)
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
        users = [u.to_bytes(8) for u in new if share_of(u, self.kafka.partitions) == self.number]
        if users:
            for user in users:
                self._profiles.erase(user)
            self.commit(partial(self._send, dict.fromkeys(users)))
            for prefix in (PROFILES, TOUCHES):
                self.store.purge(prefix + min(users), prefix + max(users))
            _log.info("The %s has forgotten %d users", self.name, len(users))
        self.progress.forgotten = len(self._control.forgotten)
        self.commit()

    def _expire(self) -> None:
        if self.progress.offset >= self._about.offset and self._clock > NEVER:
            self._attributor.expire(self._clock, _SWEPT_AT_ONCE)
            gone = self._profiler.expire(self._clock, _SWEPT_AT_ONCE)
            self.commit(partial(self._send, dict.fromkeys(gone)) if gone else None)

    def _adopt(self, folder: Path) -> None:
        """This partition's share of a backtest's profiles and touches."""
        forgotten = set(self._control.forgotten)
        with self.copies_of(folder) as (other,):
            own = (
                (key, value)
                for key, value in other.scan(b"")
                if share_of(user := int.from_bytes(key[1:9]), self.kafka.partitions) == self.number
                and user not in forgotten
            )
            while batch := dict(islice(own, _SENT_AT_ONCE)):
                for key, value in batch.items():
                    self.store.put(key, value)
                if not self._about.offset:
                    with self.outbox.transaction():
                        self._send({k[1:]: v for k, v in batch.items() if k.startswith(PROFILES)})
                self.store.commit()
