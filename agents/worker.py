"""A worker process: one Faust agent for each of its roles, until a signal or a failure."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from agents.runtime.faust_hooks import Assignor, Fetch, SliceApp
from agents.runtime.heap import keep_trimming
from agents.runtime.monitoring.monitor import serve_monitor
from agents.runtime.service import Service
from agents.runtime.task_manager import Duty, Role
from bidloop_contract.kafka.cluster import Partition
from state.worker_folders import claim_slot
from streams.kafka.reports import (
    JoinerReport,
    LearnerReport,
    ProfilerReport,
    PublisherReport,
    RekeyerReport,
    ShaderReport,
)

_CLOSE_S = 20
_LEAVE_S = 5
_T = TypeVar("_T")

_log = logging.getLogger(__name__)


def run_worker(service: Service, names: Iterable[str], host: str, port: int | None) -> None:
    """Returns after SIGTERM or SIGINT, and raises whatever stopped a role.

    Threads that wait for a broker may be left behind: end the process afterwards.
    """
    with ExitStack() as stack:
        roles = [
            Role(
                service,
                _duty(service, name),
                stack.enter_context(claim_slot(service.state.dir, name)),
            )
            for name in names
        ]
        stack.enter_context(serve_monitor(roles, host, port))
        # Each record is an object for a moment. At the usual thresholds, the collector would walk
        # all imported code over and over.
        gc.freeze()
        gc.set_threshold(200_000)
        asyncio.new_event_loop().run_until_complete(_work(roles))


def _duty(service: Service, name: str) -> Duty:
    """A role imports only its own stage, which saves a joiner seconds at each start."""
    kafka, kinds = service.kafka, service.plan.kinds
    if name == "joiner":
        from agents.joiner.agent import JoinerDesk

        topics = {kafka.keyed_topic(kind): kafka.partitions for kind in kinds}
        return Duty(name, topics, JoinerDesk, JoinerReport, shared=True)
    if name == "shader":
        from agents.shader.agent import ShaderDesk

        return Duty(name, {kafka.topic("auctions"): 1}, ShaderDesk, ShaderReport)
    if name == "profiler":
        from agents.profiler.agent import ProfilerDesk

        topics = {kafka.topic("activity"): kafka.partitions}
        return Duty(name, topics, ProfilerDesk, ProfilerReport, shared=True)
    if name == "learner":
        from agents.learner.agent import LearnerDesk

        topics = {kafka.topic("examples"): kafka.partitions, kafka.topic("control"): 1}
        return Duty(name, topics, LearnerDesk, LearnerReport)
    if name == "publisher":
        from agents.publisher.agent import PublisherDesk

        topics = {kafka.topic("cuts"): 1, kafka.topic("control"): 1}
        return Duty(name, topics, PublisherDesk, PublisherReport)
    from agents.rekeyer.agent import RekeyerDesk

    topics = {kafka.input_topic(kind): 1 for kind in kinds if f"{kind}s" in kafka.rekey}
    return Duty(name, topics, RekeyerDesk, RekeyerReport, reports_itself=True)


async def _work(roles: Sequence[Role]) -> None:
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[BaseException | None] = loop.create_future()

    def end(error: BaseException | None = None) -> None:
        if not ended.done():
            ended.set_result(error)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, end)
    members = [_Member(role, end) for role in roles]
    running = [asyncio.create_task(member.run()) for member in members]
    running.append(asyncio.create_task(keep_trimming()))
    error = await ended
    _log.info("Stopping")
    for task in running:
        task.cancel()
    await asyncio.gather(*(member.stop() for member in members))
    if error:
        raise error


class _Member:
    """A role in its consumer group. The role has a thread, so heartbeats never wait for it."""

    def __init__(self, role: Role, end: Callable[[BaseException], None]) -> None:
        self._role, self._end, self._stopping = role, end, False
        self._thread = ThreadPoolExecutor(1, role.duty.name)
        duty, kafka = role.duty, role.service.kafka
        rule = Assignor(duty.topics, shared=duty.shared)
        self._app = app = SliceApp(kafka, duty.name, role.folder, self._wanted, rule)

        @app.agent(app.fetches(duty.topics), name=duty.name)
        async def agent(fetches: AsyncIterable[Fetch]) -> None:
            async for fetch in fetches:
                fetch.taken.set()
                await self._call(role.step, fetch.slices)

        async def on_revoked(*_: Any, **__: Any) -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._call(role.checkpoint)), _CLOSE_S)

        if duty.shared:
            app.on_partitions_revoked.connect(on_revoked)

    async def run(self) -> None:
        starting = asyncio.create_task(self._app.start())
        while not (self._app.crashed or (starting.done() and starting.exception())):
            await asyncio.sleep(0.2)
        reason = self._app.crash_reason or starting.exception()
        self._end(ConnectionError(f"the {self._role.duty.name}'s consumer failed: {reason!r}"))

    async def stop(self) -> None:
        self._stopping = True
        await self._try(asyncio.wrap_future(self._thread.submit(self._role.close)), _CLOSE_S)
        await self._try(asyncio.create_task(self._app.leave_group()), _LEAVE_S)

    async def _try(self, step: asyncio.Future[None], seconds: float) -> None:
        """A step is abandoned, not cancelled: Faust can take for ever over that."""
        await asyncio.wait([step], timeout=seconds)
        if not step.done() or step.exception():
            problem = repr(step.exception()) if step.done() else "Kafka or the disk is too slow"
            _log.warning("The %s leaves as after a crash: %s", self._role.duty.name, problem)

    async def _wanted(self, assigned: set[Partition], generation: int) -> dict[Partition, int]:
        return await self._call(self._role.wanted, assigned, generation) or {}

    async def _call(self, method: Callable[..., _T], *arguments: Any) -> _T | None:
        """An error ends the worker. Faust would log it and go on with the next message."""
        try:
            return await asyncio.wrap_future(self._thread.submit(self._run, method, *arguments))
        except Exception as error:
            self._end(error)
            return None

    def _run(self, method: Callable[..., _T], *arguments: Any) -> _T | None:
        if self._stopping:
            return None
        try:
            return method(*arguments)
        except Exception:
            self._stopping = True
            raise
