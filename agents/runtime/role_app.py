"""The Faust app of one role, to which the role's own module adds its agent."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from agents.runtime.faust_hooks import Assignor, Fetch, SliceApp
from agents.runtime.task_manager import TaskManager
from bidloop_contract.durations import MINUTE
from bidloop_contract.kafka.cluster import Partition

_CLOSE_S = 20
_LEAVE_S = 5
_T = TypeVar("_T")

_log = logging.getLogger(__name__)


class RoleApp(SliceApp):
    """A member of the role's consumer group. Its tasks have a thread, so no heartbeat waits."""

    def __init__(self, manager: TaskManager, end_worker: Callable[[BaseException], None]) -> None:
        self._manager, self._end_worker, self._leaving = manager, end_worker, False
        role = manager.role
        self._role_thread = ThreadPoolExecutor(1, role.name)
        rule = Assignor(role.topics, shared=role.shared)
        # Every event waits for `reorder` as it is, so a small part more costs little.
        gather_s = min(max(manager.service.plan.join.reorder / MINUTE, 0.1), 1.0)
        kafka = manager.service.kafka
        super().__init__(kafka, role.name, manager.folder, self._wanted, rule, gather_s)
        self.inputs = self.fetches(role.topics)
        """The channel for the role's agent."""

    async def step_tasks(self, fetch: Fetch) -> None:
        """Hand each task its partitions' records. The next fetch runs meanwhile."""
        fetch.taken.set()
        await self._in_role_thread(self._manager.step, fetch.slices)

    async def checkpoint_tasks(self, *_: Any, **__: Any) -> None:
        """Before a rebalance, so that a partition's next owner has little to read again."""
        with suppress(TimeoutError):
            saving = self._in_role_thread(self._manager.checkpoint)
            await asyncio.wait_for(asyncio.shield(saving), _CLOSE_S)

    async def keep_running(self) -> None:
        starting = asyncio.create_task(self.start())
        while not (self.crashed or (starting.done() and starting.exception())):
            await asyncio.sleep(1)
        reason = self.crash_reason or starting.exception()
        self._end_worker(
            ConnectionError(f"the {self._manager.role.name}'s consumer failed: {reason!r}")
        )

    async def leave(self) -> None:
        self._leaving = True
        await self._try(
            asyncio.wrap_future(self._role_thread.submit(self._manager.close)), _CLOSE_S
        )
        await self._try(asyncio.create_task(self.leave_group()), _LEAVE_S)

    async def _try(self, step: asyncio.Future[None], seconds: float) -> None:
        """A step is abandoned, not cancelled: Faust can take for ever over that."""
        await asyncio.wait([step], timeout=seconds)
        if not step.done() or step.exception():
            problem = repr(step.exception()) if step.done() else "Kafka or the disk is too slow"
            _log.warning("The %s leaves as after a crash: %s", self._manager.role.name, problem)

    async def _wanted(self, assigned: set[Partition], generation: int) -> dict[Partition, int]:
        return await self._in_role_thread(self._manager.wanted, assigned, generation) or {}

    async def _in_role_thread(self, method: Callable[..., _T], *arguments: Any) -> _T | None:
        """An error ends the worker. Faust would log it and go on with the next message."""
        try:
            return await asyncio.wrap_future(
                self._role_thread.submit(self._unless_leaving, method, *arguments)
            )
        except Exception as error:
            self._end_worker(error)
            return None

    def _unless_leaving(self, method: Callable[..., _T], *arguments: Any) -> _T | None:
        if self._leaving:
            return None
        try:
            return method(*arguments)
        except Exception:
            self._leaving = True
            raise
