"""Every private part of Faust and aiokafka that we lean on. Both are pinned for this file's sake.

Faust's own consumer starts from the group's offsets, resets one that is gone without a word,
reads aborted transactions and makes a coroutine switch for each record. Ours fetches at the
offsets that the role names, and hands the agent one message per fetch. Nothing is lost when a
rebalance drops such a message: the role names the same offsets again.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import faust
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment
from aiokafka.errors import (
    KafkaConnectionError,
    KafkaError,
    NoOffsetForPartitionError,
    OffsetOutOfRangeError,
)
from faust.serializers.codecs import Codec
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, ConsumerMessage

from agents.runtime.fetches import Slice, Slices
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.kafka.cluster import Partition

_FETCH_BYTES = 4 << 20
_FETCH_RECORDS = 60_000
_WAIT_MS = 100
_COMMIT_S = 1.0
_DOZE, _LONGEST_DOZE_S = 0.1, 3.0
"""With no records, the next fetch waits for this share of the time since the last ones."""


Wanted = Callable[[set[Partition], int], Awaitable[Mapping[Partition, int]]]
"""Takes the assigned partitions and the group's generation, and says where to read which."""


@dataclass
class Fetch:
    slices: Slices
    taken: asyncio.Event = field(default_factory=asyncio.Event)
    """The agent sets this once the role has the slices."""


class SliceApp(faust.App):
    """A member of one consumer group, with no tables, producer or web server."""

    class BootStrategy(faust.App.BootStrategy):  # type: ignore[misc,valid-type]
        enable_kafka_producer = False

    class Settings(faust.Settings):
        def getenv(self, env_name: str) -> None:
            """Faust lets variables such as BROKER_URL, and even its `env_prefix`, override ours."""

    def __init__(
        self,
        kafka: KafkaSettings,
        role: str,
        folder: Path,
        wanted: Wanted,
        rule: "Assignor",
        gather_s: float,
    ) -> None:
        """A step has a fixed cost, so unless there is a backlog, records gather for `gather_s`."""
        self.kafka, self.wanted, self.assignment_rule = kafka, wanted, rule
        self.gather_s = gather_s
        super().__init__(
            kafka.topic(role),
            broker=[f"kafka://{broker}" for broker in kafka.brokers],
            datadir=folder / "faust",
            loop=asyncio.get_running_loop(),
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            table_standby_replicas=0,
            stream_recovery_delay=0,
            stream_wait_empty=False,
            broker_commit_interval=3600,  # Faust has nothing to commit
        )

    def fetches(self, topics: Iterable[str]) -> Any:
        """The channel of `Fetch` objects."""
        return self.topic(*topics, acks=False, value_serializer=_AsItIs())

    async def leave_group(self) -> None:
        """So that others take over at once, and not after the session's timeout."""
        await self._stop_fetcher()
        thread = self.consumer._thread  # type: ignore[attr-defined]
        if thread._consumer is not None:
            await thread.call_thread(thread._consumer.stop)

    def _new_consumer(self) -> Any:
        return _Consumer(
            self.transport,
            callback=self.topics.on_message,
            on_partitions_revoked=self._on_partitions_revoked,
            on_partitions_assigned=self._on_partitions_assigned,
            loop=self.loop,
            beacon=self.beacon,
        )


class _AsItIs(Codec):
    def _loads(self, s: Any) -> Any:
        return s


class Assignor(RangePartitionAssignor):  # type: ignore[misc]
    """If `shared`, partition p of every topic goes to the same member. Otherwise the oldest
    member has everything, so a standby that joins takes nothing away."""

    name = "bidloop"

    def __init__(self, topics: Mapping[str, int], *, shared: bool) -> None:
        """`topics` gives the partitions that each is known to have."""
        self._topics, self._shared = topics, shared

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        owners = sorted(members) if self._shared else [min(members)]
        shares: dict[str, dict[str, list[int]]] = {member: {} for member in members}
        for topic in {topic for member in owners for topic in members[member].subscription}:
            # A broker that has just started answers that it knows no such topic.
            seen = len(cluster.partitions_for_topic(topic) or ())
            for partition in range(max(seen, self._topics.get(topic, 0))):
                shares[owners[partition % len(owners)]].setdefault(topic, []).append(partition)
        return {
            member: ConsumerProtocolMemberAssignment(self.version, sorted(share.items()), b"")
            for member, share in shares.items()
        }


