"""A Dask cluster. Its tasks keep nothing that files do not hold, so Dask may run any again."""

import logging
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from typing import Any, Self

from bidloop_contract.errors import InputError, needs_extra
from state.checkpoints import DamagedCheckpointError

_CONNECTING_S, _NO_WORKERS_S, _LOOK_S = 10, 30, 2
_SETTINGS = {
    "distributed.admin.large-graph-warning-threshold": "100GB",  # evicted rows are arguments
    "distributed.worker.profile.enabled": False,
}
_LOCAL: dict[str, Any] = {
    "threads_per_worker": 1,
    "processes": True,
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "security": True,  # or any user of this machine could run code as this one
    "memory_limit": 0,
    "silence_logs": logging.CRITICAL,
}


class ClusterAwayError(OSError):
    """The scheduler, its workers or their files are out of reach."""


class DaskCluster:
    def __init__(self, address: str | None = None, workers: int = 0) -> None:
        """A running cluster, or else so many processes that end with this object."""
        with needs_extra("cluster", "A cluster"):
            import dask
            from distributed import Client, LocalCluster
            from distributed.gc import disable_gc_diagnosis
        self._name = address or "this machine"
        with ExitStack() as stack:
            stack.enter_context(dask.config.set(_SETTINGS))
            target: Any = address
            if not address:
                with _holding_ctrl_c():
                    target = stack.enter_context(LocalCluster(n_workers=workers, **_LOCAL))
            disable_gc_diagnosis(force=True)  # a Ctrl-C that came in its callback would be lost
            with self._reaching():
                try:
                    client = Client(target, timeout=_CONNECTING_S, set_as_default=False)
                except (ValueError, TypeError, RuntimeError) as error:
                    raise InputError(
                        f'"{address}" cannot be used as a scheduler\'s address: {error}. Write it '
                        'like "tcp://HOST:8786". docs/cluster.md shows how to set up TLS.'
                    ) from None
            self._client: Any = stack.enter_context(client)
            self._cleanup = stack.pop_all()

    def workers(self) -> list[str]:
        """Their addresses. It waits a while for the first."""
        deadline = time.monotonic() + _NO_WORKERS_S
        with self._reaching():
            while not (found := self._client.nthreads()):
                if time.monotonic() > deadline:
                    raise OSError(f"it has had no workers for {_NO_WORKERS_S} s")
                time.sleep(0.2)
        return sorted(found)

    def submit(self, job: Callable[[], Any], worker: str, *, lasting: bool = False) -> Any:
        """On that worker while it lives. A `lasting` job leaves the worker's threads to others."""
        import cloudpickle

        with self._reaching():  # as bytes, so that the scheduler need import none of it
            return self._client.submit(
                *(_run, cloudpickle.dumps(job), lasting),
                workers=[worker],
                allow_other_workers=True,
                pure=False,
            )

    def map(self, function: Callable[[int], Any], numbers: range) -> list[Any]:
        workers, results = self.workers(), [None] * len(numbers)
        shares = [slice(first, None, len(workers)) for first in range(len(workers))]
        jobs: list[Any] = [partial(list, map(function, numbers[share])) for share in shares]
        for share, future in zip(shares, [*map(self.submit, jobs, workers)], strict=True):
            results[share] = self.result(future)
        return results

    def result(self, future: Any) -> Any:
        with self._reaching():
            while not future.done():
                try:
                    future.exception(_LOOK_S)
                except TimeoutError:
                    self.workers()
            failed, outcome = future.result()
        if failed:
            raise outcome
        return outcome

    def close(self) -> None:
        with suppress(OSError):
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except ClusterAwayError:
            raise
        except Exception as error:
            from_dask = type(error).__module__.startswith("distributed")
            if not (from_dask or isinstance(error, OSError | CancelledError)):
                raise
            raise ClusterAwayError(
                f"the Dask cluster on {self._name} cannot be used: {error}"
            ) from None


@contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """It comes afterwards. Workers that start meanwhile never get it, and end when told to."""
    resource_tracker.ensure_running()  # its start would unblock the signal
    pressed: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.signal(signal.SIGINT, handler)
    if pressed:
        raise KeyboardInterrupt


def _run(job: bytes, lasting: bool) -> tuple[bool, Any]:
    """The job's own errors are returned, which tells them from the cluster's."""
    import cloudpickle
    from distributed import secede

    if lasting:
        secede()
    try:
        return False, cloudpickle.loads(job)()
    except (InputError, OSError, DamagedCheckpointError) as error:
        return True, error
    except ImportError as error:
        return True, InputError(f"A worker lacks a part of this release of bidloop: {error}")
