"""A worker process: one Faust agent for each of its roles, until a signal or a failure."""

import asyncio
import gc
import importlib
import logging
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack

from agents.runtime.heap import keep_trimming
from agents.runtime.monitoring.monitor import serve_monitor
from agents.runtime.role_app import RoleApp
from agents.runtime.service import Service
from agents.runtime.task_manager import TaskManager
from state.worker_folders import claim_slot

_log = logging.getLogger(__name__)


def run_worker(service: Service, names: Iterable[str], host: str, port: int | None) -> None:
    """Returns after SIGTERM or SIGINT, and raises whatever stopped a role.

    Threads that wait for a broker may be left behind: end the process afterwards.
    """
    with ExitStack() as stack:
        agents = {}
        for name in names:
            # Only its own stage is imported, which saves a joiner seconds at each start.
            module = importlib.import_module(f"agents.{name}.agent")
            folder = stack.enter_context(claim_slot(service.state.dir, name))
            agents[TaskManager(service, module.role(service), folder)] = module.add_agent
        stack.enter_context(serve_monitor(list(agents), host, port))
        # Each record is an object for a moment. At the usual thresholds, the collector would walk
        # all imported code over and over.
        gc.freeze()
        gc.set_threshold(200_000)
        asyncio.new_event_loop().run_until_complete(_work(agents))


async def _work(agents: Mapping[TaskManager, Callable[[RoleApp], None]]) -> None:
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[BaseException | None] = loop.create_future()

    def end(error: BaseException | None = None) -> None:
        if not ended.done():
            ended.set_result(error)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, end)
    apps = [RoleApp(manager, end) for manager in agents]
    for app, add_agent in zip(apps, agents.values(), strict=True):
        add_agent(app)
    running = [asyncio.create_task(app.keep_running()) for app in apps]
    running.append(asyncio.create_task(keep_trimming()))
    error = await ended
    _log.info("Stopping")
    for task in running:
        task.cancel()
    await asyncio.gather(*(app.leave() for app in apps))
    if error:
        raise error