class _Consumer(driver.Consumer):
    app: SliceApp
    _thread: "_Thread"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._numbers = itertools.count()

    def _new_consumer_thread(self) -> "_Thread":
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    async def seek_to_committed(self) -> Mapping[TP, int]:
        return {}

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust would take a partition that is held back for one that is stuck."""

    async def getmany(self, timeout: float) -> AsyncIterator[tuple[TP, ConsumerMessage]]:
        if not self.flow_active:
            await self.wait(self.can_resume_flow)  # type: ignore[arg-type]
        await asyncio.sleep(max(0.0, self._thread.next_fetch - time.monotonic()))
        generation, assigned = self.app.consumer_generation_id, self.assignment()
        wanted = await self.app.wanted({(tp.topic, tp.partition) for tp in assigned}, generation)
        if not assigned:
            await asyncio.sleep(self.app.gather_s / 2)
            return
        fetch = Fetch(await self._thread.call_thread(self._thread.fetch, wanted))
        if self.flow_active and generation == self.app.consumer_generation_id:
            tp, value = min(assigned), fetch
            yield (
                tp,
                ConsumerMessage(
                    *(tp.topic, tp.partition, next(self._numbers), time.time(), 0, None, None),
                    *(value, None, 0, 0, tp),  # type: ignore[arg-type]
                    generation_id=generation,
                ),
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(fetch.taken.wait(), timeout)


class _Thread(driver.AIOKafkaConsumerThread):
    app: SliceApp
    next_fetch = _heard_at = 0.0
    _committed: Mapping[TopicPartition, int] = {}
    _committing: asyncio.Task[None] | None = None

    async def on_start(self) -> None:
        """The brokers answered a moment ago, so they are only restarting."""
        while True:
            try:
                return await super().on_start()
            except KafkaConnectionError:
                await self._ensure_consumer().stop()
                await asyncio.sleep(1)

    def _create_worker_consumer(self, transport: Any) -> Any:
        kafka = self.app.kafka
        session_ms = kafka.session_timeout // 1000
        return AIOKafkaConsumer(
            **kafka.client_options(for_asyncio=True),
            client_id=f"bidloop-{time.time_ns()}",  # member ids start with it, and so sort by age
            group_id=self.app.conf.id,
            partition_assignment_strategy=[self.app.assignment_rule],
            consumer_timeout_ms=5000,  # how often the fetcher wakes without a cause
            metadata_max_age_ms=5000,  # how soon the group hears of new partitions
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            max_partition_fetch_bytes=_FETCH_BYTES,
            fetch_max_wait_ms=_WAIT_MS // 2,
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=min(session_ms // 4, 3000),
            rebalance_timeout_ms=30_000,
            max_poll_interval_ms=900_000,
        )

    async def fetch(self, wanted: Mapping[Partition, int]) -> Slices:
        consumer = self._ensure_consumer()
        now = time.monotonic()
        doze = min(_DOZE * (now - (self._heard_at or now)), _LONGEST_DOZE_S)
        self.next_fetch, self._heard_at = now + self.app.gather_s, self._heard_at or now
        assignment = consumer._subscription.subscription.assignment
        offsets = {TopicPartition(*partition): offset for partition, offset in wanted.items()}
        if not (offsets and assignment and assignment.active and offsets.keys() <= assignment.tps):
            return {}
        if offsets != self._committed and (self._committing is None or self._committing.done()):
            self._committing = asyncio.create_task(self._commit_for_lag_tools(offsets))
        states = {tp: assignment.state_value(tp) for tp in offsets}
        for tp, state in states.items():
            if not state.has_valid_position or state.position != offsets[tp]:
                consumer.seek(tp, offsets[tp])
        if paused := consumer.paused() & offsets.keys():
            consumer.resume(*paused)
            await asyncio.sleep(_WAIT_MS / 2000)  # so that every broker can answer
        try:
            found = await consumer.getmany(
                *offsets, timeout_ms=_WAIT_MS // 2, max_records=_FETCH_RECORDS
            )
        except OffsetOutOfRangeError as error:
            gone = error.args[0].items()
            return {(tp.topic, tp.partition): Slice(at, at, missing=True) for tp, at in gone}
        except NoOffsetForPartitionError:  # a rebalance came between the seek and the fetch
            return {}
        if not assignment.active:
            return {}
        slices = {}
        for tp, state in states.items():
            records, end = found.get(tp, ()), state.position
            lag = None if state.highwater is None else max(state.highwater - end, 0)
            slices[tp.topic, tp.partition] = Slice(offsets[tp], end, records, lag)
        # There is a backlog, whether or not its next records have come in time.
        if any((state.lso or 0) > state.position for state in states.values()):
            self.next_fetch = 0.0
        else:
            consumer.pause(*assignment.tps)  # or aiokafka would go on asking
        if found:
            self._heard_at = now
        else:
            self.next_fetch = now + max(doze, self.app.gather_s)
        return slices

    async def _commit_for_lag_tools(self, offsets: Mapping[TopicPartition, int]) -> None:
        """No role ever reads these back, so a commit that fails costs nothing."""
        with suppress(KafkaError):
            await self._ensure_consumer().commit(dict(offsets))
            self._committed = offsets
        await asyncio.sleep(_COMMIT_S)
